"""`graphkiln verify`."""

from typing import Annotated

import typer

from graphkiln.cli.arguments import DataFile, Json, KilnFile, MetricName, Tolerance
from graphkiln.cli.output import out, print_json, print_note, progress, table


def verify(
    model: KilnFile,
    against: Annotated[str, typer.Option(metavar="SOURCE", help="The source model, or its URL.")],
    data: DataFile = None,
    tolerance: Tolerance = None,
    metric: MetricName = None,
    per_layer: Annotated[
        bool, typer.Option("--per-layer", help="Also find the first source node that differs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compare a compiled model with its source. Exits with 1 unless they are shown to match."""
    from graphkiln.pipeline.captures import Inputs, capture_inputs
    from graphkiln.pipeline.formats.conversions import load_converted
    from graphkiln.pipeline.layer_comparison import blame, compare_layers
    from graphkiln.pipeline.request.metrics import check_tolerance
    from graphkiln.pipeline.verify.data import read_data
    from graphkiln.pipeline.verify.judge import Mismatch
    from graphkiln.pipeline.verify.stage import verify_file
    from graphkiln.runtime import read_description
    from graphkiln.runtime.floats import ieee_floats
    from graphkiln.store import open_store

    check_tolerance(tolerance)
    description = read_description(model)
    arrays = {} if data is None else read_data(data)
    store = open_store()
    with progress(["capture", "verify", "layers"]) as announce, ieee_floats():
        announce("capture")
        captured = capture_inputs(Inputs(against), store)
        key, store = captured.source.key, store.restricted(captured.mode)
        source = load_converted(key, store)
        if not source.made(description.source_sha256):
            print_note(f"{model} was compiled from another file than this source.")
        announce("verify")
        try:
            verdict = verify_file(model, source, store, arrays, tolerance, metric)
        except Mismatch as mismatch:
            if not per_layer:
                raise
            announce("layers")
            layers = compare_layers(model, key, store, mismatch.feeds or arrays)
            raise blame(mismatch, layers) from None
        layers = compare_layers(model, key, store, arrays) if per_layer and verdict.verified else []
    if as_json:
        listed = [
            {"node": layer.node, "op": layer.op, "tensor": layer.tensor}
            | {"difference": min(layer.difference.error, 1e30)}
            for layer in layers
        ]
        print_json(verdict.findings() | ({"layers": listed} if per_layer else {}))
    else:
        listing = table("node", "op", "error")
        for layer in layers:
            listing.add_row(layer.node, layer.op, f"{layer.difference.error:.1e}")
        cases = "".join(f"\n  {case}" for case in verdict.cases if case)
        if layers:
            out.print(listing)
        out.print(f"{model} is {verdict}{cases}", soft_wrap=True)
    if not verdict.verified:
        raise typer.Exit(1)
