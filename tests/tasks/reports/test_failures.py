import re

import pytest
import yaml

from graphkiln.atc.resolve import resolve_options
from graphkiln.tasks.manifest.schema import Profile
from graphkiln.tasks.records.jobs import Failure, Job, Spec
from graphkiln.tasks.reports.failures import group_failures, in_manifest_words


def failed(file, message, hint="", stage="source"):
    spec = Spec(file.removesuffix(".onnx"), "default", "fp32", "host", file, {})
    return Job(0, spec, "failed", error=Failure(stage, message.format(file), hint))


def test_a_group_says_only_what_holds_for_each_of_its_jobs():
    jobs = [
        failed(f"m{n}.onnx", f"{{}} has {999 + n:,} of 4,096 bytes.", f"Fetch {3097 - n} more.")
        for n in range(130)
    ]
    (group,) = group_failures(jobs)
    assert (group["message"], group["hint"]) == ("FILE has N of 4,096 bytes.", "Fetch N more.")
    assert (group["example"], group["count"]) == ("m0.onnx has 999 of 4,096 bytes.", 130)


def test_a_shared_message_stays_whole_and_other_causes_stay_apart():
    jobs = [failed("a.onnx", "{} is empty.", stage="check"), failed("a.onnx", "{} is empty.", "Oh")]
    groups = group_failures([*jobs, *[failed("a.onnx", "{} is empty.")] * 2])
    assert [(group["message"], group["example"], group["count"]) for group in groups] == [
        ("a.onnx is empty.", None, count) for count in (2, 1, 1)
    ]


@pytest.mark.parametrize(
    ("hint", "wanted"),
    [
        ("Add --precision int8.", "Add `precision: int8`."),
        ("Give --data, or a larger --tolerance.", "Give `data`, or a larger `tolerance`."),
        ("Give --data with samples.", "Give `data` with samples."),
        ("For example: --shape x=1,-1", "For example: `shapes: {x: [1,-1]}`"),
        ("Try --dim batch=1..8.", "Try `dims: {batch: 1..8}`."),
        ("Try --option memory_priority=on, then", "Try `options: {memory_priority: on}`, then"),
        ("Try --option fusions=all:off. Or", "Try `options: {fusions: all:off}`. Or"),
        ("Try --option pin.a/b=framework.", "Try `options: {pin.a/b: framework}`."),
        ("Leave out --no-fallback to run.", "Leave out `fallback: false` to run."),
    ],
)
def test_a_hint_names_settings_that_a_manifest_takes(hint, wanted):
    assert in_manifest_words(hint) == wanted
    for setting in re.findall("`(.*?: .*?)`", wanted):
        profile = Profile.model_validate(yaml.safe_load(setting))
        resolve_options(shapes=profile.shapes, dims=profile.dims, options=profile.options)


def test_commands_and_a_workers_flags_stay_as_they_are():
    hint = "Run `graphkiln verify --data rows.npz`, or raise the worker's --memory or --time-limit."
    assert in_manifest_words(hint) == hint
