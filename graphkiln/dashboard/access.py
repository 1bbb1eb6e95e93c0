"""Who may see the dashboard: anyone on this machine, or anyone with the token."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from flask import Request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_access(request: Request, token: str | None) -> None:
    if token is None:
        # Or any web page could read the farm, by pointing a name of its own at 127.0.0.1.
        if not is_loopback(urlsplit(f"//{request.host}").hostname or ""):
            raise Forbidden("Without a token, the dashboard answers only as localhost.")
        return
    given = request.authorization
    secret = (given.password or given.token or "") if given else ""
    if not hmac.compare_digest(secret.encode(), token.encode(errors="surrogateescape")):
        raise Unauthorized(
            "Give the dashboard's token as the password, with any user name, or as a bearer token.",
            www_authenticate=WWWAuthenticate("basic", {"realm": "GraphKiln", "charset": "UTF-8"}),
        )
