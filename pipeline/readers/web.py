"""Files behind http:// and https://.

This uses urllib because the other clients write each URL, with its query, to the log.
"""

import hashlib
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from http.client import HTTPException, HTTPResponse, responses
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import BaseHandler, Request, build_opener

from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.readers.file import CHUNK_BYTES, RemoteFile
from graphkiln.pipeline.readers.retries import patiently
from graphkiln.store.urls import Url

_TIMEOUT_SECONDS = 60
_URL_PUNCTUATION = "%/:?@!$&'()*+,;=[]"
_DENIED = (401, 403)
_NOT_THERE = (400, *_DENIED, 404, 410)  # Object stores deny what they lack.


class WebFile(RemoteFile):
    def __init__(self, url: Url, places: Sequence[Url] = ()) -> None:
        """It is asked for at each of `places` in turn, or else at `url`."""
        super().__init__(url)
        self._places = places or [url]
        self._served_from: Url | None = None  # Where the redirects ended.
        self._version: tuple[Any, ...] | None = None
        self._sha256: bytes | None = None

    def beside(self, relative: str) -> "WebFile":
        """Look first where the model was redirected to, as `latest` may since have moved on."""
        name = quote(locations.inner_path(self.shown, relative))
        asked, served = self._url, self._served_from or self._url
        if _origin(served) == _origin(asked):
            served = replace(served, query=served.query or asked.query)
        # A signature for the model alone spoils a request for a file that needs none.
        bases = dict.fromkeys(
            [served, replace(asked, login=""), replace(asked, login="", query="")]
        )
        return WebFile(asked.beside(name), [base.beside(name) for base in bases])

    def has_changed(self, has_company: bool) -> bool:
        if self._sha256 is None:
            return self._served_from is not None  # The download broke off.
        try:
            with self._open() as response:
                if self._version and _version_of(response) == self._version:
                    return False
                return hashlib.file_digest(response, "sha256").digest() != self._sha256
        except HTTPError as error:
            return error.code not in _DENIED  # A signature may expire, or be good only once.
        except (OSError, HTTPException):
            return True

    def _chunks(self) -> Iterator[bytes]:
        digest = hashlib.sha256()
        with self._open() as response:
            self._served_from, self._version = Url.parse(response.url), _version_of(response)
            while chunk := response.read(CHUNK_BYTES):
                digest.update(chunk)
                yield chunk
            if response.length:  # What the server promised and did not send.
                raise ConnectionError("the download stopped early")
        self._sha256 = digest.digest()

    def _reason(self, error: Exception) -> str:
        if isinstance(error, HTTPError):  # The server's own words may repeat the request.
            return f"the server answered {error.code} {responses.get(error.code, '')}".rstrip()
        cause = getattr(error, "reason", None)
        return super()._reason(cause if isinstance(cause, Exception) else error)

    def _open(self) -> HTTPResponse:
        self._url.check()
        refusals = []
        for place in self._places:
            try:
                return self._get(place)
            except HTTPError as error:
                error.close()
                if error.code not in _NOT_THERE:
                    raise
                refusals.append(error)
        self.is_missing = any(error.code == 404 for error in refusals)
        raise refusals[0]

    def _get(self, place: Url) -> HTTPResponse:
        path = place.address.removeprefix(_origin(place))
        address = _origin(place) + quote(path, _URL_PUNCTUATION, errors="surrogateescape")
        opener = build_opener(_LogIn(self._url))
        response: HTTPResponse = patiently(lambda: opener.open(address, timeout=_TIMEOUT_SECONDS))
        return response


class _LogIn(BaseHandler):
    """Sends a URL's login to its own server, after a redirect too, and to no other."""

    def __init__(self, url: Url) -> None:
        self._url = url

    def http_request(self, request: Request) -> Request:
        own, asked = self._url, Url.parse(request.full_url)
        is_own = _origin(asked) in (_origin(own), _origin(replace(own, scheme="https")))
        if own.credentials and is_own:
            login = b64encode(":".join(own.credentials).encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {login}")
        return request

    https_request = http_request


def _origin(url: Url) -> str:
    return f"{url.scheme}://{url.server}"


def _version_of(response: HTTPResponse) -> tuple[Any, ...] | None:
    """Return the headers that would show a change, if any would.

    Times are in whole seconds, and servers make ETags from them. So neither tells apart two
    versions from the second just gone (RFC 9110, section 8.8.2.2).
    """
    tag, modified, size = map(response.getheader, ("ETag", "Last-Modified", "Content-Length"))
    if modified is None:
        return (tag, size) if tag else None
    with suppress(ValueError, TypeError):
        now = parsedate_to_datetime(response.getheader("Date", ""))
        if (now - parsedate_to_datetime(modified)).total_seconds() > 1:
            return tag, modified, size
    return None
