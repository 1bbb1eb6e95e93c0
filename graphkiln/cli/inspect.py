"""`graphkiln inspect`: what a compiled model takes and gives, what runs where, and why."""

from pathlib import Path
from typing import Annotated

import typer

from graphkiln.cli.arguments import Json, KilnFile
from graphkiln.cli.output import err, print_json
from graphkiln.files import check_destination, publish
from graphkiln.runtime.description import Description
from graphkiln.runtime.errors import RequestError


def inspect(
    model: KilnFile,
    nodes: Annotated[bool, typer.Option("--nodes", help="List every node and task.")] = False,
    html: Annotated[
        bool, typer.Option("--html", help="Write a page. This runs the model, for its profile.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PAGE.html", help="By default, MODEL.html."),
    ] = None,
    no_profile: Annotated[
        bool, typer.Option("--no-profile", help="Write the page without running the model.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a compiled model's inputs and outputs, engines, fusions and memory."""
    from graphkiln.cli.model_document import model_document
    from graphkiln.cli.model_tables import print_description
    from graphkiln.runtime import read_description
    from graphkiln.runtime.weights import check_weights

    if (output or no_profile) and not html:
        raise RequestError("--output and --no-profile apply only to the page.", "Add --html.")
    check_weights(model)
    description = read_description(model)
    if html:
        _write_page(model, description, output or Path(f"{model.stem}.html"), not no_profile)
    if as_json:
        print_json(model_document(model, description))
    elif not html:
        print_description(model, description, nodes)


def _write_page(model: Path, description: Description, page: Path, run: bool) -> None:
    from graphkiln.dashboard.model_page import model_page

    check_destination(page, model)
    publish(page, model_page(model, description, run), model)
    err.print(f"Wrote {page}", soft_wrap=True)
