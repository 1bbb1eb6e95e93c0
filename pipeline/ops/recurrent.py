"""RNN, GRU and LSTM. One product projects the whole input; only the state's is left in the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from graphkiln.pipeline.codegen import ir
from graphkiln.pipeline.codegen.ir import Invalid, Tensor
from graphkiln.pipeline.codegen.ir.control import Append, Cell, Clear, Put, fetch, repeat
from graphkiln.pipeline.graph.dims import Dim
from graphkiln.pipeline.graph.dtypes import INT64
from graphkiln.pipeline.ops import activations
from graphkiln.pipeline.ops.matmul import matmul
from graphkiln.pipeline.ops.operands import as_weight, slice_at, with_shape
from graphkiln.pipeline.ops.registry import lowering, require_choice

Activation = Callable[[Tensor], Tensor]

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# With the parameters that each takes from the node's lists, while those last.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "relu": (activations.relu, ()),
    "tanh": (ir.tanh, ()),
    "sigmoid": (ir.sigmoid, ()),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "thresholdedrelu": (activations.thresholded_relu, ("alpha",)),
    "elu": (activations.elu, ("alpha",)),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "affine": (activations.affine, ("alpha", "beta")),
    "scaledtanh": (activations.scaled_tanh, ("alpha", "beta")),
}


@dataclass(frozen=True)
class Recurrence:
    """The attributes that all three share."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int = 0

    def functions(self, defaults: list[str]) -> list[list[Activation]]:
        """Return the activations of each direction."""
        require_choice("direction", self.direction, _DIRECTIONS)
        passes = len(_DIRECTIONS[self.direction])
        names = self.activations or defaults * passes
        if len(names) < len(defaults) * passes:
            raise Invalid(f"it needs {len(defaults) * passes} activations, not {len(names)}")
        left = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}

        def activation(name: str) -> Activation:
            if name.lower() not in _ACTIVATIONS:
                raise Invalid(f"there is no activation {name!r}")
            function, taken = _ACTIVATIONS[name.lower()]
            return partial(function, **{key: left[key].pop(0) for key in taken if left[key]})

        each = map(activation, names)
        return [[next(each) for _ in defaults] for _ in range(passes)]


@dataclass(frozen=True)
class Weights:
    """`[direction, gate * hidden, depth]`, and the node's input that they are a view of."""

    tensor: Tensor
    source: Tensor

    @classmethod
    def of(cls, given: "Tensor | Weights") -> "Weights":
        return given if isinstance(given, Weights) else cls(given, given)

    def matrix(self, direction: int, first: Dim, count: Dim) -> Tensor:
        """Return the transpose of some rows of one direction."""
        rows = ir.narrow(slice_at(self.tensor, 0, direction), 0, first, count)
        return as_weight(ir.transpose(rows, [1, 0]), self.source)

    def times(self, x: Tensor, direction: int, first: Dim, count: Dim) -> Tensor:
        return matmul(x, self.matrix(direction, first, count))


@dataclass(frozen=True)
class _Direction:
    """What one pass over the sequence computes with."""

    number: int
    hidden: Dim
    weights: Weights
    bias: Tensor  # The state's.
    activations: Sequence[Activation]
    clip: float | None

    def project(self, state: Tensor, first: int, count: int) -> Tensor:
        """Return what the state adds to some of the gates."""
        span = first * self.hidden, count * self.hidden
        return self.weights.times(state, self.number, *span) + ir.narrow(self.bias, 0, *span)

    def gate(self, gates: Tensor, number: int) -> Tensor:
        return ir.narrow(gates, -1, number * self.hidden, self.hidden)

    def activate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](
            x if self.clip is None else ir.clip(x, -self.clip, self.clip)
        )


Transition = Callable[..., list[Tensor]]
"""From a direction, the projected input at one time and the states, to the next states."""


@lowering("RNN", since=7)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    recurrence: Recurrence,
    layout: int = 0,
) -> list[Tensor]:
    def advance(d: _Direction, given: Tensor, state: Tensor) -> list[Tensor]:
        return [d.activate(0, given + d.project(state, 0, 1))]

    functions = recurrence.functions(["tanh"])
    layer = _Layer(1, Weights.of(w), Weights.of(r), bias, functions, recurrence)
    return layer.run(advance, x, lengths, [initial], batch_first=bool(layout))


@lowering("GRU", since=7)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    recurrence: Recurrence,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    def advance(d: _Direction, given: Tensor, state: Tensor) -> list[Tensor]:
        fed_back = d.project(state, 0, 3 if linear_before_reset else 2)
        update, reset = (d.activate(0, d.gate(given, n) + d.gate(fed_back, n)) for n in range(2))
        recalled = (
            reset * d.gate(fed_back, 2) if linear_before_reset else d.project(reset * state, 2, 1)
        )
        return [(1 - update) * d.activate(1, d.gate(given, 2) + recalled) + update * state]

    functions = recurrence.functions(["sigmoid", "tanh"])
    layer = _Layer(3, Weights.of(w), Weights.of(r), bias, functions, recurrence)
    return layer.run(advance, x, lengths, [initial], batch_first=bool(layout))


@lowering("LSTM", since=7)
def lstm(
    x: Tensor,
    w: Tensor | Weights,
    r: Tensor | Weights,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    initial_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    recurrence: Recurrence,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    def advance(d: _Direction, given: Tensor, state: Tensor, memory: Tensor) -> list[Tensor]:
        gates = given + d.project(state, 0, 4)

        def opening(number: int, seen: Tensor) -> Tensor:
            gate = d.gate(gates, number)
            peeped = peepholes and d.gate(slice_at(peepholes, 0, d.number), number) * seen
            return d.activate(0, gate + peeped if peeped else gate)

        admitted = opening(0, memory)
        retained = 1 - admitted if input_forget else opening(2, memory)
        memory = retained * memory + admitted * d.activate(1, d.gate(gates, 3))
        return [opening(1, memory) * d.activations[2](memory), memory]

    functions = recurrence.functions(["sigmoid", "tanh", "tanh"])
    layer = _Layer(4, Weights.of(w), Weights.of(r), bias, functions, recurrence)
    if peepholes:
        with_shape(peepholes, (len(functions), 3 * layer.hidden), "peepholes")
    return layer.run(advance, x, lengths, [initial, initial_cell], batch_first=bool(layout))


@dataclass(frozen=True)
class _Layer:
    gates: int
    input_weights: Weights
    state_weights: Weights
    bias: Tensor | None
    activations: Sequence[Sequence[Activation]]
    recurrence: Recurrence

    @property
    def hidden(self) -> Dim:
        return self.recurrence.hidden_size or self.state_weights.tensor.shape[-1]

    def run(
        self,
        advance: Transition,
        x: Tensor,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
        *,
        batch_first: bool,
    ) -> list[Tensor]:
        """Return the outputs at every time, and then the last states."""

        def swapped(tensor: Tensor) -> Tensor:
            return ir.transpose(tensor, [1, 0, 2] if batch_first else [0, 1, 2])

        x, hidden = swapped(x), self.hidden
        shape = (len(self.activations), x.shape[1], hidden)
        states = [swapped(state) if state else ir.full(shape, 0, x.dtype) for state in initial]
        width = self.gates * hidden
        bias = self.bias or ir.full([shape[0], 2 * width], 0, x.dtype)
        with_shape(self.input_weights.tensor, (shape[0], width, x.shape[2]), "input weights")
        with_shape(self.state_weights.tensor, (shape[0], width, hidden), "recurrence weights")
        with_shape(bias, (shape[0], 2 * width), "bias")
        states = [with_shape(state, shape, "initial state") for state in states]
        if lengths:
            lengths = with_shape(lengths, [x.shape[1]], "sequence lengths").cast(INT64)
            fits = (lengths >= 0) & (lengths <= x.shape[0])
            ir.require_all(fits, "a sequence length is negative or longer than its input")
        passes, clip = [], self.recurrence.clip
        for n, backwards in enumerate(_DIRECTIONS[self.recurrence.direction]):
            given_bias, state_bias = (
                ir.narrow(slice_at(bias, 0, n), 0, at, width) for at in (0, width)
            )
            d = _Direction(n, hidden, self.state_weights, state_bias, self.activations[n], clip)
            given = self.input_weights.times(x, n, 0, width)
            starts = [slice_at(state, 0, n) for state in states]
            passes.append(
                _one_pass(partial(advance, d), given, given_bias, starts, lengths, backwards)
            )
        y, *last = (
            ir.concat([ir.unsqueeze(x, -3) for x in xs], -3) for xs in zip(*passes, strict=True)
        )
        return [ir.move_axis(y, 2, 0) if batch_first else y, *map(swapped, last)]


def _one_pass(
    advance: Transition,
    given: Tensor,
    bias: Tensor,
    initial: Sequence[Tensor],
    lengths: Tensor | None,
    backwards: bool,
) -> list[Tensor]:
    times, shape = given.shape[0], initial[0].shape
    cells = [Put(Cell(given.dtype, 2), state).cell for state in initial]
    outputs = Cell(given.dtype, 3)
    Clear([outputs])
    with repeat(times) as counter:
        time = times - 1 - counter if backwards else counter
        before = [fetch(cell, shape) for cell in cells]
        after = advance(slice_at(given, 0, time) + bias, *before)
        output = after[0]
        if lengths:  # Past its end a sequence holds its state, so a backward pass starts there.
            alive = ir.unsqueeze(lengths, 1) > time
            after = [ir.where(alive, new, old) for new, old in zip(after, before, strict=True)]
            output = ir.where(alive, output, 0)
        Append(outputs, output)
        for cell, state in zip(cells, after, strict=True):
            Put(cell, state)
    y, last = fetch(outputs, (times, *shape)), [fetch(cell, shape) for cell in cells]
    if lengths:
        last = [ir.where(ir.unsqueeze(lengths, 1) > 0, state, 0) for state in last]
    return [ir.flip(y, 0) if backwards else y, *last]
