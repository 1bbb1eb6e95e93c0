"""Asking a busy server again."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.error import HTTPError

import tenacity

_Result = TypeVar("_Result")

_BUSY = (408, 429, 500, 502, 503, 504)
_TRIES = 4
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60


def patiently(request: Callable[[], _Result]) -> _Result:
    back_off = tenacity.wait_exponential(_FIRST_PAUSE_SECONDS)

    def pause(state: Any) -> float:
        asked = answer_of(state.outcome.exception())[1].get("Retry-After", "")
        return min(int(asked), _LONGEST_PAUSE_SECONDS) if asked.isdecimal() else back_off(state)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(_TRIES),
        wait=pause,
        reraise=True,
    )(request)


def answer_of(error: BaseException) -> tuple[int, Mapping[str, str]]:
    """Return the status and headers in an error of urllib's or the Hub client's, if it has any."""
    response: Any = error if isinstance(error, HTTPError) else getattr(error, "response", None)
    status = getattr(response, "code", None) or getattr(response, "status_code", 0)
    return int(status or 0), response.headers if status else {}


def _may_pass(error: BaseException) -> bool:
    cause = getattr(error, "reason", error)
    return answer_of(error)[0] in _BUSY or isinstance(cause, ConnectionError)
