"""What a manifest may say. docs/batch.schema.json is generated from these models."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)

from graphkiln.pipeline.request.metrics import Metric
from graphkiln.tasks.records.jobs import Priority
from graphkiln.tasks.units import parse_bytes, parse_seconds


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _text_as(key: str) -> Callable[[Any], Any]:
    return lambda value: {key: value} if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Names = Annotated[
    list[Text], Field(min_length=1), BeforeValidator(_split, json_schema_input_type=str | list[str])
]
Seconds = Annotated[
    float, Field(gt=0), BeforeValidator(parse_seconds, json_schema_input_type=float | str)
]
Bytes = Annotated[int, Field(gt=0), BeforeValidator(parse_bytes, json_schema_input_type=int | str)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, value: Any) -> Any:
        return {} if value is None else value


class Limits(Section):
    time: Seconds | None = None
    """The longest that one stage may run, such as 90s or 30m."""
    memory: Bytes | None = None
    """The most memory that one stage may use, such as 8GB."""


class Profile(Section):
    targets: Names | None = None
    """The CPUs to compile for. Default: host."""
    precisions: Names | None = None
    """The precisions to compile in. Default: fp32."""
    target: Names | None = None
    """Another spelling of `targets`."""
    precision: Names | None = None
    """Another spelling of `precisions`."""
    shapes: dict[str, Any] | None = None
    """Shapes by input name."""
    dims: dict[str, Any] | None = None
    """Free dimensions by name: a size, a list of gears, or a range such as "1..512"."""
    options: dict[str, Any] | None = None
    """Compiler options."""
    ge: dict[str, Any] | None = None
    """GraphEngine's keys, by scope."""
    fallback: bool | None = None
    """Let the source framework run the nodes that cannot be compiled. Default: true."""
    verify: bool | None = None
    """Check each built model against its source. Default: true."""
    measure: bool | None = None
    """Time each built model beside its source's runtime. Default: true in a schedule's runs."""
    tune: bool | None = None
    """Time the kernels' candidates, and keep the winners in the bank. Default: false."""
    data: Text | None = None
    """An .npz file of inputs to verify with."""
    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """The largest error that verification accepts."""
    metric: Metric | None = None
    """How the error is measured. Default: max. The others need a tolerance."""
    limits: Limits | None = None
    """Limits on each stage. Default: the worker's."""


class Exclusion(Section):
    """Leaves out the jobs that match every pattern given. Text alone stands for `path`."""

    path: Text | None = None
    model: Text | None = None
    profile: Text | None = None
    precision: Text | None = None
    target: Text | None = None


_Exclusion = Annotated[Exclusion, BeforeValidator(_text_as("path"))]
Exclusions = Annotated[
    list[_Exclusion],
    BeforeValidator(_one_or_more, json_schema_input_type=str | Exclusion | list[str | Exclusion]),
]


class Defaults(Profile):
    profiles: Annotated[dict[Text, Profile], Field(min_length=1)] | None = None
    """Variants by name, each with settings of its own. Default: one, named "default"."""


class Model(Defaults):
    path: Text
    """A file, relative to the manifest; a glob; or a URL."""
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] = "{stem}"
    """Its folder in the output. {stem} is the file's name and {folder} that of its folder."""
    exclude: Exclusions | None = None


Action = Annotated[Literal["hold", "allow"], BeforeValidator(_folded)]
Share = Annotated[
    Annotated[float, Field(ge=0, allow_inf_nan=False)] | None,
    BeforeValidator(
        lambda value: None if _folded(value) == "allow" else value,
        json_schema_input_type=Annotated[float, Field(ge=0)] | Literal["allow"] | None,
    ),
]


class Gates(Section):
    """What keeps a schedule's run from its channel, until `graphkiln schedule promote`."""

    lost_models: Action = "hold"
    """A model of the channel is not in the run."""
    lost_variants: Action = "hold"
    """A model lacks a target, precision or profile that it has in the channel."""
    changed_signatures: Action = "hold"
    """A model's inputs or outputs have other names, types or shapes."""
    lost_verification: Action = "hold"
    """A variant that is verified in the channel is not verified in the run."""
    new_models: Action = "allow"
    """The run has a model that the channel lacks."""
    unverified: Action = "allow"
    """A variant is not verified, whatever the channel holds."""
    max_growth: Share = None
    """The share by which a variant's file may grow, such as 0.2. Default: any."""
    max_slowdown: Share = 0.15
    """The share by which a variant may take longer than the channel's, timed side by side."""
    max_error_growth: Share = 1.0
    """The share by which a variant's error may exceed the channel's, beyond mere rounding."""
    uncompared: Action = "hold"
    """A comparison of speed or error with the channel's should have been possible, and failed."""


class Manifest(Section):
    """A GraphKiln batch. A job is one model x profile x precision x target."""

    schema_: str | None = Field(None, alias="$schema")
    version: Literal[1] = 1
    priority: Annotated[Priority, BeforeValidator(_folded)] = "normal"
    defaults: Defaults = Defaults()
    """Settings for every model."""
    models: Annotated[
        list[Annotated[Model, BeforeValidator(_text_as("path"))]],
        Field(min_length=1),
        BeforeValidator(_one_or_more, json_schema_input_type=str | Model | list[str | Model]),
    ]
    exclude: Exclusions | None = None
    gates: Gates = Gates()


if __name__ == "__main__":
    print(json.dumps(Manifest.model_json_schema(), indent=2))
