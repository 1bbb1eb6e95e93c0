"""Reading a manifest's YAML or JSON, so that each value can be traced to its line."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from graphkiln.pipeline.readers.text import decode_text
from graphkiln.runtime.errors import RequestError
from graphkiln.runtime.paths import refuse_url
from graphkiln.store.urls import redact

Place = tuple[str | int, ...]
"""The keys and indices that lead to a value."""

_SCALAR_TYPES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "float": r"(?![1-9][0-9]{0,2}\.000$)"  # That may be two or two thousand.
    r"([-+]?[0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+][0-9]+)?|(?i:[-+]?\.inf|\.nan)",
    "merge": "<<",
}
"""What is not text. YAML's own schemas would take the shape 0x3 for three, and 010 for eight."""

_TAG = "tag:yaml.org,2002:"
_TEXT_KEYS = {"path", "name", "data", "model", "profile"}  # A model may be named `no` or 1.50.
_MOST_BYTES = 64 << 20
_MOST_VALUES = 5_000_000  # With aliases expanded.
_CHARACTERS_PER_VALUE = 16  # So a long text counts as many.
_MOST_DEPTH = 32
_MOST_FAULTS_SHOWN = 50


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers: ClassVar = {
        None: [(_TAG + name, re.compile(rf"({text})\Z")) for name, text in _SCALAR_TYPES.items()]
    }
    _depth = 0

    def descend_resolver(self, parent: Any, index: Any) -> None:
        self._depth += 1
        if self._depth > _MOST_DEPTH + 1:  # Far more would overflow libyaml's stack.
            raise RecursionError

    def ascend_resolver(self) -> None:
        self._depth -= 1


@dataclass(frozen=True, order=True)
class Fault:
    file: str
    line: int
    message: str
    hint: str = ""

    def __post_init__(self) -> None:
        vars(self)["message"] = redact(self.message)  # It may quote whatever was typed.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


class ManifestError(RequestError):
    faults: Sequence[Fault] = ()

    @classmethod
    def of(cls, faults: Iterable[Fault]) -> "ManifestError":
        found = sorted(set(faults))
        error = cls(str(found[0]), found[0].hint)
        if len(found) > 1:
            lines = [f"\n  {fault} {fault.hint}".rstrip() for fault in found[:_MOST_FAULTS_SHOWN]]
            hint = "Mend each of them." + (" `plan --json` lists all." * (len(lines) < len(found)))
            error = cls(f"The manifest has {len(found)} faults:{''.join(lines)}", hint)
        error.faults = found
        return error


class ManifestFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.faults: list[Fault] = []
        self._sizes: dict[int, int] = {}
        self._root: Any = None
        self.content = self._parse(_without_surrogates(self._read()))

    def fault(self, place: Place, message: str, hint: str = "") -> None:
        self.faults.append(Fault(str(self.path), self.line(place), message, hint))

    def line(self, place: Place) -> int:
        """Return the line of the value at this place, or of the nearest one that holds it."""
        node, line = self._root, 0
        for part in place:
            if isinstance(node, yaml.MappingNode):
                for key, value in reversed(node.value):
                    if key.value == part:
                        node, line = value, key.start_mark.line
                        break
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                node = node.value[part]
                line = node.start_mark.line
        return line + 1

    def _read(self) -> bytes:
        refuse_url(self.path, "The manifest", "Give a local file, whose models may be at URLs.")
        try:
            with self.path.open("rb") as file:
                text = file.read(_MOST_BYTES + 1)
        except OSError as error:
            raise RequestError(
                f"The manifest {self.path} cannot be read: {error.strerror}.",
                hint="Name a YAML or JSON file that lists the models.",
            ) from None
        if len(text) > _MOST_BYTES or self.path.suffix in (".onnx", ".pb", ".kiln"):
            raise RequestError(
                f"{self.path} is not a manifest: it is a model, or larger than 64 MiB.",
                hint="List models in a YAML file, as `models: [models/*.onnx]`, "
                "or build a single one with `graphkiln compile`.",
            )
        return text

    def _parse(self, text: bytes) -> Any:
        try:
            loader = _Loader(text)
            self._root = loader.get_single_node()
            if self._root is not None and self._prepare(self._root) > _MOST_VALUES:
                raise RecursionError
            return None if self._root is None else loader.construct_document(self._root)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = mark.line + 1 if mark else 1
            message = f"This is not valid YAML or JSON: {error.context or ''} {error.problem}."
            hint = "Indent with spaces, and put quotes around text that holds : or starts with *."
            if pasted := _line_of_no_break_space(text):
                hint = f"Line {pasted} has a no-break space (U+00A0). Retype it as a plain one."
            elif text.lstrip().startswith(b"```"):
                hint = "Remove the lines of ``` around it."
        except yaml.reader.ReaderError as error:
            line = text.count(b"\n", 0, error.position) + 1
            message = f"The text is not UTF-8 or UTF-16: {error.reason}."
            hint = "Save the file as UTF-8."
        except (RecursionError, ValueError):
            line, message = 1, "The manifest nests too deeply, or its aliases expand too far."
            hint = "Write it more plainly, or split it."
        raise ManifestError.of([Fault(str(self.path), line, " ".join(message.split()), hint)])

    def _prepare(self, node: Any, is_text: bool = False) -> int:
        """Mark names as text, find repeated keys, and count the values under a node."""
        if isinstance(node, yaml.ScalarNode):
            if is_text and node.tag not in (f"{_TAG}merge", f"{_TAG}null"):
                node.tag = f"{_TAG}str"
            return 1 + len(node.value) // _CHARACTERS_PER_VALUE
        if id(node) not in self._sizes:
            if isinstance(node, yaml.SequenceNode):
                size = sum(self._prepare(item) for item in node.value)
            else:
                size = sum(
                    self._prepare(key, True) + self._prepare(value, str(key.value) in _TEXT_KEYS)
                    for key, value in node.value
                )
                self._check_keys(key for key, _ in node.value)
            self._sizes[id(node)] = size + 1
        return self._sizes[id(node)]

    def _check_keys(self, keys: Iterable[Any]) -> None:
        seen: dict[str, Any] = {}
        for key in keys:
            first = seen.setdefault(str(key.value), key)
            if first is not key and key.value != "<<":
                message = f"{key.value!r} was given already, on line {first.start_mark.line + 1}."
                line = key.start_mark.line + 1
                self.faults.append(Fault(str(self.path), line, message, "Give it once."))


def _line_of_no_break_space(text: bytes) -> int | None:
    """Find one that stands where YAML needs a space, as in text pasted from a web page."""
    lines = decode_text(text).split("\n")
    misplaced = re.compile(r"(^ *|[-:,])\xa0")
    return next((number for number, line in enumerate(lines, 1) if misplaced.search(line)), None)


def _without_surrogates(text: bytes) -> bytes:
    """JSON escapes an emoji as two surrogates, the one part of it that libyaml refuses."""
    if not re.search(rb"\\u[dD][89abAB]", text):
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    escapes = rb"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F].."
    return re.sub(escapes, lambda found: b"\\U%08x" % ord(json.loads(b'"%b"' % found[0])), text)
