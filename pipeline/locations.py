"""Reading users' files, wherever they are: a path, or a URL of any scheme that fsspec knows."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO
from urllib.parse import quote, urljoin

from graphkiln.runtime.errors import GraphKilnError, ModelError

_CHUNK_BYTES = 4 << 20
_HTTP_TIMEOUT_SECONDS = 60


def is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", location) is not None


def local(location: str) -> Path:
    """Expand a leading ~, unless it names no user: then it is part of a file's name."""
    return Path(location if "\0" in location else os.path.expanduser(location))  # noqa: PTH111


def shown(location: str) -> str:
    """Return a location fit for messages: without a URL's password or signed query."""
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@|\?.*", "", location) if is_url(location) else location


def read(location: str, role: str, failure: type[GraphKilnError] = ModelError) -> Iterator[bytes]:
    """Yield a file's bytes. `role` opens the message if it cannot be read."""
    name = f"{role} {shown(location)}"
    try:
        with _open(location) as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
            if getattr(file, "length", None):  # What an HTTP server promised and did not send.
                raise ConnectionError("the download stopped early")
    except FileNotFoundError:
        raise failure(f"{name} does not exist.", "Check the path, or put the file there.") from None
    except IsADirectoryError:
        hint = "Name the file in it" + ", or a SavedModel's folder" * (failure is ModelError)
        raise failure(f"{name} is a folder.", f"{hint}.") from None
    except ImportError as error:
        raise failure(f"{name} needs a package that is not installed.", str(error)) from None
    except Exception as error:  # Each remote file system has errors of its own.
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise failure(
            f"{name} cannot be read: {reason.replace(location, shown(location))}.",
            "Check the address and your access to it." if is_url(location) else "Check the file.",
        ) from None


def beside(model: str, relative: str) -> str:
    """Locate a file that a model names. It must lie in the model's own folder, or below."""
    path = PurePosixPath(os.path.normpath(relative.replace("\\", "/")))
    escapes = ".." in path.parts or PureWindowsPath(relative).anchor or "\0" in relative
    if not escapes and model.startswith(("http://", "https://")):
        return urljoin(model, quote(str(path)))
    if not escapes and is_url(model):
        return f"{model.rpartition('/')[0]}/{path}"
    file = local(model)
    # In a Hugging Face cache both the model and its data are links into one other folder.
    folders = (file.parent.resolve(), file.resolve().parent)
    if escapes or not any(map((file.parent / path).resolve().is_relative_to, folders)):
        raise ModelError(
            f"{shown(model)} keeps its weights in {relative!r}, outside the model's folder.",
            "Only files in that folder are read. Save the model again with its data beside it.",
        )
    return str(file.parent / path)


def _open(location: str) -> IO[bytes]:
    file: IO[bytes]
    if not is_url(location):
        file = local(location).open("rb")
    elif location.startswith(("http://", "https://")):
        from urllib.request import urlopen

        file = urlopen(location, timeout=_HTTP_TIMEOUT_SECONDS)
    elif location.startswith("hf://"):
        file = _download_from_hub(location).open("rb")
    else:
        from fsspec import url_to_fs

        system, path = url_to_fs(location)
        file = system.open(path, "rb")
    return file


def _download_from_hub(url: str) -> Path:
    """Fetch a file through the Hugging Face cache, which skips one that has not changed."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download

    parts = re.fullmatch(r"hf://(?:(dataset|space)s/)?([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", url)
    if parts is None:
        raise ValueError("the form is hf://OWNER/NAME/FILE or hf://OWNER/NAME@REVISION/FILE")
    kind, repository, revision, file = parts.groups()
    try:
        return Path(hf_hub_download(repository, file, repo_type=kind, revision=revision))
    except errors.RemoteEntryNotFoundError:
        raise FileNotFoundError(url) from None
