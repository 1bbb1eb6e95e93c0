import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.runtime.errors import RequestError
from graphkiln.tasks.manifest.expansion import expand_manifest
from graphkiln.tasks.manifest.file import ManifestError, ManifestFile
from graphkiln.tasks.manifest.schema import Manifest
from graphkiln.tasks.reports.file_names import file_of, path_part

CLEAN = """\
defaults:
  targets: [host]
  dims: {batch: 1}
models:
  - path: mes modèles/*.onnx
    exclude: [old *]
  - path: other.onnx
    profiles:
      short: {dims: {length: 8}}
"""


@pytest.fixture
def expand(tmp_path):
    folder = tmp_path / "a [folder]"
    for name in ("mes modèles/réseau 1.onnx", "mes modèles/old one.onnx", "other.onnx"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()

    def expand(text):
        (folder / "batch.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return [wanted.spec for wanted in expand_manifest(folder / "batch.yaml").jobs]

    return expand


@pytest.mark.parametrize("spelling", ["high", "HIGH", "High"])
def test_a_priority_may_have_capitals(tmp_path, spelling):
    (tmp_path / "m.yaml").write_text(f"models: m.onnx\npriority: {spelling}")
    assert expand_manifest(tmp_path / "m.yaml").priority == "high"


def faults_of(expand, text):
    with pytest.raises(ManifestError) as caught:
        expand(text)
    return [(fault.line, f"{fault.message} {fault.hint}") for fault in caught.value.faults]


def test_a_job_is_a_model_in_a_profile_for_a_target(expand):
    specs = expand("""
        defaults: {targets: [x86-64-v3, aarch64], dims: {batch: 1}, limits: {time: 2m}}
        exclude: [{profile: long, target: aarch*}]
        models:
          - path: other.onnx
            name: 007
            limits: {memory: 1GB}
            profiles:
              16: {dims: {length: 16}}
              long: {dims: {batch: 4}, verify: false}
          - {path: "https://user:secret@example.org/a%20b.onnx?signature=1", target: x86-64-v2}
    """)
    assert [(spec.label, spec.options["dims"], spec.verify) for spec in specs] == [
        ("007/16-fp32-x86-64-v3", {"batch": 1, "length": 16}, True),
        ("007/16-fp32-aarch64", {"batch": 1, "length": 16}, True),
        ("007/long-fp32-x86-64-v3", {"batch": 4}, False),
        ("a b/default-fp32-x86-64-v2", {"batch": 1}, True),
    ]
    assert (specs[0].time_limit, specs[0].memory_limit) == (120, 10**9)
    assert specs[3].location == "https://example.org/a%20b.onnx"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("[host]", "host").replace("[old *]", "old *"),
        CLEAN.replace("targets", "target").replace("modèles/", "modèles\\"),
        CLEAN.replace("batch: 1", "batch: '1'"),
        "---\n# A comment.\n" + CLEAN.replace("  dims: {batch: 1}", "  <<: {dims: {batch: 1}}"),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-be", "single", "windows", "quoted", "merge"],
)
def test_a_manifest_gives_the_same_jobs_however_it_was_saved(expand, saved):
    clean = expand(CLEAN)
    assert [spec.label for spec in clean] == ["réseau 1/default-fp32-host", "other/short-fp32-host"]
    assert expand(saved) == clean


def test_json_and_a_single_model_are_read(expand):
    document = json.dumps({"models": [{"path": "other.onnx", "tolerance": 1e-5}]}, indent="\t")
    assert expand(document)[0].tolerance == 1e-5
    name = "\N{FIRE} \\ud83d\\ude00"
    assert expand(json.dumps({"models": {"path": "other.onnx", "name": name}}))[0].model == name
    assert expand("models: other.onnx") == expand("models:\n  path: other.onnx\n  dims:")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[("on", True), ("Off", False), ("NO", False), ("~", None), ("", None)],
        *[("-1", -1), ("1_024", 1024), ("2.0", 2.0), (".5", 0.5), ("1.0e-3", 0.001)],
        *[(text, text) for text in ("010", "0x3", "1:30", "2.000", "1e-3", "2024-01-01", "=")],
    ],
)
def test_only_what_is_plainly_a_number_or_a_switch_is_not_text(tmp_path, typed, meant):
    (tmp_path / "m.yaml").write_text(f"value:\t{typed}\t# After tabs.\n")
    assert repr(ManifestFile(tmp_path / "m.yaml").content["value"]) == repr(meant)


def test_all_faults_are_listed_with_their_lines(expand):
    faults = faults_of(
        expand,
        """defaults:
          precisons: [fp32]
          limits: {time: soon}
        \rmodels:
          - path: nowhere/*.onnx
          - path: other.onnx
            targets: [z80]
            options:
              reuse_memry: false
          - path: elsewhere/other.onnx
            verify: true
            verify: false
        """.replace("        \r", ""),
    )
    expected = [
        (2, "Did you mean 'precisions'"),
        (3, "not a duration"),
        (5, "No file matches"),
        (7, "no target 'z80'"),
        (9, "Did you mean 'reuse_memory'"),
        (10, "Two models are named 'other'"),
        (12, "given already, on line 11"),
    ]
    assert [line for line, _ in faults] == [line for line, _ in expected]
    assert all(words in text for (_, words), (_, text) in zip(expected, faults, strict=True))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "'models' is missing"),
        ("- a.onnx", "should be keys with values"),
        ("models: []", "models is empty"),
        ("models: {path: a.onnx, name: }", "name is empty"),
        ("```yaml\nmodels: a.onnx\n```", "Remove the lines of ```"),
        ("models:\n\t- a.onnx", "Indent with spaces"),
        ("models: [*.onnx]", "put quotes around"),
        ("models: [{name: a}]", "'path' is missing"),
        ("models: [modèle.onnx]".encode("cp1252"), "Save the file as UTF-8"),
        ("models: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("{models: a.onnx, exclude: a.onnx}", "Every job is excluded"),
        ("models: {path: a.onnx, options: {target: aarch64}}", "Write `targets:`"),
        (f"models: {{path: a.onnx, name: {'n' * 300}}}", "too long"),
        ("- " * 100_000, "nests too deeply"),
        ("models: &loop [*loop]", "aliases"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "aliases",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_manifest_is_refused_with_the_cause(expand, text, cause):
    assert cause in faults_of(expand, text)[0][1]


KEYS = st.sampled_from(
    "models defaults path name profiles dims shapes targets options ge exclude limits time".split()  # noqa: SIM905
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from(["", "a.onnx", "*", "~x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_document_gives_jobs_or_a_request_error(tmp_path_factory, model, top):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps({"models": [{"path": "a.onnx", **model}], **top}))
    try:
        assert expand_manifest(path).jobs
    except RequestError as error:
        assert str(path) in error.message


@settings(max_examples=100, derandomize=True)
@given(st.text("./\\%2Ea\0:", min_size=1), st.text("./\\%2Ea\0:", min_size=1))
def test_names_stay_apart_and_inside_the_folder(name, other):
    assert Path("out", path_part(name)).parts == ("out", path_part(name))
    assert not path_part(name).startswith(".")
    assert (path_part(name) == path_part(other)) == (name == other)


def test_the_published_schema_is_the_one_in_use():
    published = Path(__file__).parents[3] / "docs/batch.schema.json"
    assert json.loads(published.read_text()) == Manifest.model_json_schema(), "Run `make docs`."


def test_a_key_cannot_change_the_precision_that_names_a_job(expand):
    keys = "ge: {global: {ge.exec.precision_mode: force_fp16}}"
    [(_, fault)] = faults_of(expand, f"models: [{{path: other.onnx, precisions: [fp32], {keys}}}]")
    assert "Give fp16 as the precision" in fault


def test_graphengines_keys_name_the_precision_and_target_that_the_manifest_leaves_open(expand):
    keys = "ge.exec.precision_mode: force_fp16, ge.host_env_os: linux, ge.host_env_cpu: aarch64"
    (spec,) = expand(f"models: [{{path: other.onnx, options: {{{keys}}}}}]")
    assert (spec.precision, spec.options["precision"]) == ("fp16", "fp16")
    assert spec.options["target"] == "aarch64" and spec.target in ("aarch64", "host")


def test_a_manifest_of_a_later_version_says_so(expand):
    with pytest.raises(ManifestError, match="version 1, not 2"):
        expand("version: 2\nmodels: other.onnx")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_pasted_no_break_space_is_named(expand, encoding):
    with pytest.raises(ManifestError, match="Line 2 has a no-break space"):
        expand("models: other.onnx\npriority:\xa0high\nversion: 1\n".encode(encoding))


def test_spaces_around_a_name_do_not_reach_its_folder(expand):
    assert expand('models: [{path: other.onnx, name: " café "}]')[0].model == "café"


def test_names_that_are_not_utf8_stay_apart(expand, tmp_path):
    for name in (b"caf\xe9.onnx", b"caf\xe8.onnx"):
        (tmp_path / "a [folder]" / os.fsdecode(name)).touch()
    assert [file_of(spec) for spec in expand("models: caf*.onnx")] == [
        "cafè/default-fp32-host.kiln",
        "café/default-fp32-host.kiln",
    ]
    assert expand("models: https://a.example/caf%E9.onnx")[0].model == "café"
    (tmp_path / "a [folder]/cafe\N{COMBINING ACUTE ACCENT}.onnx").touch()
    assert "Two models are named" in faults_of(expand, "models: caf*.onnx")[0][1]


def test_a_whole_number_may_be_typed_with_a_point(expand):
    settings = "models: {{path: other.onnx, dims: {{n: {0}, m: [1, '{0}']}}, shapes: {{x: [{0}]}}}}"
    assert expand(settings.format("2.0")) == expand(settings.format("2"))
    for unclear in ("2.5", "2.000"):
        assert "is not a size" in faults_of(expand, settings.format(unclear))[0][1]


PROFILES = ", ".join(f"p{number}: {{}}" for number in range(1000))
NAMES = ", ".join(f"m{number}" for number in range(1001))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"defaults: {{profiles: {{{PROFILES}}}}}\nmodels: [{NAMES}]", "1,000,000 jobs"),
        (f"models: [&m {{path: a, profiles: {{{PROFILES}}}}}{', *m' * 1000}]", "1,000,000 jobs"),
        (f"defaults: {{targets: [{NAMES}]}}\nmodels: [{NAMES}]", "1,000,000 jobs"),
        (f"models: [&long {'x' * 60_000}{', *long' * 10_000}]", "aliases"),
        (f"defaults: {{options: {{dump: {'x' * 10**6}}}}}\nmodels: [{NAMES}]", "1 GB"),
    ],
    ids=["profiles", "aliased-profiles", "targets", "aliased-text", "long-default"],
)
def test_an_oversized_manifest_is_refused_before_any_job_is_made(expand, monkeypatch, text, cause):
    monkeypatch.delattr("graphkiln.tasks.manifest.expansion.resolve_options")
    assert cause in faults_of(expand, text)[0][1]


@pytest.mark.parametrize(
    "text",
    [
        "URL",
        "models: {path: [URL]}",
        "models: {path: a.onnx, URL: 1}",
        "models: {path: a.onnx, verify: URL}",
        "models: {path: a.onnx, options: {calibration: {x: URL}}}",
        "models: {path: a.onnx, options: {calibration: URL}}",
        "models: {path: a.onnx, options: {custom_op_libraries: [URL]}}",
        "models: {path: a.onnx, ge: {global: {ge.compressionOptimizeConf: URL}}}",
        "models: [URL, URL]",
    ],
)
def test_a_misplaced_url_is_quoted_without_its_secrets(expand, text):
    url = f"'https://me:hush{'/x' * 40}hush@a.example/a b.onnx?sig=hush'"
    assert "hush" not in str(faults_of(expand, text.replace("URL", url)))
