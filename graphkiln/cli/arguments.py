"""Parameters that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

KilnFile = Annotated[Path, typer.Argument(metavar="MODEL.kiln", help="A compiled model.")]
DataFile = Annotated[
    str | None, typer.Option("--data", metavar="FILE.npz", help="Input arrays, by name.")
]
Tolerance = Annotated[
    float | None,
    typer.Option(help="The largest error allowed, relative to an output's largest magnitude."),
]
