"""The one typed model of what a user can ask of a build.

A new option is one field of `Options`, marked with the first stage that reads it. The command
line, manifests, cache keys, `graphkiln options` and the manual's table all follow from the field.
"""

import ast
import inspect
from collections.abc import Container
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveInt,
    ValidationError,
)

from graphkiln.pipeline.graph.limits import MAX_STREAMS
from graphkiln.pipeline.request.images import Image
from graphkiln.pipeline.request.search_report import SearchReport
from graphkiln.pipeline.request.values import FileName, Names, Pairs, Shape, Size, Sizes, Span
from graphkiln.runtime.description import EngineName
from graphkiln.runtime.errors import ModelError

Storage = Literal["fp32", "bf16x3", "fp16", "bf16", "int8"]
ElementType = Literal[
    "float16", "bfloat16", "float32", "float64",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip
ActivationRange = tuple[FiniteFloat, FiniteFloat] | tuple[FiniteFloat, FiniteFloat, str]


@dataclass(frozen=True)
class ReadFrom:
    """Marks the first stage that reads an option. Earlier stages are shared by all its values."""

    stage: str


_PREPROCESS, _PLACEMENT = ReadFrom("preprocess"), ReadFrom("placement")
_FUSION, _BUILD = ReadFrom("fusion"), ReadFrom("build")


class RawSamples(BaseModel, extra="forbid", frozen=True):
    """Arrays with no header, in a file, at a URL or in the files of a folder."""

    path: str
    shape: Annotated[list[PositiveInt], Names, Field(min_length=1)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    shapes: Annotated[dict[str, Shape], Pairs, _PREPROCESS] = {}
    """Shapes by input name. A dimension is a size, a range, a name, or -1 to leave it as it is."""
    dims: Annotated[dict[str, Sizes], Pairs, _PREPROCESS] = {}
    """Free dimensions by name: a size, a list of gears, or a range such as "1..512"."""
    gears: Annotated[list[Annotated[dict[str, Size], Pairs]], Names, _PREPROCESS] = []
    """Gears whose dimensions change together: for each, the sizes by name."""
    override_shapes: Annotated[bool, _PREPROCESS] = False
    """Let `shapes` replace the sizes that the model fixes."""
    outputs: Annotated[list[str], Names, _PREPROCESS] = []
    """Tensors to return instead of the model's outputs."""
    signature: Annotated[str, _PREPROCESS] = ""
    """The SavedModel's signature to compile. By default serving_default, or its only one."""
    images: Annotated[dict[str, Annotated[Image, Pairs]], Pairs, _PREPROCESS] = {}
    """Preprocessing by input name, after which that input takes uint8 NHWC images."""
    input_types: Annotated[dict[str, ElementType], Pairs, _PREPROCESS] = {}
    """Other types for inputs, by name; "all" stands for the float ones."""
    output_types: Annotated[dict[str, ElementType], Pairs, _PREPROCESS] = {}
    """Other types for outputs, by name; "all" stands for the numeric ones."""

    precision: Annotated[Literal[Storage, "mixed_fp16", "mixed_bf16", "auto"], _PREPROCESS] = "fp32"
    """How weights are stored and multiplied. Sums are always in fp32 or int32."""
    node_precisions: Annotated[dict[str, Storage], Pairs, _PREPROCESS] = {}
    """Precisions by source node name, over all others."""
    op_precisions: Annotated[dict[str, Literal[Storage, "follow"]], Pairs, _PREPROCESS] = {}
    """Precisions by ONNX operator; "follow" takes that of the node before."""
    calibrate: Annotated[bool, _PREPROCESS] = False
    """Measure `activation_ranges` on `data`, so that int8 nodes compute in integers."""
    calibration: Annotated[dict[str, RawSamples], Pairs, _PREPROCESS] = {}
    """Calibrate on headerless files instead: a `path` and a `shape` for each input."""
    activation_ranges: Annotated[dict[str, ActivationRange], Pairs, _PREPROCESS] = {}
    """The least and the greatest input of int8 nodes, by name. Calibration adds a third item."""
    reduce_range: Annotated[bool, _PREPROCESS] = False
    """Give calibrated weights 7 bits, which x86 CPUs without VNNI multiply faster."""
    search: bool = True
    """Off, build what the options say: no calibration, no timing, no bank, nothing kept wide."""
    search_seconds: Annotated[FiniteFloat, Field(gt=0)] = 1200
    """After its trials have taken this long, all cores together, `auto` or `tune` settles."""
    search_report: Annotated[SearchReport | None, _BUILD] = None
    """Set for you: the plans that `auto` tried, and what each layer got."""

    tune: bool = False
    """Time the kernels' candidates for each problem that the bank lacks, and add the winners."""
    tune_scope: Literal["operators", "model"] = "operators"
    """Whom the winners serve: every model, or only this one, whose problems are all timed."""
    operator_bank: str = ""
    """A folder with a bank, read as well as the store's. It gets what is tuned for operators."""
    model_bank: str = ""
    """The same, but it gets what is tuned for one model."""
    kernel_choices: Annotated[dict[str, str], Pairs, _BUILD] = {}
    """Methods by problem, over the bank's. A file records here what it took from the bank."""

    check_overflow: Annotated[bool, _PREPROCESS] = False
    """Fail a run at the first node that makes infinity or NaN from finite inputs."""
    dump: Annotated[str, _PREPROCESS] = ""
    """A folder to which each run writes the source nodes' tensors."""
    dump_nodes: Annotated[list[str], Names, _PREPROCESS] = []
    """Dump only these nodes."""
    dump_side: Annotated[Literal["output", "input", "all"], _PREPROCESS] = "output"
    """Which tensors of each node to dump."""
    dump_runs: Annotated[list[Span], Names, _BUILD] = []
    """Dump only these runs, counted from 0 after loading: numbers, or ranges such as "3..5"."""
    dump_statistics: Annotated[bool, _BUILD] = False
    """Dump a table of each tensor's range and mean, not its elements."""

    constant_folding: Annotated[bool, _PREPROCESS] = True
    """Compute at compile time what does not depend on the inputs."""
    dead_code_elimination: Annotated[bool, _PREPROCESS] = True
    """Drop the branches of constant Ifs, and the rows of the last layers that nothing reads."""
    custom_op_libraries: Annotated[list[str], Names, _PREPROCESS] = []
    """The framework's custom-op libraries. They must be at these paths where the model runs."""
    file_digests: Annotated[dict[str, str], _PREPROCESS] = {}
    """Set for you: the SHA-256 of each file that a stage opens, so that no cache hit is stale."""

    fallback: Annotated[bool, _PLACEMENT] = True
    """Let the source framework run the nodes that cannot be compiled."""
    exclude_engines: Annotated[list[EngineName], Names, _PREPROCESS] = []
    """Engines that take no node."""
    pin: Annotated[dict[str, EngineName], Pairs, _PREPROCESS] = {}
    """Engines by source node name."""

    fusions: Annotated[dict[str, bool], Pairs, _FUSION] = {}
    """Fusion rules switched on or off by name; "all" stands for those not named."""
    min_cluster_size: Annotated[int, Field(ge=2), _FUSION] = 2
    """The fewest consecutive framework nodes that become one function."""
    debug_clusters: Annotated[bool, _FUSION] = False
    """Make a cluster with a pinned node one function, despite min_cluster_size and fusions."""

    target: Annotated[str, _BUILD] = "host"
    """The CPU to compile for."""
    plain_arithmetic: Annotated[bool, _BUILD] = False
    """Do without Winograd, Strassen, fp32 on AMX and MatMulNBits' rounding: slower, less error."""
    reuse_memory: Annotated[bool, _BUILD] = True
    """Let tensors whose lifetimes do not overlap share memory."""
    sort_order: Annotated[Literal["auto", "stable", "dfs", "bfs", "reverse_dfs"], _BUILD] = "auto"
    """The order of the tasks. "stable" is the source's, as "auto" is without memory_priority."""
    memory_priority: Annotated[bool, _BUILD] = False
    """Use a single stream and, unless sort_order says, the order that needs the least memory."""
    max_memory: Annotated[Annotated[ByteSize, Field(gt=0)] | None, _BUILD] = None
    """Fail if the memory planned for intermediate tensors could pass this size, such as 64MB."""
    max_streams: Annotated[int, Field(ge=1, le=MAX_STREAMS), _BUILD] = 8
    """The most branches to run side by side, or 1. Streams need small, bounded sizes."""
    profile: Annotated[str, _BUILD] = ""
    """A folder in which each `graphkiln run` of the model leaves its tasks' times."""

    source_format: Literal["auto", "onnx", "tensorflow", "pytorch", "keras"] = "auto"
    """Refuse a model of any other format."""
    deterministic: Annotated[bool, _PREPROCESS] = False
    """Refuse a model that draws random numbers. Any other gives the same bits on every run."""
    unknown_options: Literal["error", "warn"] = "error"
    """What an unknown option is, or a GraphEngine key in the wrong scope."""

    external_weights: Literal["off", "shared", "own"] = "off"
    """Put the weights in weight/ beside the result, in a file named by content or by model."""
    save_original: bool = False
    """Write the source model beside the result."""
    original_name: FileName = ""
    """The file name for it. By default, the result's with `_original`."""
    fusion_report: bool = False
    """Write fusion_result.json beside the result: how often each rule matched and fired."""
    dump_graphs: bool = False
    """Write graphs/ beside the result: the graph as imported and after each stage, for Netron."""
    store: str = ""
    """The store to use in place of GRAPHKILN_STORE. Not for batches."""
    cache: bool = True
    """Off, build everything anew in a temporary store. Not for batches."""
    summary: Literal["none", "brief", "full"] = "brief"
    """What `graphkiln compile` prints at the end; full is what `inspect` shows."""

    @property
    def narrow_storages(self) -> set[str]:
        """The precisions under fp32 that some node may get."""
        asked = self.precision, *self.node_precisions.values(), *self.op_precisions.values()
        return {name.removeprefix("mixed_") for name in asked} - {"fp32", "follow", "auto"}

    def read_by(self, stages: Container[str]) -> set[str]:
        """Name the options that are first read by one of these stages."""
        return {name for name, stage in FIRST_READERS.items() if stage in stages}

    def recorded(self) -> str:
        """Return, as JSON for a .kiln file, the options that the stages read and that are set."""
        return self.model_dump_json(include=set(FIRST_READERS), exclude_defaults=True)

    @classmethod
    def from_record(cls, record: str) -> Self:
        """Read what `recorded` wrote, in this release or another."""
        try:
            return cls.model_validate_json(record)
        except ValidationError as error:
            names = sorted({str(part) for found in error.errors() for part in found["loc"][:1]})
            raise ModelError(
                f"The model was built with options that this release lacks: {', '.join(names)}.",
                hint="Use the release that `graphkiln inspect` names, or compile the model again.",
            ) from None


FIRST_READERS = {
    name: mark.stage
    for name, info in Options.model_fields.items()
    for mark in info.metadata
    if isinstance(mark, ReadFrom)
}


@cache
def option_meanings() -> dict[str, str]:
    """Return the fields' docstrings. Pydantic would read them at every start, for 25 ms."""
    [definition] = ast.parse(inspect.getsource(Options)).body
    meanings = dict.fromkeys(Options.model_fields, "")
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                meanings[name] = " ".join(text.split())
    return meanings
