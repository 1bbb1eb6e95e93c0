"""The call of random_key.h."""

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Out, Tensor
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.ops.random import RandomKey


def random_key(problem: RandomKey, settings: Settings) -> list[Tensor]:
    fields = {"seed": problem.seed, "is_fresh": int(problem.is_fresh)}
    return ir.call("random_key", [], [Out("key", *problem.results()[0])], fields)
