"""What is asked of a user's file, whatever holds it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from graphkiln.runtime.atomic import PUBLIC
from graphkiln.runtime.errors import GraphKilnError, ModelError
from graphkiln.store import Key, Store
from graphkiln.store.urls import Url

# OWNER/NAME, where a dot in NAME starts a version's digits and not a file's suffix.
_LIKE_A_REPOSITORY = re.compile(r"\w[\w-]*/[\w-]+(\.\d[\w-]*)*")

CHUNK_BYTES = 4 << 20


class File(ABC):
    """A file that is read once, and can tell afterwards whether it is still what was read."""

    shown: str  # Its location, without secrets.
    hint: str  # For when it cannot be read.
    # These are known once reading has begun:
    path: Path | None = None  # An ordinary file on this machine that holds its bytes.
    mode = PUBLIC
    revision: str | None = None
    is_missing = False

    def read(self, role: str, failure: type[GraphKilnError] = ModelError) -> Iterator[bytes]:
        """Yield the file's bytes. `role` opens the message if it cannot be read."""
        with self._explaining(role, failure):
            yield from self._chunks()

    def put(
        self,
        store: Store,
        role: str,
        failure: type[GraphKilnError] = ModelError,
        check_head: Callable[[bytes], object] = lambda head: None,
    ) -> Key:
        """Copy the file into the store, unless `check_head` refuses its first bytes."""
        chunks = self.read(role, failure)
        check_head(head := next(chunks, b""))
        store = store.restricted(self.mode)
        if self.path is None:
            return store.put_stream(chain([head], chunks))
        with self._explaining(role, failure):
            return store.put_file(self.path)

    @abstractmethod
    def beside(self, relative: str) -> "File":
        """Return a file that this model names."""

    @abstractmethod
    def has_changed(self, has_company: bool) -> bool:
        """Say whether to read it again. It `has_company` if it is one of a model's several."""

    @abstractmethod
    def _chunks(self) -> Iterator[bytes]: ...

    @abstractmethod
    def _reason(self, error: Exception) -> str: ...

    @contextmanager
    def _explaining(self, role: str, failure: type[GraphKilnError]) -> Iterator[None]:
        """The cause is left out of every traceback, as it may quote a URL's secrets."""
        name = f"{role} {self.shown}"
        try:
            yield
        except GraphKilnError:
            raise
        except FileNotFoundError:
            self.is_missing = True
            hint = "Check the path, or put the file there."
            if role == "The model" and _LIKE_A_REPOSITORY.fullmatch(self.shown):
                hint += f" For a model on the Hugging Face Hub, write hf://{self.shown}."
            raise failure(f"{name} does not exist.", hint) from None
        except IsADirectoryError:
            others = ", or the folder of a SavedModel or a transformers model"
            hint = "Name the file in it" + others * (failure is ModelError)
            raise failure(f"{name} is a folder.", f"{hint}.") from None
        except ImportError as error:
            raise failure(f"{name} needs a package that is not installed.", str(error)) from None
        except Exception as error:  # Each remote file system has errors of its own.
            raise failure(f"{name} cannot be read: {self._reason(error)}.", self.hint) from None


class RemoteFile(File):
    hint = "Check the address and your access to it."

    def __init__(self, url: Url) -> None:
        self.shown = url.shown
        self._url = url

    def _reason(self, error: Exception) -> str:
        return self._url.explain(error)
