"""Exported programs, in .pt2 files."""

import json

import numpy as np
import pytest

import graphkiln
from graphkiln.pipeline.formats import conversions
from graphkiln.pipeline.formats.pytorch import program_file
from graphkiln.pipeline.formats.pytorch.expressions import is_plain_size
from graphkiln.pipeline.formats.pytorch.format import ExportedProgram
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.runtime.errors import GraphKilnError, InputError, ModelError, VerificationError
from graphkiln.store import open_store
from tests.commands import command
from tests.support import assert_same, normal
from tests.torch_harness import pickle_that_makes, small_net, unzipped, write_pt2, zipped

PROGRAM = "archive/models/model.json"
WEIGHTS = "archive/data/weights/model_weights_config.json"
CONSTANTS = "archive/data/constants/model_constants_config.json"
SYMBOL = "Symbol('s"


def rows(count):
    return {"pixelValues": normal(count, 32), "target": normal(count)}


def test_a_program_keeps_its_names_and_its_free_batch_and_is_converted_once(tmp_path, monkeypatch):
    import torch

    source = write_pt2(tmp_path / "net.pt2")
    built = command("compile", source, "-o", tmp_path / "net.kiln", "--no-fallback", "--json").json
    assert built["verified"]
    model = graphkiln.load(tmp_path / "net.kiln")
    assert [port.shape for port in model.description.gears[0].inputs] == [("batch", 32), ("batch",)]
    for feeds in rows(1), rows(5):
        wanted = small_net()[0](gain=2.0, **{name: torch.tensor(x) for name, x in feeds.items()})
        assert_same(model.run(feeds), {name: x.numpy() for name, x in wanted.items()})

    monkeypatch.setattr(ExportedProgram, "convert", lambda *_: pytest.fail("It converts again."))
    assert "verified" in command("verify", model.path, "--against", source).out
    np.savez(data := tmp_path / "rows.npz", **rows(16))
    flags = "--dim", "batch=4", "--precision", "int8", "--option", "calibrate=on", "--data", data
    assert command("compile", source, "-o", tmp_path / "8.kiln", *flags, "--json").json["verified"]
    flags = "--option", "pin.node_relu=framework", "--option", "outputs=flat,logits"
    assert command("compile", source, "-o", tmp_path / "f.kiln", *flags, "--json").json["verified"]
    assert graphkiln.load(tmp_path / "f.kiln").description.functions


def test_a_program_refuses_sizes_that_it_was_not_traced_for(tmp_path):
    import torch

    class Branching(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] > 4 else x

    free, source = [{0: torch.export.Dim("rows", min=5, max=9)}], tmp_path / "net.pt2"
    program = torch.export.export(Branching(), (torch.ones(6),), dynamic_shapes=free)
    torch.export.save(program, source)
    model = graphkiln.load(graphkiln.compile(source, tmp_path / "net.kiln"))
    assert_same(model.run({"x": (x := normal(9))}), {"output": x * 2})
    for size in 4, 10:
        with pytest.raises(InputError):
            model.run({"x": normal(size)})
    for given in {"dims": {"batch": 4}}, {"shapes": {"x": [10]}}:
        with pytest.raises(GraphKilnError, match=r"5\.\.9"):
            graphkiln.compile(source, tmp_path / "net.kiln", **given)


def test_a_size_may_be_derived_from_another(tmp_path):
    import torch

    class Shifted(torch.nn.Module):
        def forward(self, x, y):
            return x + y[1:]

    size = torch.export.Dim("size", max=40)
    examples, free = (torch.ones(4), torch.ones(5)), [{0: size}, {0: size + 1}]
    torch.export.save(
        torch.export.export(Shifted(), examples, dynamic_shapes=free), source := tmp_path / "a.pt2"
    )
    np.savez(data := tmp_path / "rows.npz", x=(x := normal(7)), y=(y := normal(8)))
    built = command("compile", source, "-o", tmp_path / "a.kiln", "--data", data, "--json")
    assert built.json["verified"]
    assert_same(graphkiln.load(tmp_path / "a.kiln").run({"x": x, "y": y}), {"output": x + y[1:]})


def test_another_exporter_converts_anew_and_its_fault_fails_verification(tmp_path, monkeypatch):
    import torch

    from graphkiln.pipeline.formats.pytorch.program import Program

    store, export = open_store(), Program.export
    key = capture(str(source := write_pt2(tmp_path / "net.pt2")), store).key
    first, _ = conversions.convert(key, store)
    assert f"torch {torch.__version__}" in load_source(first, store).framework_version

    def export_wrongly(self, folder):
        self._program.state_dict["layers.0.bias"].data[7] += 0.02
        return export(self, folder)

    with monkeypatch.context() as patch:
        patch.setattr(Program, "export", export_wrongly)
        patch.setattr(conversions, "versions_of", lambda extra: "torch 99")
        with pytest.raises(VerificationError):
            graphkiln.compile(source, tmp_path / "net.kiln")
    assert conversions.convert(key, store) == (first, True)


def with_traps(trap):
    """Yield a word of the refusal, and the members that make `trap` if PyTorch loads them."""
    members, code = unzipped(small_net()[1]), f"open({str(trap)!r}, 'w')"
    saved = zipped({"a/data.pkl": pickle_that_makes(trap), "a/version": b"3"})

    def edited(member, old, new):
        text = members[member].decode()
        assert old in text
        return {member: text.replace(old, new, 1)}

    yield "pickle", {"archive/data/sample_inputs/model.pt": saved}
    yield "pickle", {"archive/data/sample_inputs/model.pt": pickle_that_makes(trap)}
    yield "pickle", {"archive/data/weights/model.pt": saved}
    pickled = edited(WEIGHTS, '"use_pickle": false', '"use_pickle": true')
    yield "pickle", {**pickled, "archive/data/weights/weight_0": saved}
    opaque = edited(CONSTANTS, "tensor_0", "opaque_obj_0")
    yield "pickle", {**opaque, "archive/data/constants/opaque_obj_0": pickle_that_makes(trap)}
    yield "AOTInductor", {"archive/data/aotinductor/model/model.so": b"\x7fELF"}
    yield "expression", edited(PROGRAM, SYMBOL, f"{code} and {SYMBOL}")
    yield "expression", edited(PROGRAM, '"expr_str": ', f'"expr_str": [["{code}"]], "other": ')
    yield "guard", edited(PROGRAM, '"guards_code": [', f'"guards_code": ["{code}", ')
    yield "call", edited(PROGRAM, "torch.ops.aten.relu.default", "torch.os.system")
    yield "call", edited(PROGRAM, "aten.relu.default", "aten.from_file.default")
    yield "call", edited(PROGRAM, "aten.relu.default", "aten.__dict__.get")
    yield "name", edited(PROGRAM, '"name": "target"', f'"name": "target={code}"')
    yield "name", edited(PROGRAM, "layers.0.bias", f'a\\"+{code}+\\"')


def test_code_in_a_program_is_refused_and_does_not_run(tmp_path):
    source, trap = tmp_path / "bad.pt2", tmp_path / "trap"
    for word, members in with_traps(trap):
        source.write_bytes(zipped(unzipped(small_net()[1]) | members))
        for attempt in (graphkiln.compile, ExportedProgram().load):
            with pytest.raises(ModelError, match=f"{word}.*runs no code") as caught:
                attempt(source)
            assert caught.value.hint
    assert not trap.exists()


def test_the_loader_sees_no_pickle_no_guard_no_class_and_no_other_member(tmp_path):
    members = unzipped(small_net()[1]) | {"archive/models/other.json": b"{}"}
    members[PROGRAM] = members[PROGRAM].replace(b"builtins.dict", b"collections.defaultdict")
    (tmp_path / "net.pt2").write_bytes(zipped(members))
    program_file.rewrite(tmp_path / "net.pt2", tmp_path / "safe.pt2")
    kept = unzipped((tmp_path / "safe.pt2").read_bytes())
    assert kept["model/data/sample_inputs/model.pt"] == b""
    assert "model/models/other.json" not in kept
    assert b"defaultdict" not in kept["model/models/model.json"]
    assert "guards_code" not in json.loads(kept["model/models/model.json"])


@pytest.mark.parametrize(
    ("text", "is_plain"),
    [
        ("FloorDiv(Add(Symbol('s7', integer=True), Integer(-1)), Integer(2))", True),
        ("Mul(Float('0.5', precision=53), ToFloat(s0))", True),
        ("Max('print(1)', s0)", False),
        ("Max('s0')", False),
        ("Symbol('s0; print(1)')", False),
        ("s0.__class__", False),
        ("s0 #\n+ print(1)", False),
        ("(lambda: 1)()", False),
    ],
)
def test_only_arithmetic_passes_for_a_size(text, is_plain):
    assert is_plain_size(text) == is_plain
