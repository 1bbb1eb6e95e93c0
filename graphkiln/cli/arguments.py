"""What several commands take: parameters, and the farm."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from graphkiln.runtime.errors import RequestError

if TYPE_CHECKING:
    from graphkiln.farm.base import Farm


def open_farm() -> AbstractContextManager["Farm"]:
    from graphkiln.farm import client  # `--help` imports every command, and needs no Redis client.

    return client.open_farm()


def _choose_file(path: Path) -> Path:
    from graphkiln.runtime.variants import choose_file

    return choose_file(path)


KilnFile = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL.kiln",
        help="A compiled model, or its folder for the best target that this CPU runs.",
        callback=_choose_file,
    ),
]
DataFile = Annotated[
    str | None, typer.Option("--data", metavar="FILE.npz", help="Input arrays, by name.")
]
Tolerance = Annotated[
    float | None, typer.Option(help="The largest error allowed, as --metric measures it.")
]
MetricName = Annotated[
    str | None,
    typer.Option(
        "--metric",
        help="max (the default): a row's largest difference over its largest magnitude. "
        "cosine: one minus the least cosine. top1: the share of changed winners.",
    ),
]
Manifest = Annotated[Path, typer.Argument(help="A YAML or JSON file that lists the models.")]
BatchId = Annotated[str, typer.Argument(help="A batch's id, or `latest`.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait until every job has ended.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]

_Amount = TypeVar("_Amount", int, float)


def amount(parse: Callable[[str], _Amount], text: str, flag: str, least: float = 0.001) -> _Amount:
    """Read a flag's size or duration."""
    try:
        value = parse(text)
    except ValueError as error:
        raise RequestError(f"{flag}: {error}.", "Give a number and its unit.") from None
    if value < least:
        raise RequestError(f"{flag} is {text}.", "Give more than that.")
    return value
