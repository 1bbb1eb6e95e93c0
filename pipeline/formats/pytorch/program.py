"""A .pt2 file, loaded in PyTorch."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils._sympy.value_ranges import bound_sympy

from graphkiln.pipeline.formats.original import Export, Original
from graphkiln.pipeline.formats.pytorch import bridge, program_file
from graphkiln.pipeline.formats.rival import Feeds
from graphkiln.pipeline.graph.signature import Bounds


class Program(Original):
    def __init__(self, path: Path) -> None:
        with TemporaryDirectory(prefix="graphkiln-") as folder:
            self._interface = program_file.rewrite(path, safe := Path(folder, "model.pt2"))
            self._program = torch.export.load(safe)

    def run(self, feeds: Feeds, threads: int) -> dict[str, Any]:
        arguments = [
            bridge.as_tensor(feeds[name]) if name else constant
            for name, constant in self._interface.arguments
        ]
        with bridge.inference(threads):
            results = zip(self._interface.outputs, self._module(*arguments), strict=True)
        return {name: bridge.as_array(result) for name, result in results if name}

    @bridge.quietly()
    def export(self, folder: Path) -> Export:
        model = torch.onnx.export(
            self._program,
            input_names=[name for name, _ in self._interface.arguments if name],
            output_names=list(filter(None, self._interface.outputs)),
            opset_version=bridge.OPSET,
            verbose=False,
        ).model
        # The file does not keep the names of its `Dim`s.
        first = [port.name for port in model.graph.inputs[:1]]
        path = bridge.save_onnx(model, {name: {0: "batch"} for name in first}, folder)
        return Export(path, self._ranges({port.name: port.shape for port in model.graph.inputs}))

    def _ranges(self, shapes: dict[str, Any]) -> dict[str, Bounds]:
        """Return the bounds that PyTorch checks at each call, by the export's names for sizes."""
        program, ranges = self._program, {}
        specs = program.graph_signature.input_specs
        nodes = zip(specs, program.graph.find_nodes(op="placeholder"), strict=True)
        given = [node for spec, node in nodes if spec.kind.name == "USER_INPUT"]
        for (name, _), node in zip(self._interface.arguments, given, strict=True):
            for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                if name and not isinstance(size, int):
                    span = bound_sympy(size.node.expr, program.range_constraints)
                    ranges[str(shapes[name][axis])] = _bounds_of(span)
        return {name: bounds for name, bounds in ranges.items() if bounds != (0, None)}

    @cached_property
    @bridge.quietly()
    def _module(self) -> Any:
        return self._program.module()


def _bounds_of(span: Any) -> Bounds:
    """The tracer takes 0 and 1 for constants, so a least size of 2 is none, in PyTorch too."""
    low = int(span.lower) if span.lower > 2 else 0
    return low, int(span.upper) if span.upper.is_Integer else None
