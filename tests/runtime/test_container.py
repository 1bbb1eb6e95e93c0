import re
from dataclasses import replace
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.runtime import load, read_description, schema
from graphkiln.runtime.container import WEIGHTS_OFFSET, Container, Kind, write_model
from graphkiln.runtime.description import Description
from graphkiln.runtime.errors import ModelError
from tests.runtime.handmade import WEIGHTS, adder, write

DOCS = Path(__file__).parents[2] / "docs"
SCALARS = {
    int: st.integers(-(2**63), 2**63 - 1),
    float: st.floats(allow_nan=False),
    str: st.text(max_size=3),
    bool: st.booleans(),
}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return write(tmp_path_factory.mktemp("models") / "good.kiln", adder("n"))


def values_of(kind):
    if kind is schema.Shape:
        return st.lists(values_of(int) | values_of(str), max_size=3).map(tuple)
    if kind in SCALARS:
        return SCALARS[kind]
    fields = {}
    for field in schema._fields(kind):
        value = values_of(field.kind)
        if "None" in str(kind.__annotations__[field.name]):
            value |= st.none()
        fields[field.name] = st.lists(value, max_size=2).map(tuple) if field.repeated else value
    return st.builds(kind, **fields)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(values_of(Description))
def test_any_description_survives_encoding(description):
    assert schema.decode(schema.encode(description)) == description


def test_the_documented_field_numbers_are_the_real_ones():
    """Moving a field would make every existing file unreadable."""
    text = (DOCS / "file-format.md").read_text()
    documented = {
        name: re.findall(r"(optional|repeated) (\w+) (\w+) = (\d+);", body)
        for name, body in re.findall(r"message (\w+) \{(.*?)\}", text, re.DOTALL)
    }
    assert documented == {
        message.name: [
            (
                FieldDescriptorProto.Label.Name(field.label).removeprefix("LABEL_").lower(),
                field.type_name or FieldDescriptorProto.Type.Name(field.type)[5:].lower(),
                field.name,
                str(field.number),
            )
            for field in message.field
        ]
        for message in schema.schema().message_type
    }


def test_fields_of_a_later_release_are_ignored(good):
    description = read_description(good)
    assert schema.decode(schema.encode(description) + b"\xf8\x07\x01") == description


def test_the_weights_are_written_before_the_rest_is_known(good, tmp_path):
    events = []

    def weights():
        yield b"abc"
        yield memoryview(WEIGHTS)
        events.append("weights")

    def finish():
        events.append("finish")
        return replace(read_description(good), notes=("late",)), b"code", b""

    path = tmp_path / "m.kiln"
    path.write_bytes(b"".join(write_model(weights(), finish)))
    assert events == ["weights", "finish"]
    assert path.read_bytes()[WEIGHTS_OFFSET:].startswith(b"abc" + WEIGHTS.tobytes())
    with Container(path) as container:
        assert container.partitions[Kind.WEIGHTS].size == 15
        assert container.read(Kind.CODE) == b"code"
        assert container.description().notes == ("late",)


def flip(data, offset):
    changed = bytearray(data)
    changed[offset] ^= 4
    return bytes(changed)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\n", "end was changed"),
        (lambda data: data[:100] + data[101:], "its size"),
        (lambda data: b"\x08\x0a\x12\x07pytorch", "not a .kiln file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: flip(data, 8), "newer GraphKiln"),
        (lambda data: flip(data, 12), "newer GraphKiln"),
        (lambda data: flip(data, WEIGHTS_OFFSET + 1000), "code partition"),
    ],
)
def test_a_damaged_file_is_refused(good, tmp_path, damage, message):
    (tmp_path / "m.kiln").write_bytes(damage(good.read_bytes()))
    with pytest.raises(ModelError, match=message):
        load(tmp_path / "m.kiln")


def test_every_byte_of_the_description_and_the_table_is_checked(good, tmp_path):
    data = good.read_bytes()
    with Container(good) as container:
        start = container.partitions[Kind.DESCRIPTION].offset
    for offset in range(start, len(data)):
        (tmp_path / "m.kiln").write_bytes(flip(data, offset))
        with pytest.raises(ModelError, match="damaged"):
            load(tmp_path / "m.kiln")


def test_a_missing_file_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(ModelError, match="No such file"):
        load(tmp_path / "gone.kiln")
    with pytest.raises(ModelError, match=r"no \.kiln file"):
        load(tmp_path)
    with pytest.raises(ModelError, match="not a file"):
        read_description(tmp_path)
