"""URLs as people paste them, and the one place that tells their secrets from the rest.

A secret is a user name, which may be a token, a password, or a query, which may be a signature.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

WEB_SCHEMES = ("http", "https")

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*"
_SERVER = re.compile(r"(\[[^\]/]*\]|[^:@/?#\[]*)(:[0-9]{0,5})?(?=[/?#]|$)")
_ADDRESS = re.compile(r"(localhost|[0-9]+(\.[0-9]+){3}|\[.*\])(:[0-9]*)?|.+:[0-9]+")
_DOMAIN = re.compile(r".+\.[^\W0-9]{2,}(:[0-9]*)?")
_ONE_WORD = re.compile(r"(?!localhost\b)[^.\[]*")
_QUERY = re.compile(r"\?[\w.%-]+=")  # In a file system's URL, any other ? is a wildcard.
_LOGIN_KEYWORDS = {
    **dict.fromkeys(["s3", "s3a"], ("key", "secret")),
    **dict.fromkeys(["ftp", "sftp", "ssh", "smb"], ("username", "password")),
}


@dataclass(frozen=True)
class Url:
    scheme: str
    server: str  # With its port. For some schemes, a bucket or an owner.
    path: str
    login: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    is_ambiguous: bool = False  # Its login may instead be a server and the start of a path.

    @classmethod
    def parse(cls, text: str) -> "Url":
        """Split a URL. Unlike `urlsplit`, this allows / ? # and @ unescaped in a password."""
        scheme, _, rest = text.strip().partition("://")
        scheme = scheme.lower()
        is_web = scheme in WEB_SCHEMES
        login, server, tail, is_ambiguous = _find_server(rest, is_web or scheme == "ftp")
        if is_web:
            path, _, query = tail.partition("#")[0].partition("?")
        elif found := _QUERY.search(tail):
            path, query = tail[: found.start()], tail[found.start() + 1 :]
        else:
            path, query = tail, ""
        return cls(scheme, server, path, login, query, is_ambiguous)

    @property
    def shown(self) -> str:
        return f"{self.scheme}://{self.server}{self.path}"

    @property
    def address(self) -> str:
        """What to ask a server for: all but the login."""
        return f"{self.shown}?{self.query}" if self.query else self.shown

    @property
    def whole(self) -> str:
        return self.address.replace("://", f"://{self.login}@", 1) if self.login else self.address

    @property
    def credentials(self) -> tuple[str, str] | None:
        user, _, password = self.login.partition(":")
        return (unquote(user), unquote(password)) if self.login else None

    @property
    def token(self) -> str | None:
        """The password, or else the user."""
        return self.credentials and (self.credentials[1] or self.credentials[0])

    def beside(self, name: str) -> "Url":
        return replace(self, path=f"{self.path.rpartition('/')[0]}/{name}")

    def check(self) -> None:
        """Refuse to guess where a password is to be sent."""
        if self.is_ambiguous:
            raise ValueError(
                "it is not clear where the server's name starts. Write / in a password as %2F, "
                "and @ in a password or a path as %40"
            )

    def open_file_system(self) -> tuple[Any, str]:
        """Return fsspec's file system, logged in, and the path in it."""
        from fsspec import url_to_fs  # It takes 50 ms to import.

        self.check()
        text, options = self.whole, dict[str, Any]()
        if self.scheme == "hf":  # An instance of the Hub's keeps every listing for good.
            text, options = self.shown, {"token": self.token, "skip_instance_cache": True}
        elif self.credentials and self.scheme in _LOGIN_KEYWORDS:
            text = self.address
            options |= zip(_LOGIN_KEYWORDS[self.scheme], self.credentials, strict=True)
        system, path = url_to_fs(text, use_listings_cache=False, **options)
        return system, path

    def explain(self, error: BaseException) -> str:
        """Say in a line what a library's error says, without this URL's secrets."""
        text = str(getattr(error, "strerror", None) or error).strip() or type(error).__name__
        values = [part.partition("=")[2] for part in self.query.split("&")]
        secrets = {*self.login.split(":", 1), *values}
        secrets |= set(map(unquote, secrets))
        text = text.replace(self.whole, self.shown)
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return redact(text).partition("\n")[0].rstrip(".")


def is_url(text: str) -> bool:
    return re.match(rf"\s*{_SCHEME}://", text) is not None


def redact(text: str) -> str:
    """Remove the secrets of the URLs in a message, even of one that was made into a path."""

    def without_login(found: re.Match[str]) -> str:
        login = Url.parse(f"{found[2]}://{found[3]}").login
        return found[1] + found[3].removeprefix(f"{login}@")

    text, count = re.subn(rf"\b(({_SCHEME}):/{{1,2}})(\S+)", without_login, text)
    return re.sub(rf"{_QUERY.pattern}[^\s'\"]*", "", text) if count else text


def _find_server(text: str, has_domain: bool) -> tuple[str, str, str, bool]:
    """Return the login, the server, the rest, and whether the text can be read another way.

    The server is the first thing that can be one. But where that is a single word, as in
    `me:p@ss/word@10.0.0.1/net.onnx`, something later may be likelier.
    """
    (login, server, tail), *others = _readings(text)
    later = [reading for reading in others if has_domain and reading[2].startswith("/")]
    is_unlikely = _ONE_WORD.fullmatch(server) is not None
    for reading in later:
        if _ADDRESS.fullmatch(reading[1]):
            return *reading, not is_unlikely
        if is_unlikely and _DOMAIN.fullmatch(reading[1]):
            return *reading, True  # Or it is a folder that is named after an e-mail address.
    if later and login and not tail.startswith("/"):
        return *later[0], False
    return login, server, tail, False


def _readings(text: str) -> Iterator[tuple[str, str, str]]:
    """Yield each way to split off a login. If the server is misspelt, the last @ ends it."""
    starts = [0, *(found.end() for found in re.finditer("@", text))]
    for start in starts:
        if server := _SERVER.match(text, start):
            yield text[: max(start - 1, 0)], server[0], text[server.end() :]
        elif start == starts[-1]:
            yield text[: max(start - 1, 0)], "", text[start:]
