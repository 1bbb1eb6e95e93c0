"""Whether a kernel may multiply floats on the tile unit, as split.h does."""

from graphkiln.pipeline.codegen.ir import Field, FloatProducts
from graphkiln.pipeline.engines.cpu.kernels.candidates import Settings
from graphkiln.pipeline.engines.cpu.targets import Target
from graphkiln.pipeline.graph.model import Arithmetic


def takes_three_products(target: Target) -> bool:
    """They round more, so a CPU that would use vectors instead must not be able to verify them."""
    return "amx_bf16" in target.cpu_features


def split_fields(problem: FloatProducts, settings: Settings) -> dict[str, Field]:
    """Return `split_parts`: into how many bfloat16 the kernel may cut a float, where that pays."""
    if settings.options.plain_arithmetic or not settings.target.may_have("amx_bf16"):
        return {}
    is_permitted = problem.arithmetic >= Arithmetic.BF16X3
    return {"split_parts": 2 if is_permitted and takes_three_products(settings.target) else 3}
