"""Faults in a request, gathered so that the user hears of them all at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from pydantic_core import ErrorDetails

from graphkiln.runtime.errors import RequestError
from graphkiln.store.urls import redact

_MOST_NAMES_LISTED = 8
_MOST_CHARACTERS_QUOTED = 60


@dataclass(frozen=True)
class Fault:
    key: str  # The option, as the user spelt it.
    message: str
    hint: str = ""
    code: str = ""  # GraphEngine's, such as E10001.

    def __post_init__(self) -> None:
        # It may quote whatever was typed, and a URL can be pasted anywhere.
        vars(self).update(key=redact(self.key), message=redact(self.message))

    @property
    def headline(self) -> str:
        return f"{self.code}: {self.message}" if self.code else self.message

    def __str__(self) -> str:
        return f"{self.headline} {self.hint}".rstrip()


class OptionsError(RequestError):
    faults: Sequence[Fault] = ()


def refuse(faults: Sequence[Fault]) -> None:
    """Raise one error for all the faults, if there are any."""
    if faults:
        raise options_error(faults)


def options_error(faults: Sequence[Fault]) -> OptionsError:
    faults = list(dict.fromkeys(faults))
    if len(faults) == 1:
        error = OptionsError(faults[0].headline, faults[0].hint)
    else:
        lines = "".join(f"\n  - {fault}" for fault in faults)
        error = OptionsError(f"The options have {len(faults)} faults:{lines}")
    error.faults = faults
    return error


def problem_of(details: ErrorDetails) -> str:
    """Say what pydantic found, in a clause."""
    match details["type"]:
        case "value_error":
            return str(details["ctx"]["error"])
        case "extra_forbidden":
            return "there is no such field"
        case "missing":
            return "it is missing"
        case "model_type" | "dict_type":
            return f"{quoted(details['input'])} should be a mapping"
    wish = details["msg"].partition(", unable")[0]
    return wish.replace("Input", quoted(details["input"]), 1)


def quoted(value: object) -> str:
    """Quote the start of a value. Secrets go first: cut short, a URL no longer shows them up."""
    text = redact(repr(value))
    return text if len(text) <= _MOST_CHARACTERS_QUOTED else f"{text[:_MOST_CHARACTERS_QUOTED]}..."


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    matches = get_close_matches(name.lower()[:200], by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a hint for an unknown name: the nearest known one, and all of them if they are few."""
    names = sorted(known)
    guess = nearest(name, names)
    listed = f"Choose from: {', '.join(names)}." if 0 < len(names) <= _MOST_NAMES_LISTED else ""
    return " ".join(filter(None, [guess and f"Did you mean {guess!r}?", listed or otherwise]))
