"""The kernel library's C files, and the facts that Python reads from them instead of repeating."""

import re
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

KERNEL_FILES = {path.name: path for path in sorted(Path(__file__).parent.glob("kernels/*/*.[ch]"))}
"""No two files share a name, so one includes another by its name alone."""

_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)


@cache
def read_kernel_file(name: str) -> str:
    return KERNEL_FILES[name].read_text(encoding="utf-8")


def c_constant(file: str, name: str) -> int:
    """Return the whole number that a file gives a name, as a macro or as an enumerator."""
    (digits,) = re.findall(rf"(?:#define {name} |\b{name} = )(\d+)\s*[,}}\n]", _code(file))
    return int(digits)


def c_enum(file: str, typedef: str, suffix: str = "") -> Any:
    """Return a C enum as an IntEnum, whose members' names lack `KILN_` and `suffix`."""
    (body,) = re.findall(rf"typedef enum {{([^}}=]*)}} {typedef};", _code(file))
    return IntEnum(typedef, re.findall(rf"KILN_(\w+){suffix}\b", body), start=0)


def _code(file: str) -> str:
    return _COMMENT.sub("", read_kernel_file(file))
