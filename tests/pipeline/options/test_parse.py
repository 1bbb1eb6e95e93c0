from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.atc.resolve import resolve_options
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.request.faults import OptionsError
from graphkiln.pipeline.request.options import Options
from graphkiln.runtime.errors import ModelError


def plain(**keywords):
    options = resolve_options(**keywords).options
    return {name: value for name, value in options.items() if name != "target"}


@pytest.mark.parametrize(
    "shape", ["1,3,8", "1x3x8", " [1, 3, 8] ", "(1,3,8,)", (1, 3, 8), np.array([1, 3, 8])], ids=repr
)
def test_a_shape_has_one_form_however_it_is_written(shape):
    assert plain(shapes={"x": shape}) == {"shapes": {"x": [1, 3, 8]}}


@pytest.mark.parametrize(
    ("given", "sizes"),
    [("4", 4), ([4], 4), ("4..4", 4), ("1, 2,4", [1, 2, 4]), ("1 .. 9", "1..9"), ("2..", "2..")],
)
def test_a_dimension_is_a_size_gears_or_a_range(given, sizes):
    assert plain(dims={"n": given}) == {"dims": {"n": sizes}}


@pytest.mark.parametrize("given", [True, -1, 1.5, "9..1", "1,1", [], "many", 2**40, {"a": 1}])
def test_anything_else_is_no_dimension(given):
    with pytest.raises(OptionsError, match=r"dims\.n"):
        plain(dims={"n": given})


def test_text_gives_lists_mappings_and_switches():
    options = {
        "outputs": "a, b",
        "exclude_engines": "host",
        "pin": "scope/x:0:native",
        "pin./a.b/c": "framework",
        "reuse_memory": "off",
    }
    assert plain(options=options) == {
        "outputs": ["a", "b"],
        "exclude_engines": ["host"],
        "pin": {"/a.b/c": "framework", "scope/x:0": "native"},
        "reuse_memory": False,
    }


def test_equal_requests_are_recorded_alike():
    one = resolve_options(dims={"a": 1, "b": "2"}, options={"max_streams": 8, "save_original": 1})
    other = resolve_options(options={"dims": "b:2,a:1"})
    assert parse_options(one.options).recorded() == parse_options(other.options).recorded()
    assert one.options["target"] != "host"


def test_every_fault_is_reported_at_once_with_near_names():
    with pytest.raises(OptionsError) as caught:
        resolve_options(
            target="z80",
            precision="fp64",
            fallback=False,
            options={
                "max_stream": 1,
                "max_streams": 99,
                "pin": {"a": "framework"},
                "ge.oo.levl": 1,
            },
        )
    keys = {"target", "precision", "max_stream", "max_streams", "pin", "ge.oo.levl"}
    assert {fault.key for fault in caught.value.faults} == keys
    assert "Did you mean 'max_streams'?" in caught.value.message
    assert "Did you mean 'ge.oo.level'?" in caught.value.message


def test_an_option_given_twice_must_agree():
    with pytest.raises(OptionsError, match="both 'aarch64' and 'x86-64-v2'"):
        resolve_options(target="aarch64", options={"target": "x86-64-v2"})


def test_a_library_is_part_of_the_request_by_its_content(tmp_path):
    def request():
        return resolve_options(options={"custom_op_libraries": "ops.so"}, folder=tmp_path).options

    with pytest.raises(OptionsError, match=r"ops\.so, which cannot be read"):
        request()
    (tmp_path / "ops.so").write_bytes(b"one")
    before = request()
    (tmp_path / "ops.so").write_bytes(b"two")
    assert request() != before


def test_an_option_that_the_caller_cannot_honour_says_so():
    resolved = resolve_options(options={"cache": False})
    assert "cache" not in resolved.options
    assert "has no effect" in resolved.notes[0]


ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text('01x,.:;-[]{}"a ', max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a0", max_size=2), inner),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from(list(Options.model_fields)), ANYTHING)
def test_any_value_is_refused_or_takes_a_form_that_is_stable(name, value):
    with suppress(OptionsError):
        options = resolve_options(options={name: value}).options
        assert resolve_options(options=options).options == options


@pytest.mark.parametrize(
    "keywords",
    [
        {"precision": "fp32", "options": {"precision": "int8"}},
        {"precision": "fp32", "ge": {"global": {"ge.exec.precision_mode": "force_fp16"}}},
        {"precision": "bf16", "options": {"ge.compressFlag": 1}},
        {"target": "host", "options": {"target": "aarch64"}},
        {
            "target": "x86-64-v3",
            "options": {"ge.host_env_os": "linux", "ge.host_env_cpu": "aarch64"},
        },
        {"fallback": True, "options": {"fallback": False}},
    ],
)
def test_a_keyword_is_not_overridden_even_if_it_has_its_default_value(keywords):
    with pytest.raises(OptionsError, match=r"given as both|keys set it to"):
        resolve_options(**keywords)


def test_keywords_may_repeat_the_defaults_or_agree_with_keys():
    assert resolve_options(target="host", precision="fp32", fallback=True) == resolve_options()
    keys = {"precision_mode": "force_fp16", "ge.host_env_os": "linux", "ge.host_env_cpu": "x86_64"}
    wanted = {"precision": "fp16", "target": "x86-64-v2"}
    assert resolve_options(**wanted, options=keys).options == wanted


@pytest.mark.parametrize("shape", ["(None, None, 3)", "?,null,3", [None, "None", 3]], ids=repr)
def test_none_is_a_free_size_and_no_name(shape):
    assert plain(shapes={"x": shape}) == {"shapes": {"x": [-1, -1, 3]}}


@pytest.mark.parametrize(("given", "size"), [(1000, 1000), ("64MB", 64 * 10**6), ("1 KiB", 1024)])
def test_a_memory_limit_may_have_a_unit(given, size):
    assert plain(options={"max_memory": given}) == {"max_memory": size}


def test_a_later_releases_option_is_named_when_a_record_is_read():
    assert Options.from_record(Options(max_streams=2).recorded()).max_streams == 2
    with pytest.raises(ModelError, match="this release lacks: turbo"):
        Options.from_record('{"turbo": true}')


@pytest.mark.parametrize(
    ("options", "idle"),
    [
        ({"memory_priority": True, "max_streams": 4}, "max_streams"),
        ({"images": {"x": {"padding_value": 3}}}, "images.x.padding_value"),
        ({"precision_mode": "force_fp16", "ge.compressFlag": 1}, "precision_mode=force_fp16"),
        ({"input_shape": "x:1", "input_shape_range": "x:[1~4]"}, "input_shape"),
    ],
)
def test_an_idle_option_gets_a_note(options, idle):
    [note] = resolve_options(options=options).notes
    assert note.startswith(f"{idle} has no effect")


def test_an_activation_range_goes_from_least_to_greatest():
    with pytest.raises(OptionsError, match="range of 'p' is empty"):
        resolve_options(precision="int8", options={"activation_ranges": {"p": [3, -3]}})
