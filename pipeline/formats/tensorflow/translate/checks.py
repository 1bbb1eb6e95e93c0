"""The operators that may fail a run. The last result of each is its flag: see ../checks.py."""

from graphkiln.pipeline.formats.tensorflow.protos import TYPE_CODES, Message, sizes_of
from graphkiln.pipeline.formats.tensorflow.translate.arrays import shape_of
from graphkiln.pipeline.formats.tensorflow.translate.builder import Builder
from graphkiln.pipeline.formats.tensorflow.translate.maths import is_finite
from graphkiln.pipeline.formats.tensorflow.translate.registry import translation
from graphkiln.pipeline.graph.dtypes import BOOL
from graphkiln.pipeline.graph.model import Value


@translation("Assert", outputs=())
def assertion(b: Builder, condition: Value, *, message: str) -> Value:
    return b.own("Assert", condition, reason=f"assertion failed: {message}".rstrip(" .:"))


@translation("CheckNumerics", "CheckNumericsV2")
def check_numerics(b: Builder, x: Value, *, message: str = "") -> list[Value]:
    finite = is_finite(b, b.channels_first(x) if b.is_planar(x) else x)
    reason = f"its input has NaN or infinity: {message}".rstrip(" .:")
    return [x, b.own("CheckNumerics", finite, reason=reason)]


@translation("EnsureShape")
def ensure_shape(b: Builder, x: Value, *, shape: Message) -> list[Value]:
    wanted = sizes_of(shape)
    if wanted is None or len(wanted) != x.rank:
        fits = b.constant(wanted is None, BOOL)
    else:
        fixed = {axis: size for axis, size in enumerate(wanted) if size is not None}
        sizes = b.op("Gather", shape_of(b, x, out_type=TYPE_CODES["int64"]), [*fixed])
        fits = b.op("Equal", sizes, [*fixed.values()])
    reason = f"its input's shape is not {list(wanted or ())}"
    return [x, b.own("EnsureShape", fits, reason=reason)]


@translation("IdentityN")
def delayed(b: Builder, x: Value, flag: Value) -> Value:
    """Only the importer's own come here."""
    return b.own("After", x, flag)
