"""`graphkiln run`."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphkiln.cli.arguments import DataFile, Json, KilnFile
from graphkiln.cli.output import out, print_json, print_note, table
from graphkiln.files import check_destination, publish
from graphkiln.runtime.errors import RequestError

if TYPE_CHECKING:
    from graphkiln.runtime import Model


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
    with load(model, threads=threads) as loaded:
        feeds = _no_feeds(loaded) if data is None else read_data(data)
        started = time.perf_counter()
        results = loaded.run(feeds)
        seconds = time.perf_counter() - started
        if folder := json.loads(loaded.description.options).get("profile"):
            _write_profile(loaded, feeds, Path(folder, f"{model.stem}_profile.json"))
    if output is not None:
        publish(output, encode_arrays(results), model, Path(data or model))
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


def _no_feeds(model: "Model") -> dict[str, Any]:
    from graphkiln.runtime.signature import is_optional

    if names := [repr(port.name) for port in model.inputs if not is_optional(port)]:
        raise RequestError(
            f"The model's inputs are missing: {', '.join(names)}.",
            hint="Save them by name with numpy.savez, and give --data FILE.npz. "
            "`graphkiln bench` runs a model on generated inputs.",
        )
    return {}


def _write_profile(model: "Model", feeds: dict[str, Any], path: Path) -> None:
    from graphkiln.pipeline.measure.profile import profile_model

    trace = profile_model(model, feeds, seconds=0).trace()
    publish(path, json.dumps(trace).encode(), model.path)
    print_note(f"The tasks' times are in {path}, which Perfetto opens.")


def _describe(name: str, value: Any) -> dict[str, Any]:
    if hasattr(value, "dtype"):
        return {"name": name, "dtype": value.dtype.name, "shape": list(value.shape)}
    return {"name": name, "dtype": type(value).__name__, "shape": None}
