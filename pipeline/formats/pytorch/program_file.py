"""Taking the code out of a .pt2 file, before `torch.export.load` sees it.

That loader unpickles example inputs, weights and constants, opens AOTInductor's libraries, hands
sizes to `sympify` and guards to `exec`, imports the modules that a tree of arguments names, and
writes names into Python source unescaped. So it never gets the user's archive. It gets a new one,
made of the parts that are checked here, which also leaves two zip readers nothing to disagree on.
"""

import io
import json
import mmap
import pickletools
import re
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphkiln.pipeline.formats.archives import objects_in, open_archive, read_json, refusal_of_code
from graphkiln.pipeline.formats.pytorch.expressions import is_plain_guard, is_plain_size
from graphkiln.runtime.errors import ModelError

_OLD_PROGRAM = "serialized_exported_program.json"
MARK = re.compile(rf"[^/]+/archive_format|{_OLD_PROGRAM}")

_PROGRAM = "models/model.json"
_EXAMPLES = "data/sample_inputs/model.pt"
_TABLES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_STAMPS = ("archive_format", "archive_version", ".data/version", "byteorder")
_OLD_PICKLES = (_OLD_PROGRAM, "data/weights/model.pt", "data/constants/model.pt")

_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed)\.(?!(from_file|save|_print)\.|__)\w+\.(?!__)\w+"
    r"|torch\.ops\.aten\.__i?(and|x?or|[lr]shift)__\.(Tensor|Scalar)"
    r"|torch\.ops\.higher_order\.(cond|while_loop|scan|map_impl)"
    r"|torch\.ops\.higher_order\.wrap_with_(set_grad_enabled|autocast)"
    r"|_operator\.(getitem|add|sub|mul|(true|floor)div|mod|pow|neg|pos|[lr]shift|and_|or_)"
    r"|_operator\.(eq|ne|[lg][te])"
    r"|math\.(trunc|floor|ceil)|torch\._?sym_[a-z]+",
    re.ASCII,
)
_IDENTIFIER = re.compile(r"(?!__)\w*")
_PATH = re.compile(r"(?!(.*\.)?__)[\w.:/ +-]*")  # Of a weight, through the modules that hold it.
_TENSOR_PARTS = re.compile(
    r"collections OrderedDict|torch (\w+Storage|Size|(b?float|u?int)\w+)"
    r"|torch\.storage UntypedStorage|torch\._utils _rebuild_(tensor_v[23]|parameter)"
)
_AGAIN = "Export the model again from its own code, with torch.export.export and torch.export.save."


@dataclass(frozen=True)
class Interface:
    """What the rewritten program takes and gives, as flat tuples."""

    arguments: list[tuple[str | None, Any]]  # An input's name, or None and a constant's value.
    outputs: list[str | None]  # None for what is not an array.


def check(data: memoryview, name: str) -> None:
    with open_archive(data, name) as archive:
        _Checked(archive, name)


def rewrite(path: Path, destination: Path) -> Interface:
    """Write an archive that is safe to load."""
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    with open_archive(data, "The model") as archive, zipfile.ZipFile(destination, "w") as new:
        checked = _Checked(archive, "The model")
        for member, document in checked.documents.items():
            new.writestr(f"model/{member}", json.dumps(document))
        new.writestr(f"model/{_EXAMPLES}", b"")
        for member in (*_STAMPS, *sorted(checked.tensors)):
            with (
                archive.open(checked.root + member) as old,
                new.open(f"model/{member}", "w", force_zip64=True) as copy,
            ):
                shutil.copyfileobj(old, copy)
    return checked.interface


class _Checked:
    """The parts of an archive that are kept."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._name = name
        self.root = "".join(next(filter(MARK.fullmatch, archive.namelist())).rpartition("/")[:2])
        self._check_members({member.removeprefix(self.root) for member in archive.namelist()})
        self._check_examples(archive.read(self.root + _EXAMPLES))
        self.documents = {n: read_json(archive, self.root + n) for n in (_PROGRAM, *_TABLES)}
        self.tensors = {member for table in _TABLES for member in self._tensors_of(table)}
        program = self.documents[_PROGRAM]
        for guard in program.pop("guards_code", ()):
            self._require(is_plain_guard(guard), f"the guard {guard!r:.80}")
        # The range of a size such as 2*s0 follows from s0's, and trips the exporter once loaded.
        ranges = program["range_constraints"].items()
        program["range_constraints"] = {size: span for size, span in ranges if size.isidentifier()}
        self.interface = _flatten_interface(program["graph_module"])
        for each in objects_in(self.documents):
            self._check_object(each)

    def _check_members(self, members: set[str]) -> None:
        is_compiled = any(member.startswith("data/aotinductor/") for member in members)
        self._require(not is_compiled, "a library that AOTInductor has compiled")
        remedy = "If you trust it, load it in a current PyTorch and save it again."
        self._require(members.isdisjoint(_OLD_PICKLES), "pickled weights of an old format", remedy)
        if _PROGRAM not in members:
            raise ModelError(f"{self._name} has no program that is named 'model'.", _AGAIN)

    def _check_examples(self, content: bytes) -> None:
        """Every file has this pickle. It is never loaded, but one with code shows ill will."""
        if not content:
            return
        remedy = "Set `program.example_inputs = None` before torch.export.save."
        self._require(zipfile.is_zipfile(io.BytesIO(content)), "a pickle as its examples", remedy)
        with open_archive(memoryview(content), self._name) as examples:
            for member in (n for n in examples.namelist() if n.endswith(".pkl")):
                for operation, argument, _ in pickletools.genops(examples.read(member)):
                    if operation.name in ("GLOBAL", "STACK_GLOBAL", "INST"):
                        what = f"a pickle that calls {argument or 'a function'!r:.80}"
                        self._require(_TENSOR_PARTS.fullmatch(str(argument)), what, remedy)

    def _tensors_of(self, table: str) -> Iterator[str]:
        remedy = "Make it a plain tensor, and export the model again."
        for weight, entry in self.documents[table]["config"].items():
            is_raw = re.fullmatch(r"(weight|tensor)_[0-9]+", entry["path_name"])
            self._require(
                is_raw and not entry["use_pickle"], f"a pickle, as {weight!r:.80}", remedy
            )
            self._require(_PATH.fullmatch(weight), f"the name {weight!r:.80}")
            yield f"{table.rpartition('/')[0]}/{entry['path_name']}"

    def _check_object(self, fields: dict[str, Any]) -> None:
        """Check every key and every text, wherever the schema has them."""
        if isinstance(fields.get("target"), str) or "module_call_graph" in fields:
            fields["metadata"] = {}
        if fields.keys() == {"type", "index"} and isinstance(fields["type"], str):
            fields.update(type="cpu", index=None)  # A device.
        self._require(isinstance(fields.get("expr_str", ""), str), "an expression of odd form")
        for key, value in fields.items():
            self._require(_PATH.fullmatch(key) or is_plain_size(key), f"the name {key!r:.80}")
            for item in (items := [value]):
                if isinstance(item, list):
                    items += item
                elif isinstance(item, str):
                    self._check_text(key, item)

    def _check_text(self, key: str, text: str) -> None:
        if key in ("target", "as_operator"):
            remedy = "Use only PyTorch's own operators, or export the model to ONNX yourself."
            self._require(_OPERATOR.fullmatch(text), f"a call of {text!r:.80}", remedy)
        elif key == "expr_str":
            self._require(is_plain_size(text), f"the expression {text!r:.80}")
        elif key in ("name", "as_name"):
            self._require(_IDENTIFIER.fullmatch(text), f"the name {text!r:.80}")
        elif key not in ("as_string", "as_strings", "in_spec", "out_spec"):  # Quoted, or our own.
            self._require(_PATH.fullmatch(text), f"the name {text!r:.80}")

    def _require(self, is_safe: object, what: str, remedy: str = _AGAIN) -> None:
        if not is_safe:
            raise refusal_of_code(self._name, what, remedy)


def _flatten_interface(module: dict[str, Any]) -> Interface:
    """Replace the trees of arguments and results, which may name any class, by plain tuples."""
    call, specs = module["module_call_graph"][0]["signature"], module["signature"]
    spelled = {name.lower(): name for name in call.get("forward_arg_names") or ()}
    arguments: list[tuple[str | None, Any]] = []
    for spec in specs["input_specs"]:
        if "user_input" in spec:
            name = _value_name(spec["user_input"]["arg"])
            arguments.append((spelled.get(name, name) if name else None, None))
        elif "constant_input" in spec:
            [(kind, value)] = spec["constant_input"]["value"].items()
            arguments.append((None, None if kind == "as_none" else value))
    results = [
        spec["user_output"]["arg"] for spec in specs["output_specs"] if "user_output" in spec
    ]
    paths = _leaf_paths(
        json.loads(call["out_spec"])[1], module.pop("treespec_namedtuple_fields", {})
    )
    taken, outputs = {name for name, _ in arguments}, list[str | None]()
    for path, result in zip(paths, results, strict=True):
        name = "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        while name in taken:
            name += "_output"
        taken.add(name)
        outputs.append(name if _value_name(result) else None)
    leaf = _tree(None, None, [])
    inputs = [_tuple([leaf] * len(arguments)), _tree("builtins.dict", "[]", [])]
    trees = {"in_spec": _tuple(inputs), "out_spec": _tuple([leaf] * len(outputs))}
    signature = {"inputs": [], "outputs": [], **{k: json.dumps([1, v]) for k, v in trees.items()}}
    module["module_call_graph"] = [{"fqn": "", "signature": signature}]
    return Interface(arguments, outputs)


def _value_name(argument: dict[str, Any]) -> str | None:
    """Return the name of a tensor or a symbolic number, and None for a constant."""
    [value] = argument.values()
    return (value.get("name") or value.get("as_name")) if isinstance(value, dict) else None


def _leaf_paths(tree: dict[str, Any], tuples: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    if tree["type"] is None:
        yield ()
        return
    keys, children = tree["context"], tree["children_spec"]
    if tree["type"] == "collections.namedtuple":
        keys = tuples[keys]["field_names"]
    elif isinstance(keys, str):
        keys = json.loads(keys)
    if not (isinstance(keys, list) and [*map(type, keys)] == [str] * len(children)):
        keys = range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from ((key, *path) for path in _leaf_paths(child, tuples))


def _tuple(children: list[Any]) -> dict[str, Any]:
    return _tree("builtins.tuple", "null", children)


def _tree(kind: str | None, context: str | None, children: list[Any]) -> dict[str, Any]:
    return {"type": kind, "context": context, "children_spec": children}
