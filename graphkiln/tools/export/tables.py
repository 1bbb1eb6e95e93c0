"""A model's description as the C tables of tables.h.

Every string is written as escaped bytes, so that nothing in a model can be read as C.
"""

from collections.abc import Iterable, Sequence

from graphkiln.pipeline.engines.cpu.features import render_probes
from graphkiln.runtime.arrays import find_dtype
from graphkiln.runtime.checksum import BLOCK_BYTES
from graphkiln.runtime.container import WEIGHTS_OFFSET
from graphkiln.runtime.description import Description, FreeDimension, Gear, Port, Size
from graphkiln.runtime.signature import show_gear
from graphkiln.runtime.weights import Summary

_ESCAPES = [f"\\x{byte:02x}" for byte in range(256)]


def render_tables(description: Description, code: bytes, weights: Summary) -> str:
    gears, first = description.gears, description.gears[0]
    accepted = "; or ".join(map(show_gear, gears))
    constants = {
        "TARGET_NAME": _string(description.target),
        "WEIGHTS_OFFSET": WEIGHTS_OFFSET,
        "WEIGHTS_BYTES": f"{weights.size}ll",
        "BLOCK_BYTES": f"{BLOCK_BYTES}ll",
        "MAX_DIMENSIONS": max(len(gear.dimensions) for gear in gears),
    }
    arrays = {
        "char CODE": _string(code),
        "char WEIGHTS_SIGNATURE": _string(weights.signature),
        "uint64_t BLOCK_HASHES": _list(f"{each}ull" for each in weights.block_hashes),
        "kiln_probe FEATURES": render_probes(description.cpu_features),
        "char WRONG_SHAPES": _string(
            f"The inputs have the wrong shapes. The model takes {accepted}."
        ),
        "model_port INPUT_PORTS": _list(_port(port, first.dimensions) for port in first.inputs),
        "model_port OUTPUT_PORTS": _list(_port(port, first.dimensions) for port in first.outputs),
        "Gear GEARS": _list(map(_gear, gears)),
    }
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    lines += [f"static const {declared}[] = {value};" for declared, value in arrays.items()]
    return "\n".join(lines)


def _port(port: Port, dimensions: Sequence[FreeDimension]) -> str:
    shape = port.shape or ()
    lowest = {free.name: max(free.low, 1) for free in dimensions}
    return _list(
        [
            *(_string(port.name), _string(port.dtype), find_dtype(port.dtype).itemsize),
            *(int(port.default is not None), len(shape)),
            _list(-1 if isinstance(size, str) else size for size in shape),
            _list(lowest.get(size, -1) if isinstance(size, str) else size for size in shape),
        ]
    )


def _gear(gear: Gear) -> str:
    numbers = {free.name: -number for number, free in enumerate(gear.dimensions, 1)}

    def shape(sizes: Sequence[Size] | None) -> str:
        coded = [numbers.get(size, -1) if isinstance(size, str) else size for size in sizes or ()]
        return _list([len(coded), _list(coded)])

    inputs = [
        _list(
            [shape(p.shape), *([p.default.offset, shape(p.default.shape)] if p.default else [-1])]
        )
        for p in gear.inputs
    ]
    ranges = [
        _list([d.low, "__INT64_MAX__" if d.high is None else d.high]) for d in gear.dimensions
    ]
    return _list(
        [
            _string(gear.entry),
            f"(const Input[]){_list(inputs)}",
            f"(const Shape[]){_list(shape(port.shape) for port in gear.outputs)}",
            len(ranges),
            f"(const Range[]){_list(ranges)}",
            f"(const char *const[]){_list(map(_string, gear.faults))}",
        ]
    )


def _list(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _string(text: str | bytes) -> str:
    data = text.encode() if isinstance(text, str) else text
    return '"' + "".join(map(_ESCAPES.__getitem__, data)) + '"'
