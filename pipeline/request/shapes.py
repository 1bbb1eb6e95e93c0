"""The input shapes to compile for: what the model declares, narrowed by the options."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from graphkiln.pipeline.graph.signature import Bounds, Declared, Signature
from graphkiln.pipeline.request.faults import Fault, refuse, suggest
from graphkiln.pipeline.request.names import find_input
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.values import bounds
from graphkiln.runtime.description import FreeDimension, Size

MAX_GEARS = 100

Shapes = dict[str, tuple[Size, ...] | None]


@dataclass(frozen=True)
class GearShapes:
    inputs: Shapes  # Every tensor input. A str names a free dimension; None is an unknown rank.
    dimensions: tuple[FreeDimension, ...]


def resolve_gears(signature: Signature, options: Options) -> list[GearShapes]:
    """Return the shapes of each gear; a model without gears has one."""
    gears, faults = try_gears(signature, options)
    refuse(faults)
    return gears


def try_gears(signature: Signature, options: Options) -> tuple[list[GearShapes], list[Fault]]:
    resolver = _Resolver(signature, options)
    gears = [] if resolver.faults else [resolver.gear(sizes) for sizes in gear_sizes(options)]
    return gears, resolver.faults


def gear_sizes(options: Options) -> Iterator[dict[str, int]]:
    """Yield, for each gear in order, the sizes that it fixes."""
    lists = {name: sizes for name, sizes in options.dims.items() if isinstance(sizes, list)}
    fixed = {name: size for name, size in options.dims.items() if isinstance(size, int)}
    for gear, sizes in product(options.gears or [{}], product(*lists.values())):
        yield {**fixed, **gear, **dict(zip(lists, sizes, strict=True))}


class _Resolver:
    """Applies `shapes` to the declared inputs, then checks `dims` and `gears` against them."""

    def __init__(self, signature: Signature, options: Options) -> None:
        self.faults: list[Fault] = []
        self._options = options
        self._traced, self._ranges = signature.ranges, dict(signature.ranges)
        self._bound: dict[str, dict[Size, str]] = {}  # What `shapes` made of a name, and where.
        tensors = {port.name: port for port in signature.inputs if "(" not in port.dtype}
        self._taken = {size for port in tensors.values() for size in port.shape or ()}
        self._given: dict[str, list[Size]] = {}
        for name, shape in options.shapes.items():
            if (found := find_input(signature, name)) not in tensors:
                self._unknown_input(found or name, signature, tensors)
            elif self._given.setdefault(found, shape) != shape:
                self._fault("shapes", f"Input {found!r} is given two shapes.", "Give it one.")
        shapes = {name: self._apply_shape(port) for name, port in tensors.items()}
        self._shapes: Shapes = {
            name: shape and tuple(self._follow(size, name) for size in shape)
            for name, shape in shapes.items()
        }
        self._keep_to_traced_ranges()
        self._check_dims()
        self._check_gears()

    def gear(self, sizes: Mapping[str, int]) -> GearShapes:
        inputs: Shapes = {
            name: shape and tuple(sizes.get(s, s) if isinstance(s, str) else s for s in shape)
            for name, shape in self._shapes.items()
        }
        free = [FreeDimension(name, *self._ranges.get(name, ())) for name in _names_in(inputs)]
        return GearShapes(inputs, tuple(free))

    def _fault(self, key: str, message: str, hint: str, code: str = "") -> None:
        # GraphEngine's error codes are for its users, whose shapes always override.
        self.faults.append(Fault(key, message, hint, code if self._options.override_shapes else ""))

    def _unknown_input(
        self, name: str, signature: Signature, known: Mapping[str, Declared]
    ) -> None:
        hint = suggest(name, known, f"It has {len(known)}, such as {next(iter(known), '')!r}.")
        if any(port.name == name for port in signature.inputs):
            self._fault("shapes", f"Input {name!r} is not a tensor.", "Give it no shape.")
        else:
            code = "E10017" if name in signature.tensors | signature.nodes else "E10016"
            self._fault("shapes", f"The model has no input {name!r}.", hint, code)

    def _apply_shape(self, port: Declared) -> tuple[Size, ...] | None:
        given, declared = self._given.get(port.name), port.shape
        if declared is None:
            if given is None:
                return None
            declared = (None,) * len(given)
        if given is not None and len(given) != len(declared):
            example = ",".join(str(size if isinstance(size, int) else -1) for size in declared)
            self._fault(
                "shapes",
                f"Input {port.name!r} has shape {_shown(port)}, but the shape given has "
                f"{len(given)} dimensions.",
                f"Give all {len(declared)}, for example: --shape {port.name}={example}",
                "E10049",
            )
            given = None
        pairs = zip(declared, given or [-1] * len(declared), strict=True)
        return tuple(self._apply_size(port, axis, *pair) for axis, pair in enumerate(pairs))

    def _apply_size(self, port: Declared, axis: int, declared: Size | None, given: Size) -> Size:
        if isinstance(declared, int):
            if given in (-1, declared):
                return declared
            if not self._options.override_shapes:
                self._fault(
                    "shapes",
                    f"Input {port.name!r} has shape {_shown(port)}: dimension {axis} is fixed at "
                    f"{declared}, but {given} is given.",
                    "Export the model with it free, or try --option override_shapes=on.",
                )
        span = bounds(given) if isinstance(given, str) else None
        if given != -1 and span is None:
            if isinstance(declared, str) and given != declared:
                self._bound.setdefault(declared, {}).setdefault(given, port.name)
            return given
        name = declared if isinstance(declared, str) else self._new_name(f"{port.name}_{axis}")
        if span is not None:
            self._narrow(name, span)
        return name

    def _new_name(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _follow(self, size: Size, input_name: str) -> Size:
        """Give a named dimension what the shape of another input made of that name."""
        if not isinstance(size, str) or size not in self._bound:
            return size
        (first, place), *others = self._bound[size].items()
        if others:
            self._fault(
                "shapes",
                f"Dimension {size!r} is {first} in {place!r} but {others[0][0]} in "
                f"{others[0][1]!r}, and {input_name!r} has it too.",
                f"Make them agree, or give the shape of {input_name!r} as well.",
            )
        elif size in self._ranges and isinstance(first, str):
            self._narrow(first, self._ranges[size])
        elif size in self._ranges:
            self._check_within(size, [int(first)])
        return first

    def _keep_to_traced_ranges(self) -> None:
        """A range of the source's own holds for whatever `shapes` has put in its name's place."""
        for name, span in self._traced.items():
            for size in self._bound.get(name, ()):
                if isinstance(size, str):
                    self._narrow(size, span)
                else:
                    self._check_within(name, [size])

    def _narrow(self, name: str, span: Bounds) -> None:
        spans = [span, self._ranges.get(name, span)]
        low = max(low for low, _ in spans)
        high = min((high for _, high in spans if high is not None), default=None)
        if high is not None and low > high:
            self._fault("dims", f"The ranges given for {name!r} do not meet.", "Give it one.")
        self._ranges[name] = low, high

    def _check_within(self, name: str, sizes: list[int]) -> None:
        low, high = self._ranges.get(name, (0, None))
        for size in sizes:
            if size < low or (high is not None and size > high):
                message = f"Dimension {name!r} is given both {size} and {low}..{high or ''}."
                why = " The model was exported for a range." * (name in self._traced)
                self._fault("dims", message, f"Make them agree.{why}", "E10050")

    def _check_dims(self) -> None:
        free = _names_in(self._shapes)
        options = self._options
        named: dict[str, int | list[int] | str] = {
            name: [gear[name] for gear in options.gears if name in gear]
            for name in sorted({name for gear in options.gears for name in gear})
        }
        named |= options.dims
        for name, sizes in named.items():
            if name in free:
                if isinstance(sizes, str):
                    self._narrow(name, bounds(sizes) or (0, None))
                else:
                    self._check_within(name, [sizes] if isinstance(sizes, int) else sizes)
            elif name not in self._bound:
                hint = suggest(name, free) if free else "Its input shapes are fixed: leave it out."
                self._fault("dims", f"The model has no free dimension {name!r}.", hint)
            elif list(self._bound[name]) != [sizes]:
                size, place = next(iter(self._bound[name].items()))
                message = f"Dimension {name!r} is {size} in the shape of {place!r}, not {sizes}."
                self._fault("dims", message, "Give it once, or write -1 for it in the shape.")

    def _check_gears(self) -> None:
        gears, dims = self._options.gears, self._options.dims
        if any(gear.keys() != gears[0].keys() for gear in gears):
            self._fault("gears", "The gears name different dimensions.", "Name the same in each.")
        if len({tuple(gear.items()) for gear in gears}) < len(gears):
            self._fault("gears", "A gear is given twice.", "Give each once.", "E10039")
        for name in sorted({name for gear in gears for name in gear} & dims.keys()):
            self._fault("gears", f"Dimension {name!r} is in both gears and dims.", "Give it once.")
        lists = [len(sizes) for sizes in dims.values() if isinstance(sizes, list)]
        count = math.prod(lists) * (len(gears) or 1)
        if count > MAX_GEARS:
            message = f"The options make {count} gears, and the limit is {MAX_GEARS}."
            self._fault("dims", message, "Use fewer, or a range such as 1..512.", "E10036")


def _names_in(shapes: Shapes) -> list[str]:
    sizes = (size for shape in shapes.values() for size in shape or ())
    return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))


def _shown(port: Declared) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in port.shape or ())}]"
