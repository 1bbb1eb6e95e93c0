"""Telling a URL from the path that was asked for."""

import re
from pathlib import Path

from .errors import RequestError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # A path has lost the second slash.


def refuse_url(path: Path, role: str, hint: str) -> None:
    """The URL is not quoted, as it may hold a secret."""
    if _URL.match(str(path)):
        raise RequestError(f"{role} is a URL.", hint)


def refuse_url_as_output(path: Path) -> None:
    """It would make folders on this machine, which are named after its password."""
    refuse_url(path, "The output", "Give a path, and upload the result afterwards.")
