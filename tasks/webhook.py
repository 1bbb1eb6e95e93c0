"""Reporting a run's outcome to a URL. The URL is a secret, so only its host is ever shown."""

import json
import time
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from graphkiln.runtime.errors import RequestError

_PAUSES_SECONDS = (0, 1, 4)
_TIMEOUT_SECONDS = 10


class _NoRedirects(HTTPRedirectHandler):
    """Following one would turn the POST into a GET, and lose the report without a word."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


def check_webhook(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.username is not None or not url.isascii() or " " in url:
        raise RequestError(
            "The webhook is not an http:// or https:// URL, or it holds a user name.",
            hint="Write https://HOST/PATH, with any token in the path or the query.",
        )


def shown_webhook(url: str) -> str | None:
    return f"{urlsplit(url).scheme}://{urlsplit(url).netloc}/..." if url else None


def post(url: str, document: Mapping[str, Any]) -> str:
    """Send a document as JSON. Return what went wrong, or nothing."""
    request = Request(url, json.dumps(document).encode(), {"Content-Type": "application/json"})
    trouble = ""
    for pause in _PAUSES_SECONDS:
        time.sleep(pause)
        try:
            build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
            return ""
        except HTTPError as error:
            trouble = f"it answered {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, HTTPException) as error:
            trouble = str(getattr(error, "reason", None) or type(error).__name__)
    return f"The webhook at {shown_webhook(url)} failed: {trouble}."
