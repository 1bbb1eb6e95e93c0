"""The calls of sort.h and suppression.h."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Operand, Out, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.graph import dims
from graphkiln.pipeline.ops.sorting import Sort, Suppression


def sort(problem: Sort, settings: Settings) -> list[Tensor]:
    *rows, length, width = problem.keys.shape
    fields = {"rows": dims.product(rows), "length": length, "count": problem.count, "width": width}
    out = Out("order", *problem.results()[0])
    return ir.call("sort", [Operand("keys", problem.keys)], [out], fields)


def suppression(problem: Suppression, settings: Settings) -> list[Tensor]:
    images, classes, boxes = problem.scores.shape
    names = ("corners", "scores", "overlap_threshold", "score_threshold")
    operands = [Operand(name, x) for name in names if (x := getattr(problem, name))]
    selected, count = problem.results()
    outs = [Out("selected", *selected), Out("count", *count)]
    fields = {"images": images, "classes": classes, "boxes": boxes, "most": problem.most}
    return ir.call("suppression", operands, outs, fields)
