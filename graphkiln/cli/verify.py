"""`graphkiln verify`."""

from dataclasses import asdict
from typing import Annotated

import typer

from graphkiln.cli.arguments import DataFile, KilnFile, Tolerance
from graphkiln.cli.output import Json, out, print_json, print_note, progress


def verify(
    model: KilnFile,
    against: Annotated[str, typer.Option(metavar="SOURCE", help="The source model, or its URL.")],
    data: DataFile = None,
    tolerance: Tolerance = None,
    as_json: Json = False,
) -> None:
    """Compare a compiled model with its source. Exits with 1 unless they are shown to match."""
    from graphkiln.api import check_tolerance
    from graphkiln.pipeline.sources import capture, load_source
    from graphkiln.pipeline.verify.data import read_data
    from graphkiln.pipeline.verify.stage import verify_file
    from graphkiln.runtime import read_description
    from graphkiln.store import open_store

    check_tolerance(tolerance)
    description = read_description(model)
    arrays = {} if data is None else read_data(data)
    store = open_store()
    with progress(["capture", "verify"]) as announce:
        announce("capture")
        source = load_source(capture(against, store).key, store)
        if source.model != description.source_sha256:
            print_note(f"{model} was compiled from another file than this source.")
        announce("verify")
        verdict = verify_file(model, source, store, arrays, tolerance)
    if as_json:
        print_json(asdict(verdict))
    else:
        cases = "".join(f"\n  {case}" for case in verdict.cases if case)
        out.print(f"{model} is {verdict}{cases}", soft_wrap=True)
    if not verdict.verified:
        raise typer.Exit(1)
