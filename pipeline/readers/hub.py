"""Files of the Hugging Face Hub, fetched through its cache and always by commit.

Asked for a branch that it cannot reach, the Hub's client answers with whatever it has cached.
"""

from collections.abc import Iterator
from contextlib import suppress
from http.client import responses
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.readers.file import CHUNK_BYTES, RemoteFile
from graphkiln.pipeline.readers.retries import answer_of, patiently
from graphkiln.runtime.atomic import replace_file
from graphkiln.runtime.errors import RequestError
from graphkiln.store.urls import Url

if not hasattr(hub.HfApi, "resolve_revision"):  # Some libraries beside ours hold the client back.
    raise RequestError(
        f"An hf:// address needs huggingface-hub 2.8 or later, and this is {hub.__version__}.",
        "Upgrade it, or download the model and give its path.",
    )

Commits = dict[tuple[str, str, str], str]
"""Commits by the kind of repository, its name, and the branch or tag."""


class HubFile(RemoteFile):
    hint = (
        "Check the address, and HF_TOKEN for a private or gated repository. "
        "HF_HUB_OFFLINE=1 builds the commit that is in the Hub's cache."
    )

    def __init__(self, url: Url, commits: Commits) -> None:
        super().__init__(url)
        self._commits = commits

    def beside(self, relative: str) -> "HubFile":
        name = locations.inner_path(self.shown, relative)
        return HubFile(self._url.beside(name), self._commits)

    def has_changed(self, has_company: bool) -> bool:
        return False  # A commit never does.

    def _chunks(self) -> Iterator[bytes]:
        try:
            self.path = self._download()
        except errors.RemoteEntryNotFoundError:
            raise FileNotFoundError from None
        except errors.LocalEntryNotFoundError as error:  # A FileNotFoundError, of the cache.
            # A mirror's 404 does not say what is missing, but the commit is known to be there.
            cause = error.__cause__
            if self.revision and isinstance(cause, Exception) and answer_of(cause)[0] == 404:
                raise FileNotFoundError from None
            raise cause or ConnectionError("it is not in the Hub's cache") from None
        with self.path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def _reason(self, error: Exception) -> str:
        if isinstance(error, errors.RevisionNotFoundError):
            return "the repository has no such branch, tag or commit"
        if status := answer_of(error)[0]:
            return f"the Hub answered {status} {responses.get(status, '')}".rstrip()
        return super()._reason(error)

    def _download(self) -> Path:
        uri = hub.parse_hf_uri(self.shown)
        if not uri.path_in_repo:
            raise ValueError("the form is hf://OWNER/NAME/FILE or hf://OWNER/NAME@REVISION/FILE")
        branch = uri.revision or "main"
        if is_new := (uri.type, uri.id, branch) not in self._commits:
            # Of two threads that ask at once, the first one wins.
            self._commits.setdefault((uri.type, uri.id, branch), self._find_commit(uri, branch))
        commit = self.revision = self._commits[uri.type, uri.id, branch]
        known = hub.try_to_load_from_cache(
            uri.id, uri.path_in_repo, revision=commit, repo_type=uri.type
        )
        if known is hub._CACHED_NO_EXIST:  # Offline, a download would only say that it is offline.
            raise FileNotFoundError
        path = hub.hf_hub_download(
            uri.id, uri.path_in_repo, repo_type=uri.type, revision=commit, token=self._url.token
        )
        if is_new and branch != commit:
            _note_branch(uri, branch, commit)
        return Path(path)

    def _find_commit(self, uri: hub.HfUri, branch: str) -> str:
        if constants.is_offline_mode() or REGEX_COMMIT_HASH.fullmatch(branch):
            known = hub.HfApi().resolve_revision(
                uri.id, repo_type=uri.type, revision=branch, local_files_only=True
            )
            return known.resolved
        address = hub.hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=branch)
        commit = patiently(lambda: hub.get_hf_file_metadata(address, self._url.token)).commit_hash
        if commit is None:
            raise ValueError("the server named no commit, so it is not a Hub (see HF_ENDPOINT)")
        return commit


def _note_branch(uri: hub.HfUri, branch: str, commit: str) -> None:
    """Do for HF_HUB_OFFLINE what the client does only when it is asked for a branch."""
    folder = repo_folder_name(repo_id=uri.id, repo_type=uri.type)
    with suppress(OSError):
        replace_file(Path(constants.HF_HUB_CACHE, folder, "refs", branch), [commit.encode()])
