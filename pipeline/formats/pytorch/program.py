"""A .pt2 file, loaded in PyTorch."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from graphkiln.pipeline.formats.original import Original
from graphkiln.pipeline.formats.pytorch import bridge, program_file
from graphkiln.pipeline.formats.rival import Feeds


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
    def export(self, folder: Path) -> Path:
        model = torch.onnx.export(
            self._program,
            input_names=[name for name, _ in self._interface.arguments if name],
            output_names=list(filter(None, self._interface.outputs)),
            opset_version=bridge.OPSET,
            verbose=False,
        ).model
        # The file does not keep the names of its `Dim`s.
        first = [port.name for port in model.graph.inputs[:1]]
        return bridge.save_onnx(model, {name: {0: "batch"} for name in first}, folder)

    @cached_property
    @bridge.quietly()
    def _module(self) -> Any:
        return self._program.module()
