"""The loop IR: all that an operator's lowering is written in.

A tensor is a `Map` (pointwise work and indexed loads), a reduction, an `Assembly` (scatter and
scan), or the result of a `Problem`, which an engine solves, mostly by a library `call`.
"""

from graphkiln.pipeline.codegen.ir.calls import CName, Field, Operand, Out, call
from graphkiln.pipeline.codegen.ir.functions import (
    apply,
    bitcast,
    ceil,
    clip,
    equal,
    erf,
    exp,
    floor,
    is_nan,
    log,
    lookup,
    maximum,
    minimum,
    reduce,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
    reduction,
    replaced,
    round_even,
    scan,
    sigmoid,
    sqrt,
    tanh,
    where,
    within,
)
from graphkiln.pipeline.codegen.ir.knowledge import (
    as_size,
    constant_ints,
    known,
    read_ints,
    read_size,
    require_all,
    true_positions,
)
from graphkiln.pipeline.codegen.ir.packed import is_weight, packed, packed_together
from graphkiln.pipeline.codegen.ir.problems import (
    FloatProducts,
    Problem,
    TensorType,
    solve,
    solve_all,
)
from graphkiln.pipeline.codegen.ir.scalars import Number, Scalar, identity, scalar
from graphkiln.pipeline.codegen.ir.tensor import (
    Assembly,
    Index,
    Map,
    Tensor,
    broadcast_shapes,
    constant,
    normal_axis,
    pointwise,
)
from graphkiln.pipeline.codegen.ir.trace import (
    Invalid,
    Unsupported,
    require,
    require_equal,
)
from graphkiln.pipeline.codegen.ir.views import (
    arange,
    broadcast_to,
    concat,
    distinct_axes,
    expand,
    flat_index,
    flip,
    from_dims,
    full,
    move_axis,
    narrow,
    pad,
    reshape,
    split_index,
    transpose,
    unsqueeze,
)
