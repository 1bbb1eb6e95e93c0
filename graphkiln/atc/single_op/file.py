"""From a single-operator file to its models, each under the name that ATC gives it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import onnx
from onnx import helper

from graphkiln.atc.keys.config import Config
from graphkiln.atc.single_op.builder import Builder
from graphkiln.atc.single_op.operators import (
    ELEMENTWISE,
    RENAMED,
    TRANSLATIONS,
    find_translation,
)
from graphkiln.atc.single_op.schema import (
    ANY_RANK,
    BLOCKED_FORMATS,
    FORMATS,
    TYPES,
    Operator,
)
from graphkiln.pipeline.request.faults import nearest, suggest

_OPSET, _IR_VERSION = 21, 10
_LIKE_A_TYPO = 0.8
# The file chooses each attribute's type, so a wrong one shows as a TypeError.
_MISFITS = (
    TypeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


@dataclass(frozen=True)
class SingleOps:
    models: dict[str, tuple[onnx.ModelProto, dict[str, str]]]  # With their `dims`, by file name.
    notes: list[str]


def read_single_ops(path: Path) -> SingleOps:
    file = Config(path, "--singleop", "E10023")
    found, idle = SingleOps({}, []), set[str]()
    for position, operator in enumerate(file.json(list[Operator])):
        idle.update(_idle_fields(file, position, operator))
        if operator.model_fields_set == {"compile_flag"}:
            continue
        builder = Builder(file, (position,), operator)
        model = _model(builder)
        name = quote(operator.name, safe="") or _default_name(len(found.models), operator)
        if name in found.models:
            raise builder.bad(("name",), "another operator has this name")
        found.models[name] = model, builder.dims
    if not found.models:
        raise file.bad(1, "it lists no operator")
    if idle:
        found.notes.append(f"In {path}, these have no effect on a CPU: {', '.join(sorted(idle))}.")
    return found


def _idle_fields(file: Config, position: int, operator: Operator) -> Iterator[str]:
    """Yield what is passed over. A misspelt field is refused, as its absence would mislead."""
    for place, section in operator.sections():
        for name in section.model_extra or ():
            if meant := nearest(name, type(section).model_fields, _LIKE_A_TYPO):
                where = (position, *place, name)
                raise file.bad(where, "there is no such field", f"Did you mean {meant!r}?")
            yield name
    yield from (each.name for each in operator.attr if each.name.startswith("_"))
    if operator.compile_flag:
        yield "compile_flag"


def _default_name(index: int, operator: Operator) -> str:
    parts: list[object] = [index, operator.op]
    for tensor in operator.tensors:
        parts += [TYPES[tensor.type].code, FORMATS[tensor.format], *tensor.shape]
    return "_".join(map(str, parts))[:200]


def _model(builder: Builder) -> onnx.ModelProto:
    op = _known_op(builder)
    inputs, outputs = builder.declare("input_desc"), builder.declare("output_desc")
    attributes = builder.attributes()
    _check_layouts(builder, op)
    try:
        if translation := find_translation(op, inputs, attributes):
            builder.finish(translation(builder, *inputs, **attributes), outputs)
        else:
            builder.graph.node.append(helper.make_node(op, inputs, outputs, **attributes))
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(builder.graph, opset_imports=opsets, ir_version=_IR_VERSION)
        if all(tensor.shape != ANY_RANK for tensor in builder.operator.tensors):
            onnx.checker.check_model(model)  # It demands ranks.
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except _MISFITS as error:
        reason = " ".join(str(error).split()).rpartition("() ")[2][:300].rstrip(".")
        raise builder.bad((), f"its tensors or attributes do not fit {op}: {reason}") from None
    return model


def _known_op(builder: Builder) -> str:
    for field in ("op", "output_desc"):
        if not getattr(builder.operator, field):
            raise builder.bad((field,), "it is missing or empty")
    op = RENAMED.get(builder.operator.op, builder.operator.op)
    if op not in TRANSLATIONS and not (op.isascii() and onnx.defs.has(op, _OPSET)):
        known = [*TRANSLATIONS, *(schema.name for schema in onnx.defs.get_all_schemas())]
        hint = f"{suggest(op, known)} Any ONNX operator may be named.".lstrip()
        raise builder.bad(("op",), f"there is no operator {op!r}", hint)
    return op


def _check_layouts(builder: Builder, op: str) -> None:
    """A blocked layout is only an order of elements, which elementwise work does not mind."""
    layouts = {(tensor.format, tuple(tensor.shape)) for tensor in builder.operator.tensors}
    blocked = sorted(name for name, _ in layouts if name in BLOCKED_FORMATS)
    if blocked and (op not in ELEMENTWISE or len(layouts) > 1):
        problem = f"{op} cannot work in {blocked[0]}, which is a layout of Ascend's"
        hint = "Give each tensor's origin_format and origin_shape as its format and shape."
        raise builder.bad((), problem, hint)
