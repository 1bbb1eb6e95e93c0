"""Configuration files as people save them. Every fault names the file, the line and the field."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from graphkiln.atc.keys.settings import Refusal, Settings
from graphkiln.pipeline.readers.text import decode_text
from graphkiln.pipeline.request.faults import Fault, problem_of

T = TypeVar("T")
Place = tuple[str | int, ...]
"""The path to a field from the top of its document."""

MAX_BYTES = 16 << 20
_MAX_DEPTH = 32
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_JSON_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_JSON_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[]}}])")
_JSON_TOKEN = re.compile(rf"{_STRING}|[][{{}},\n]|[^][{{}},:\s\"]+")
_PROTO_SPACE = re.compile(r"(?:[\s,;]+|(?:#|//)[^\n]*)*+")
_PROTO_FIELD = re.compile(r"(\w+)\s*+(:?)(?:\s*+(\{)|[ \t]*+)")
_PROTO_QUOTED = r"""\s*+"([^"\n]*)"|\s*+'([^'\n]*)'"""
_PROTO_WORD = re.compile(rf"{_PROTO_QUOTED}|\[([^][]*)\]|([^\s#{{}},;:]+)(?![^\s#}},;])")
_PROTO_LINE = re.compile(rf"{_PROTO_QUOTED}|((?:[^\s#{{}}]|[ \t]++(?=[^\s#{{}}]))+)")


class Config:
    def __init__(self, path: Path, key: str, code: str = "E13006") -> None:
        """Read the file that the option `key` names. `code` is for faults in its content."""
        self.path = path
        self._key = key
        self._code = code
        self._lines: dict[Place, int] = {}
        self.text = self._read()

    @classmethod
    def named_by(cls, ge: Settings, key: str, code: str = "E13006") -> Self:
        return cls(ge.path(ge[key]), ge.name(key), code)

    def bad(self, where: int | Place, problem: str, hint: str = "") -> Refusal:
        """Describe a fault at a line, or in a field."""
        return Refusal(self._fault(where, problem, hint))

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield the lines that say something, by number, without their comments."""
        for number, line in enumerate(self.text.split("\n"), 1):
            if content := re.split(r"(?:^|\s)(?:#|//)", line, maxsplit=1)[0].strip():
                yield number, content

    def json(self, schema: type[T]) -> T:
        """Read JSON, which may hold comments and a comma after a last item."""
        text = _JSON_COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n") + " ", self.text)
        text = _JSON_LAST_COMMA.sub(lambda m: m[1] or " ", text)
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            last = self._locate_json(text[: error.pos])
            after = f", after {_spell(last)}" if last else ""
            word = text[error.pos :][:20].partition("\n")[0]
            found = f"{error.msg}, at {word!r}" if word else f"{error.msg}, but the text ends"
            message = f"{self.path}, line {error.lineno}{after}: this is not JSON ({found})."
            raise Refusal(Fault(self._key, message, "Mend its syntax.", "E10032")) from None
        except (ValueError, RecursionError):
            raise self.bad(1, "it nests too deeply, or holds too long a number") from None
        self._locate_json(text)
        return self._validate(document, schema)

    def prototext(self, schema: type[T], repeated: set[str], whole_lines: bool = False) -> T:
        """Read protobuf's text format. With `whole_lines`, a bare value runs to its line's end."""
        text, position, line = self.text, 0, 1
        stack: list[tuple[Place, dict[str, Any]]] = [((), {})]
        while (start := _end_of(_PROTO_SPACE, text, position)) < len(text):
            line += text.count("\n", position, start)
            place, message = stack[-1]
            if text[start] == "}" and len(stack) > 1:
                stack.pop()
                position = start + 1
                continue
            field = _PROTO_FIELD.match(text, start)
            if field is None or len(stack) > _MAX_DEPTH:
                raise self.bad(line, f"a field's name is expected, not {text[start]!r}")
            name, is_block = field[1], bool(field[3])
            place += (name, len(message.get(name, ()))) if name in repeated else (name,)
            self._lines[place] = line
            if name in message and name not in repeated:
                raise self.bad(place, "it is given twice", "Give it once.")
            value: Any = {}
            position = field.end()
            if is_block:
                stack.append((place, value))
            elif field[2] and (
                found := (_PROTO_LINE if whole_lines else _PROTO_WORD).match(text, position)
            ):
                value, position = found[found.lastindex or 0], found.end()
            else:
                raise self.bad(place, "it has no value", f"Write it as {name}: VALUE")
            message[name] = [*message.get(name, ()), value] if name in repeated else value
            line += text.count("\n", start, position)
        if len(stack) > 1:
            raise self.bad(stack[-1][0], "its { is never closed", "Add the }.")
        return self._validate(stack[0][1], schema)

    def _read(self) -> str:
        try:
            with self.path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            code = "E10410" if isinstance(error, FileNotFoundError) else "E13001"
            reason = getattr(error, "strerror", error)
            message = f"{self._key} names {self.path}, which cannot be read: {reason}."
            raise Refusal(Fault(self._key, message, "Check the path.", code)) from None
        if len(content) > MAX_BYTES:
            raise self.bad(1, f"the file is over {MAX_BYTES >> 20} MiB", "Check the path.")
        return re.sub(r"\r\n?", "\n", decode_text(content)).replace("\xa0", " ")

    def _locate_json(self, text: str) -> Place:
        """Record the line of every field, and return the last field met."""
        line, expects_name = 1, False
        place: list[str | int] = []
        for token in _JSON_TOKEN.findall(text):
            line += token == "\n"
            if token in ("]", "}"):
                place, expects_name = place[:-1], False
            elif token == "," and place and isinstance(place[-1], int):
                place[-1] += 1
            elif token == ",":
                expects_name = True
            elif token != "\n":
                if expects_name and place:
                    place[-1] = token.strip('"')
                self._lines.setdefault(tuple(place), line)
                expects_name = token == "{"
                if token in ("[", "{"):
                    place.append(0 if token == "[" else "")
        return next(reversed(self._lines), ())

    def _validate(self, document: Any, schema: type[T]) -> T:
        try:
            return TypeAdapter(schema).validate_python(document)
        except ValidationError as error:
            faults = [self._fault(found["loc"], problem_of(found), "") for found in error.errors()]
            raise Refusal(*faults[:20]) from None

    def _fault(self, where: int | Place, problem: str, hint: str) -> Fault:
        if isinstance(where, int):
            location = f"line {where}"
        else:
            known = (where[:depth] for depth in range(len(where), 0, -1))
            line = next((self._lines[place] for place in known if place in self._lines), 1)
            location = f"line {line}, {_spell(where)}" if where else f"line {line}"
        return Fault(self._key, f"{self.path}, {location}: {problem}.", hint, self._code)


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _spell(place: Place) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    return "".join(parts).removeprefix(".")
