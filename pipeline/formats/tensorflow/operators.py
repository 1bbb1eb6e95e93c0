"""What TensorFlow's registry says of an operator. Only leftovers need it, and so TensorFlow."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphkiln.pipeline.formats.tensorflow.protos import REFERENCE, TYPE_NAMES, Message, attribute
from graphkiln.pipeline.formats.tensorflow.tensors import AGAIN
from graphkiln.pipeline.graph.randomness import RANDOM_OPS
from graphkiln.runtime.errors import ModelError

INSTALL = "Install it: pip install 'graphkiln[tensorflow]'"

_READS_STATE = re.compile("LookupTable(Find|Size|Export)|.*HashTable")


class Slot(NamedTuple):
    """One input or output. A function's body names it as `node:argument:position`."""

    argument: str
    position: int
    kind: str
    by_reference: bool


def load_tensorflow(need: str, libraries: Sequence[str] = ()) -> Any:
    """`need` opens the message if TensorFlow is missing."""
    try:
        from graphkiln.runtime.frameworks import tensorflow
    except ImportError as error:
        raise ModelError(
            f"{need} needs TensorFlow, which cannot be imported: {error}.", INSTALL
        ) from None
    tensorflow.load_libraries(libraries)
    return tensorflow


class Operator:
    """A node's operator, with the node's attributes filled in."""

    def __init__(self, node: Message, name: str) -> None:
        self._node, self._label = node, f"{node.op} node {name!r}"
        self._definition = load_tensorflow(self._label).find_operator(node.op)
        if self._definition is None:
            raise ModelError(
                f"{self._label} is of an operator that the installed TensorFlow does not have.",
                hint="For custom operators, name their library: --option custom_op_libraries=PATH. "
                "Otherwise, install the release of TensorFlow that the model was made with.",
            )
        self.defaults = {a.name: a.default_value for a in self._definition.attr}
        self.inputs = list(self._slots(self._definition.input_arg))
        self.outputs = list(self._slots(self._definition.output_arg))

    @property
    def has_state(self) -> bool:
        """Whether the time at which it runs matters."""
        stateful = self._definition.is_stateful and self._node.op not in RANDOM_OPS
        return stateful or any(slot.by_reference for slot in self.inputs)

    @property
    def only_reads(self) -> bool:
        return not self.has_state or bool(_READS_STATE.match(self._node.op))

    def _slots(self, arguments: Sequence[Message]) -> Iterator[Slot]:
        for argument in arguments:
            if argument.type_list_attr:
                codes = list(self._value(argument.type_list_attr).list.type)
            else:
                codes = [argument.type or self._value(argument.type_attr).type]
                codes *= self._value(argument.number_attr).i if argument.number_attr else 1
            for position, code in enumerate(codes):
                if code % REFERENCE not in TYPE_NAMES:
                    raise ModelError(
                        f"{self._label} has a tensor of TensorFlow's type {code}.",
                        "GraphKiln cannot pass that type on: cast it in the source model.",
                    )
                yield Slot(argument.name, position, TYPE_NAMES[code % REFERENCE], argument.is_ref)

    def _value(self, name: str) -> Message:
        if attribute(self._node, name) is not None:
            return self._node.attr[name]
        if self.defaults[name].WhichOneof("value") is None:
            raise ModelError(f"{self._label} lacks its attribute {name!r}.", AGAIN)
        return self.defaults[name]
