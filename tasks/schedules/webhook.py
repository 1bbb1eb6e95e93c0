"""Reporting a run's outcome to a URL.

The URL is a secret. Only its host is ever shown, and it is kept *sealed*: encrypted in the store,
under the schedule's key, which is in Redis. So neither of the two gives it away.
"""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPRedirectHandler, Request, build_opener

from cryptography.fernet import Fernet, InvalidToken
from tenacity import retry, retry_if_result, stop_after_attempt, wait_exponential

from graphkiln.runtime.errors import RequestError
from graphkiln.store import Store
from graphkiln.store.urls import WEB_SCHEMES, Url

LOST = "The webhook's URL has been lost. Give it again with `graphkiln schedule add --replace`."

_SEALED = "sealed+"
_TIMEOUT_SECONDS = 10
_MOST_CHAT_CHARACTERS = 3000

# Mattermost and Slack take `channel` for the room to post in. Google Chat refuses unknown fields.
_CHAT_PATHS = re.compile(r".*/hooks/[a-z0-9]{26}|/services/T\w+/B\w+/\w+|/v1/spaces/[^/]+/messages")


class _NoRedirects(HTTPRedirectHandler):
    """Following one would turn the POST into a GET, and lose the report without a word."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


def check_webhook(text: str) -> None:
    url = Url.parse(text)
    is_plain = re.fullmatch(r"[!-~]+", url.address) and not url.is_ambiguous
    if url.scheme not in WEB_SCHEMES or not url.server or not is_plain:
        raise RequestError(
            "The webhook is not an http:// or https:// URL.",
            hint="Write https://HOST/PATH. Percent-encode any space, and / or @ in a password.",
        )


def shown_webhook(webhook: str) -> str | None:
    url = Url.parse(webhook.removeprefix(_SEALED))
    return f"{url.scheme}://{url.server}/..." if webhook else None


def seal(webhook: str, key: str, store: Store) -> str:
    """Put a URL into the store, and return what stands for it. That is its own result again."""
    if not webhook or webhook.startswith(_SEALED):
        return webhook
    token, url = _cipher(key).encrypt(webhook.encode()), Url.parse(webhook)
    sealed = f"{_SEALED}{url.scheme}://{url.server}/{hashlib.sha256(token).hexdigest()}"
    store.files.write(_file_name(sealed), token)
    return sealed


def unseal(sealed: str, key: str, store: Store) -> str | None:
    token = store.files.read(_file_name(sealed)) or b""
    with suppress(InvalidToken):
        if sealed.endswith(hashlib.sha256(token).hexdigest()):
            return _cipher(key).decrypt(token).decode()
    return None


def discard(sealed: str, store: Store) -> None:
    store.files.delete(_file_name(sealed))


def post(webhook: str, document: Mapping[str, Any]) -> str:
    """Send a document as JSON, or only its `text` to a chat service. Return what went wrong."""
    url = Url.parse(webhook)
    # A name in the text must call nobody, as @all and <!channel> would.
    chat = {"text": re.sub("[@<]", "\\g<0>\u200b", document["text"][:_MOST_CHAT_CHARACTERS])}
    is_chat = _CHAT_PATHS.fullmatch(url.path.rstrip("/"))
    trouble = _send(url, chat if is_chat else document)
    if not is_chat and trouble in (400, 403, 404) and not _send(url, chat):
        return ""  # It is a chat service, behind an address of another form.
    cause = f"it answered {trouble}" if isinstance(trouble, int) else trouble
    return cause and f"The webhook at {shown_webhook(webhook)} failed: {cause}."


def _may_pass(trouble: int | str) -> bool:
    return bool(trouble) if isinstance(trouble, str) else (trouble == 429 or trouble >= 500)


@retry(
    retry=retry_if_result(_may_pass),
    stop=stop_after_attempt(3),
    wait=wait_exponential(exp_base=4),  # One second, then four.
    retry_error_callback=lambda last: last.outcome and last.outcome.result(),
)
def _send(url: Url, document: Mapping[str, Any]) -> int | str:
    """Return the status of a refusal, the cause of no answer, or nothing."""
    headers = {"Content-Type": "application/json"}
    if url.credentials:
        login = base64.b64encode(":".join(url.credentials).encode()).decode()
        headers["Authorization"] = f"Basic {login}"
    request = Request(url.address, json.dumps(document).encode(), headers)
    try:
        build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except HTTPError as error:
        with error:
            return error.code
    except (OSError, HTTPException, ValueError) as error:
        return str(getattr(error, "reason", None) or type(error).__name__)
    return ""


def _cipher(key: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"webhook {key}".encode()).digest()))


def _file_name(sealed: str) -> str:
    return f"webhooks/{hashlib.sha256(sealed.encode()).hexdigest()}"
