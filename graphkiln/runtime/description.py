"""What a .kiln file says about itself: everything but the bytes of its partitions."""

from typing import Literal, get_args

from .values import Value, frozen

EngineName = Literal["native", "host", "framework"]
ENGINE_NAMES = NATIVE, HOST, FRAMEWORK = get_args(EngineName)

Size = int | str
"""A dimension: a number, or the text of an expression over the free dimensions.

In an input's shape the text is always the name of one `FreeDimension`.
"""


@frozen
class FreeDimension(Value):
    """A size that each run reads from its inputs' shapes."""

    name: str
    low: int = 0
    high: int | None = None


@frozen
class Default(Value):
    """The value of an optional input, as a place in the weights partition."""

    offset: int
    shape: tuple[int, ...]


@frozen
class Coding(Value):
    """The tensor that stands, in native code, for a port's strings or maps.

    A string is its place in the gear's `strings`, or -1. A map is a row, with a column per key.
    """

    dtype: str
    shape: tuple[Size, ...] | None
    keys: tuple[int, ...] = ()  # Strings among them are places too.


@frozen
class Port(Value):
    """An input or output of a model or of a framework function.

    `dtype` is a NumPy or ml_dtypes name, one element to a byte or more, or else an ONNX type
    such as "string" or "seq(tensor(float))". An opaque port never lies in native memory: its
    value passes by name between the caller and the framework functions, unless it has a `coding`.
    """

    name: str
    dtype: str
    shape: tuple[Size, ...] | None  # None when even the rank is unknown.
    opaque: bool = False
    default: Default | None = None
    host_only: bool = False  # An input that only the host engine reads.
    coding: Coding | None = None
    offered: bool = False  # The caller may provide this output, whose sizes are the inputs'.


@frozen
class FrameworkFunction(Value):
    """A serialised graph that a framework runs, as a place in the functions partition."""

    framework: str
    offset: int
    size: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sources: tuple[str, ...]
    libraries: tuple[str, ...] = ()  # Custom-op libraries that it needs.
    origins: tuple[str, ...] = ()  # For each output, its source as "node:index".
    op_types: tuple[str, ...] = ()  # The operators that the framework must have.
    aborts: bool = False  # It reads an iterator, so it does not run again after a failure.
    unknown_shape: bool = False  # It holds strings, or sizes that only a run finds.


@frozen
class Task(Value):
    """One step of the driver. Its position in the task list indexes the profile."""

    kernel: str
    engine: str
    sources: tuple[str, ...]
    stream: int = 0
    flops: int = 0  # 0 when unknown, or when it depends on the inputs' shapes.


@frozen
class Block(Value):
    """A tensor in the memory plan, live from one task to another, both included.

    Under free dimensions the offset and size are those of a typical shape.
    """

    name: str
    arena: int
    offset: int
    size: int
    first_task: int
    last_task: int


@frozen
class Placement(Value):
    """Where a source node runs, and why each cheaper engine refused it."""

    node: str
    op: str
    engine: str
    refusals: tuple[str, ...] = ()


@frozen
class Fusion(Value):
    """A match of a fusion rule: it fired, unless `refusal` gives a reason."""

    rule: str
    sources: tuple[str, ...]
    refusal: str = ""


@frozen
class KernelChoice(Value):
    """The method that the build chose for a problem, such as a convolution of certain sizes."""

    problem: str
    choice: str


@frozen
class Gear(Value):
    """The model compiled for one set of input shapes. A model without gears has one."""

    entry: str  # The exported `kiln_entry`.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    dimensions: tuple[FreeDimension, ...]  # In the order that the entry point takes them.
    faults: tuple[str, ...]  # The message for status 1, 2, ...
    tasks: tuple[Task, ...]
    blocks: tuple[Block, ...]
    placements: tuple[Placement, ...]
    fusions: tuple[Fusion, ...]
    strings: tuple[str, ...] = ()  # All that the model mentions, if some port has a coding.


@frozen
class Property(Value):
    key: str
    value: str


@frozen
class Metadata(Value):
    """What the source model says about itself, such as a classifier's labels."""

    producer_name: str = ""
    domain: str = ""
    version: int | None = None
    description: str = ""
    graph_name: str = ""
    graph_description: str = ""
    properties: tuple[Property, ...] = ()


@frozen
class Description(Value):
    target: str
    cpu_features: tuple[str, ...]
    compiler: str  # GraphKiln's version.
    source_sha256: str
    options: str  # The resolved options, as JSON.
    gears: tuple[Gear, ...]
    functions: tuple[FrameworkFunction, ...]
    notes: tuple[str, ...] = ()  # What the user should know about this build.
    tolerance: float | None = None  # The error that was accepted, if the user named one.
    choices: tuple[KernelChoice, ...] = ()
    metric: str | None = None  # What `tolerance` is measured in. None stands for "max".
    metadata: Metadata | None = None
