"""Putting failures to the author of a manifest: by cause, and with hints in a manifest's words."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from graphkiln.tasks.records.jobs import Failure, Job

# The flags of `compile`, each with a manifest's key for it.
_SWITCHES = {"--no-fallback": "fallback: false", "--no-verify": "verify: false"}
_MAPPINGS = {"--option": "options", "--shape": "shapes", "--dim": "dims"}
_VALUES = {
    "--precision": "precision",
    "--target": "target",
    "--data": "data",
    "--tolerance": "tolerance",
    "--metric": "metric",
}

_FLAG = re.compile(
    r"`[^`]*`"  # A command keeps its own flags.
    r"|(?<![\w-])(?P<flag>--[a-z-]+)"
    r"(?: (?P<name>[^\s=]+)=(?P<entry>\S*[^\s.,;])| (?P<value>[a-z_-]*\d(?:\S*[^\s.,;])?))?"
)
_NUMBER = re.compile(r"\b(\d+(?:[.,]\d+)*(?:e[+-]?\d+)?)")


@lru_cache(maxsize=256)  # The jobs of a large batch share a few hints.
def in_manifest_words(hint: str) -> str:
    """Respell the flags that a hint names: `--option a=1` becomes `options: {a: 1}`."""
    return _FLAG.sub(_as_key, hint)


def _as_key(found: re.Match[str]) -> str:
    flag, name, entry, value = found.group("flag", "name", "entry", "value")
    if flag in _MAPPINGS and name:
        entry = f"[{entry}]" if "," in entry else entry
        return f"`{_MAPPINGS[flag]}: {{{name}: {entry}}}`"
    if flag in _VALUES and value:
        return f"`{_VALUES[flag]}: {value}`"
    key = (_SWITCHES | _MAPPINGS | _VALUES).get(flag)
    return found[0].replace(flag, f"`{key}`", 1) if key else found[0]


def error_document(error: Failure) -> dict[str, str]:
    return {**vars(error), "hint": in_manifest_words(error.hint)}


def group_failures(jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """Group the failed jobs whose errors differ only in numbers and in the model's file.

    A group's message holds for each of its jobs: FILE and N stand for what they do not share.
    """
    groups: dict[tuple[str, ...], list[tuple[Job, Failure]]] = defaultdict(list)
    for job in jobs:
        if error := job.error:
            message, hint = (_split(text, job)[::2] for text in (error.message, error.hint))
            groups[error.stage, error.kind, str(message), str(hint)].append((job, error))
    return [_group_document(group) for group in sorted(groups.values(), key=len, reverse=True)]


def _group_document(group: Sequence[tuple[Job, Failure]]) -> dict[str, Any]:
    message = _common([_split(error.message, job) for job, error in group])
    hint = _common([_split(error.hint, job) for job, error in group])
    _, first = group[0]
    return {
        **error_document(replace(first, message=message, hint=hint)),
        "example": None if first.message == message else first.message,
        "count": len(group),
        "jobs": [job.spec.label for job, _ in group],
    }


def _split(text: str, job: Job) -> list[str]:
    """Return a text's wording at the even places, and its file and numbers at the odd ones."""
    parts: list[str] = []
    for piece in text.split(job.spec.location):
        parts += [*_NUMBER.split(piece), job.spec.location]
    return parts[:-1]


def _common(texts: Sequence[list[str]]) -> str:
    words = []
    for first, *others in zip(*texts, strict=True):
        shared = all(other == first for other in others)
        words.append(first if shared else "N" if _NUMBER.fullmatch(first) else "FILE")
    return "".join(words)
