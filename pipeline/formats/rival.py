"""A source model in its own runtime, with all its optimisations, as its users run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from graphkiln.runtime.errors import GraphKilnError, RequestError

Feeds = Mapping[str, Any]
Run = Callable[[Feeds], object]


class Rival(ABC):
    """It is pickled into a new process, where `load` is timed with the runtime's import."""

    name: str
    obeys_outputs: ClassVar[bool]  # Whether it computes what the option `outputs` chose.

    def load(self) -> Run:
        try:
            loaded = self._load()
        except GraphKilnError:
            raise
        except Exception as error:  # A framework's errors share no base class.
            raise self._failure("load the source", error) from None

        def run(feeds: Feeds) -> object:
            try:
                return loaded(feeds)
            except Exception as error:
                raise self._failure(
                    "run the source on the compiled model's inputs", error
                ) from None

        return run

    @abstractmethod
    def _load(self) -> Run: ...

    def _failure(self, action: str, error: Exception) -> RequestError:
        return RequestError(
            f"{self.name} cannot {action}: {error}",
            hint="Check that it is this model's source, or leave out --against.",
        )
