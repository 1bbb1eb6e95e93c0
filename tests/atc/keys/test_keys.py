from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.atc.keys.catalogue import KEYS, SCOPES
from graphkiln.atc.keys.translate import MEANINGS
from graphkiln.atc.resolve import resolve_options
from graphkiln.pipeline.request.faults import OptionsError

SCOPED = [name for name, key in KEYS.items() if set(key.scopes) <= set(SCOPES)]
PER_MODEL = [
    "input_shape",
    "ge.dynamicBatchSize",
    "ge.dynamicImageSize",
    "ge.INPUT_NODES_SET_FP16",
    "log",
]


def faults(**keywords):
    return resolve_options(strict=False, **keywords).faults


def is_accepted(key, scope):
    found = faults(ge={scope: {key: ""}})
    assert all(repr(key) in fault.message and scope in fault.message for fault in found)
    return not found


def test_each_scope_accepts_its_own_keys():
    assert len(SCOPED) == 274
    accepted = {scope: sum(is_accepted(key, scope) for key in SCOPED) for scope in SCOPES}
    assert accepted == {"build": 133, "global": 225, "session": 192, "graph": 181}


@pytest.mark.parametrize("key", PER_MODEL)
def test_the_per_model_keys_belong_to_the_build_scope(key):
    assert [scope for scope in SCOPES if is_accepted(key, scope)] == ["build"]


def test_a_key_has_an_effect_or_says_why_not():
    assert {key.canonical for key in KEYS.values() if not key.reason} == MEANINGS.keys()
    for key in (key for key in KEYS.values() if key.reason):
        value = key.values.replace("..", "|").partition("|")[0] or "x"
        resolved = resolve_options(options={key.name: value})
        assert resolved.notes == (f"{key.name}={value} has no effect: {key.reason}.",)
        assert resolved.options == resolve_options().options


def test_wrong_keys_are_reported_together_with_scope_and_nearest_key():
    scopes = {"graph": {"ge.oo.levle": "O1", "ge.externalWeight": 1}, "sesion": {}}
    with pytest.raises(OptionsError) as caught:
        resolve_options(ge=scopes)
    message = caught.value.message
    assert (
        "no key 'ge.oo.levle' in the graph scope. The nearest valid key is 'ge.oo.level'" in message
    )
    assert "not allowed in the graph scope. Move it to global or session." in message
    assert "Did you mean 'session'?" in message


def test_wrong_keys_may_be_warnings_and_are_then_ignored():
    resolved = resolve_options(
        ge={"graph": {"ge.externalWeight": 1}}, options={"unknown_options": "warn", "nope": 1}
    )
    assert resolved.options == resolve_options().options
    assert [note.endswith("It is ignored.") for note in resolved.notes] == [True, True]


def test_a_later_scope_overrides_an_earlier_and_options_override_all():
    def streams(scopes, **options):
        scoped = {scope: {"ge.streamNum": SCOPES.index(scope) + 1} for scope in scopes}
        return resolve_options(ge=scoped, options=options).options["max_streams"]

    assert [streams(reversed(SCOPES[:count])) for count in (1, 2, 3, 4)] == [1, 2, 3, 4]
    assert streams(SCOPES, **{"ge.streamNum": 5}) == 5
    assert streams(SCOPES, **{"ge.streamNum": 5, "max_streams": 6}) == 6


@pytest.mark.parametrize("scope", ["global", "session", "graph"])
@pytest.mark.parametrize("value", ["True", True])
def test_parallel_compiles_exclude_variable_acceleration_even_if_inherited(scope, value):
    scopes = {"global": {"ge.AllowMultiGraphParallelCompile": 1}}
    assert not faults(ge=scopes)
    scopes.setdefault(scope, {})["ge.exec.variable_acc"] = value
    assert [fault.code for fault in faults(ge=scopes)] == ["E10001"]
    scopes[scope]["ge.exec.variable_acc"] = False
    assert not faults(ge=scopes)


BATCH, IMAGE, DIMS = "ge.dynamicBatchSize", "ge.dynamicImageSize", "ge.dynamicDims"


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        ("E10001", {"ge.oo.level": "O2"}),
        ("E10001", {"ge.exec.modify_mixlist": "list.json"}),
        ("E10001", {"ge.autoMultistreamParallelMode": "LoadBalance:65"}),
        ("E10002", {"input_shape": "1,3,8"}),
        ("E10004", {BATCH: "1,2"}),
        ("E10005", {"ge.enableSingleStream": "yes"}),
        ("E10006", {"ge.hcomParallel": 2}),
        ("E10009", {BATCH: "1,2", IMAGE: "8,8;9,9"}),
        ("E10010", {"log": "loud"}),
        ("E10011", {"input_shape": "x:0,3"}),
        ("E10012", {"input_shape": "x:", BATCH: "1,2"}),
        ("E10013", {"ge.exec.input_fusion_size": 2**40}),
        ("E10018", {"input_shape": "x:-1,-1", BATCH: "1,2"}),
        ("E10019", {"input_shape": "x:1,-1,-1,3", IMAGE: "8,8;9,9"}),
        ("E10020", {"input_shape": "x:1,3,-1,-1", IMAGE: "8,8;9"}),
        ("E10031", {"input_shape": "x:1,3", BATCH: "1,2"}),
        ("E10035", {"input_shape": "x:-1", BATCH: "1,"}),
        ("E10036", {"input_shape": "x:-1", BATCH: list(range(1, 102))}),
        ("E10037", {"input_shape": "x:-1,-1", DIMS: "1,2;3"}),
        ("E10038", {"input_shape": "x:-1", BATCH: "1,two"}),
        ("E10039", {"input_shape": "x:-1", BATCH: "2,2"}),
        ("E10040", {"input_shape": "x:-1,1~3", BATCH: "1,2"}),
        ("E10045", {"input_shape": "x:-1,-1", DIMS: "1;2"}),
        ("E10047", {"input_shape": "x:-1", BATCH: "1,2", "ge.inputHintShape": "0:[1]"}),
        ("E10048", {"input_shape_range": "x:[9~1]"}),
        ("E10055", {"ge.frameworkType": 0}),
        ("E10056", {"precision_mode": "force_fp16", "precision_mode_v2": "fp16"}),
        ("E10056", {"ge.enableSingleStream": True, "ge.autoMultistreamParallelMode": "cv"}),
        ("E10056", {"input_shape": "x:1", "ge.inputShape": "x:2"}),
        ("E10057", {"ge.deterministicLevel": 1}),
        ("E10410", {"ge.fusionSwitchFile": "absent.cfg"}),
    ],
)
def test_values_and_exclusions_have_graphengine_s_codes(code, keys):
    assert [fault.code for fault in faults(options=keys)] == [code]


TEXT = st.lists(st.sampled_from([*'012x:;,~|[]{}" /', "-1", "on", "FP16", "é", "\0"]), max_size=10)


@settings(derandomize=True, deadline=None, max_examples=600)
@given(st.sampled_from(sorted(MEANINGS)), TEXT.map("".join), st.sampled_from(["", "x:1,3,-1,-1"]))
def test_any_value_is_taken_or_refused_with_a_message(key, value, shape):
    with suppress(OptionsError):
        assert resolve_options(options={"ge.inputShape": shape, key: value}).options["target"]
