"""`graphkiln run`."""

import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.arguments import DataFile, KilnFile
from graphkiln.cli.output import Json, out, print_json, table
from graphkiln.files import check_destination, publish


def run(
    model: KilnFile,
    data: DataFile = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="By default, every core.")] = None,
    as_json: Json = False,
) -> None:
    """Run a compiled model on the arrays of an .npz file."""
    from graphkiln.pipeline.verify.data import encode_arrays, read_data
    from graphkiln.runtime import load

    if output is not None:
        check_destination(output, model, Path(data or model))
    with closing(load(model, threads=threads)) as loaded:
        feeds = {} if data is None else read_data(data)
        started = time.perf_counter()
        results = loaded.run(feeds)
        seconds = time.perf_counter() - started
    if output is not None:
        publish(output, encode_arrays(results))
    rows = [_describe(name, value) for name, value in results.items()]
    if as_json:
        print_json({"outputs": rows, "seconds": seconds, "output": output and str(output)})
        return
    listing = table("output", "dtype", "shape")
    for row in rows:
        listing.add_row(row["name"], row["dtype"], str(row["shape"]))
    out.print(listing)
    saved = "Give -o OUT.npz to save the outputs." if output is None else f"Wrote {output}"
    out.print(f"The first run took {seconds * 1e3:.1f} ms. {saved}", soft_wrap=True)


def _describe(name: str, value: Any) -> dict[str, Any]:
    if hasattr(value, "dtype"):
        return {"name": name, "dtype": value.dtype.name, "shape": list(value.shape)}
    return {"name": name, "dtype": type(value).__name__, "shape": None}
