"""Checks the nodes that the importer interprets itself, so that it can count on their form.

The others are checked by their translations, or by TensorFlow.
"""

from collections.abc import Mapping
from typing import NamedTuple

from graphkiln.pipeline.formats.tensorflow.protos import Message
from graphkiln.pipeline.formats.tensorflow.tensors import AGAIN
from graphkiln.runtime.errors import ModelError


class _Form(NamedTuple):
    least_inputs: int
    attributes: Mapping[str, str] = {}  # The field of AttrValue that holds each, if it is given.


_FORMS = {
    op: form
    for ops, form in {
        "Assert LoopCond Identity NextIteration RefNextIteration Exit RefExit": _Form(1),
        "IsVariableInitialized VarIsInitializedOp": _Form(1),
        "RandomUniform RandomStandardNormal TruncatedNormal": _Form(1, {"dtype": "type"}),
        "Assign AssignVariableOp": _Form(2),
        "RestoreV2": _Form(3),
        "CheckNumerics CheckNumericsV2 EnsureShape Merge RefMerge": _Form(1, {"T": "type"}),
        "Enter RefEnter": _Form(1, {"frame_name": "s"}),
        "Switch RefSwitch _SwitchN": _Form(2, {"num_outs": "i"}),
        "PartitionedCall StatefulPartitionedCall": _Form(0, {"f": "func"}),
        "If StatelessIf Case StatelessCase": _Form(
            1,
            {"then_branch": "func", "else_branch": "func", "branches": "list.func"}
            | {"Tout": "list.type", "output_shapes": "list.shape"},
        ),
        "While StatelessWhile": _Form(0, {"cond": "func", "body": "func", "T": "list.type"}),
        "VarHandleOp": _Form(0, {"dtype": "type"}),
        "Placeholder PlaceholderV2 PlaceholderWithDefault": _Form(
            0, {"dtype": "type", "shape": "shape", "_output_shapes": "list.shape"}
        ),
        "ResourceGather": _Form(2, {"batch_dims": "i"}),
        "ShapeN Unpack Split SplitV": _Form(0, {"N": "i", "num": "i", "num_split": "i"}),
    }.items()
    for op in ops.split()
}


def check_form(node: Message) -> None:
    if (form := _FORMS.get(node.op)) is None:
        return
    label = f"{node.op} node {node.name!r}"
    needed = node.input[: form.least_inputs]
    if len(needed) < form.least_inputs or any(edge.startswith("^") for edge in needed):
        raise ModelError(f"{label} lacks an input: it needs {form.least_inputs}.", AGAIN)
    for name, field in form.attributes.items():
        if name in node.attr and not _holds(node.attr[name], field):
            raise ModelError(f"{label} has its attribute {name!r} in the wrong form.", AGAIN)


def _holds(attribute: Message, field: str) -> bool:
    kind = attribute.WhichOneof("value")
    if kind == "list" and field.startswith("list."):
        return all(f"list.{own.name}" == field for own, _ in attribute.list.ListFields())
    return kind in (field, "placeholder")  # A function's caller fills a placeholder in.
