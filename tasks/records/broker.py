"""The Redis server: its address, connections to it, and what to say when it cannot be used."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import MasterDownError
from redis.retry import Retry
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from graphkiln.runtime.errors import RequestError, UnreachableError
from graphkiln.tasks.records.jobs import FORMAT_VERSION

PREFIX = f"graphkiln:v{FORMAT_VERSION}:"
"""Opens every key of ours, but for `FORMAT_KEY` and Celery's lists."""

FORMAT_KEY = "graphkiln:format"
"""The version of the records, once there are any. Earlier releases refuse the server by it."""

_TIMEOUT_SECONDS = 5
_CONNECTION_SECONDS = 15


class _Pool(redis.ConnectionPool):
    """Connects anew now and then: nothing else tells a reader that the address has moved on."""

    _renewed = 0.0

    def get_connection(self, *arguments: Any, **keywords: Any) -> Any:
        if time.monotonic() - self._renewed > _CONNECTION_SECONDS:
            self._renewed = time.monotonic()
            self.disconnect(inuse_connections=False)
        return super().get_connection(*arguments, **keywords)


def is_busy(error: BaseException) -> bool:
    """Say whether the server is there but occupied, with loading its data or with a script."""
    in_script = isinstance(error, redis.RedisError) and "BUSY " in str(error)
    return in_script or isinstance(error, redis.BusyLoadingError)


def is_passing(error: BaseException) -> bool:
    """Say whether an error is one of a restart, a fail-over or a busy spell."""
    away = redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError, MasterDownError
    refused = isinstance(error, redis.AuthenticationError)
    return is_busy(error) or (isinstance(error, away) and not refused)


def retrying(seconds: float, passes: Callable[[BaseException], bool] = is_passing) -> Retrying:
    """Return what makes a call again and again, for as long as it fails in a way that passes."""
    stop, pause = stop_after_delay(seconds), wait_fixed(0.3)
    return Retrying(retry=retry_if_exception(passes), stop=stop, wait=pause, reraise=True)


@dataclass(frozen=True)
class Broker:
    url: str = field(repr=False)  # It may hold a password.

    def __post_init__(self) -> None:
        try:
            self.connect().connection_pool.make_connection()  # Checks the settings; opens nothing.
            parts = urlsplit(self.url)
            if parts.scheme != "unix" and "@" in parts.path + parts.query + parts.fragment:
                raise ValueError("part of a password would be taken for the host")
        except (ValueError, TypeError, redis.RedisError):  # Their messages quote the URL.
            raise RequestError(
                "GRAPHKILN_BROKER is not the address of a Redis server.",
                hint="Write redis://:PASSWORD@HOST:6379/0, rediss://... for TLS, or unix:///PATH. "
                "Percent-encode any of / ? # @ % in the password.",
            ) from None

    @classmethod
    def from_environment(cls) -> "Broker | None":
        url = os.environ.get("GRAPHKILN_BROKER", "").strip()
        if not url:
            return None
        broker = cls(url.replace("redis+socket://", "unix://", 1))
        password = os.environ.get("GRAPHKILN_BROKER_PASSWORD")
        if password and broker.has_password:
            message = "Both GRAPHKILN_BROKER and GRAPHKILN_BROKER_PASSWORD give a password."
            raise RequestError(message, "Keep one.")
        if password:
            mark = "&" if "?" in broker.url else "?"
            return cls(f"{broker.url}{mark}password={quote(password, safe='')}")
        return broker

    @property
    def shown(self) -> str:
        return self._address("")

    @property
    def has_password(self) -> bool:
        return "password" in self._parts

    @property
    def celery_url(self) -> str:
        parts = self._parts
        user, password = (quote(parts.get(name, ""), safe="") for name in ("username", "password"))
        address = self._address(f"{user}:{password}@" if user or password else "")
        if "path" in parts:
            return f"{address.replace('unix', 'redis+socket', 1)}?virtual_host={parts.get('db', 0)}"
        return address

    @property
    def tls(self) -> dict[str, Any] | None:
        """Celery's TLS settings. Left to itself, it would not check the server's certificate."""
        if not self.url.startswith("rediss:"):
            return None
        given = {name: value for name, value in self._parts.items() if name.startswith("ssl_")}
        return {"ssl_cert_reqs": "required", **given}

    def connect(self) -> Any:
        """Return a client. It connects on first use, and again after a fork."""
        # Once, on a new connection: a restart has closed the old one, or its server was demoted.
        errors = redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError
        pool = _Pool.from_url(
            self.url,
            protocol=2,
            decode_responses=True,
            encoding_errors="replace",
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1, errors),
        )
        return redis.Redis.from_pool(pool)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn Redis's errors into ones that say what to do."""
        try:
            yield
        except redis.AuthenticationError:
            raise UnreachableError(
                f"The broker at {self.shown} refused the password.",
                hint="Give it in GRAPHKILN_BROKER: redis://:PASSWORD@HOST:6379/0",
            ) from None
        except redis.OutOfMemoryError:
            raise UnreachableError(
                f"The broker at {self.shown} is out of memory.",
                hint="Raise its maxmemory, or keep records for less long (GRAPHKILN_KEEP).",
            ) from None
        except redis.ReadOnlyError:
            raise UnreachableError(
                f"The broker at {self.shown} is a replica, which takes no writes.",
                hint="Give the primary's address in GRAPHKILN_BROKER.",
            ) from None
        except redis.RedisError as error:
            raise UnreachableError(
                f"The broker at {self.shown} cannot be used: {str(error).rstrip('.')}.",
                hint="Check that Redis is running, and GRAPHKILN_BROKER. "
                "`graphkiln doctor` tests it.",
            ) from None

    @property
    def _parts(self) -> dict[str, Any]:
        return dict(parse_url(self.url))  # type: ignore[no-untyped-call]

    def _address(self, credentials: str) -> str:
        parts = self._parts
        if "path" in parts:
            return f"unix://{credentials}{quote(parts['path'])}"
        host = parts.get("host", "localhost")
        place = f"{f'[{host}]' if ':' in host else host}:{parts.get('port', 6379)}"
        return f"{self.url.partition(':')[0]}://{credentials}{place}/{parts.get('db', 0)}"
