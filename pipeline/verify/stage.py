"""Verifying a built model: every gear, and two shapes of a dynamic one."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphkiln.pipeline.codegen.targets import find_target
from graphkiln.pipeline.emulation.guest import CannotEmulate, find_emulator
from graphkiln.pipeline.emulation.model import emulate
from graphkiln.pipeline.options.faults import suggest
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.sources import Source, load_source
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.compare import TOLERANCES
from graphkiln.pipeline.verify.data import Arrays, decode_arrays
from graphkiln.pipeline.verify.reference import ReferenceFailure, open_reference
from graphkiln.pipeline.verify.trial import Judge, Nondeterministic, Unsteady, describe
from graphkiln.pipeline.verify.verdict import Verdict
from graphkiln.runtime import cpu, load, read_description
from graphkiln.runtime.description import Gear
from graphkiln.runtime.errors import RequestError
from graphkiln.store import Key, Store

if TYPE_CHECKING:
    from graphkiln.pipeline.stages import Request

_SHAPES_PER_GEAR = 2
_MOST_UNSTEADY_CASES = 6  # Each costs several runs of the reference.


def verify(artefact: Key, request: "Request", store: Store) -> Verdict:
    data = decode_arrays(store.get(request.data)) if request.data else {}
    source = load_source(request.source, store)
    return verify_file(store.path(artefact), source, store, data, request.tolerance)


def verify_file(
    path: Path, source: Source, store: Store, data: Arrays, tolerance: float | None
) -> Verdict:
    """Compare a .kiln file with its source, and raise `VerificationError` if they differ."""
    description = read_description(path)
    options = Options.model_validate(json.loads(description.options))
    data = _fit_data(data, description.gears)
    missing = cpu.missing_features(description.cpu_features)
    try:
        if missing:
            find_emulator(find_target(description.target))
        reference = open_reference(source, options, store)
        if tolerance is None:
            tolerance = max(TOLERANCES[reference.arithmetic], TOLERANCES[options.precision])
        with emulate(path) if missing else load(path, threads=2) as model:
            session = _Session(Judge(model, reference, tolerance, _hint(options)), data)
            reason = next(iter(session.check(description.gears)), "")
    except CannotEmulate as obstacle:
        return Verdict(False, f"this machine cannot run {description.target}, and {obstacle}")
    except ReferenceFailure as failure:
        return Verdict(False, str(failure))
    except Nondeterministic:
        return Verdict(False, "the source's outputs are random; give data that turns its noise off")
    error = max(session.errors.values(), default=None)
    return Verdict(not reason, reason, error, tolerance, tuple(session.errors), bool(missing))


def _hint(options: Options) -> str:
    if options.precision != "fp32":
        return "Choose a wider precision, or accept the error with --tolerance."
    return (
        "If the error is small, try --option plain_arithmetic=on, or accept it with --tolerance. "
        "If the model needs particular inputs, give them with --data."
    )


class _Session:
    def __init__(self, judge: Judge, data: Arrays) -> None:
        self.errors: dict[str, float] = {}  # By the shapes compared.
        self._judge = judge
        self._data = data
        self._data_ran = not data
        self._failures: list[ReferenceFailure] = []
        self._unsteady: list[Unsteady] = []

    def check(self, gears: Iterable[Gear]) -> list[str]:
        """Compare every gear. Return the reasons for what could not be compared."""
        reasons = []
        for gear in gears:
            self._failures, self._unsteady = [], []
            if not self._check_gear(gear):
                reasons.append(f"{(self._unsteady or self._failures)[0]}; try it with other data")
            elif not self._data_ran and inputs.sizes_from(gear, self._data) is not None:
                reasons.append(f"the data does not suit the source. {self._failures[0]}")
        return reasons

    def _check_gear(self, gear: Gear) -> bool:
        guesses = list(inputs.guess_sizes(gear))
        first = {**guesses[0], **(inputs.sizes_from(gear, self._data) or {})}
        compared = 0
        for sizes in [first, *(sizes for sizes in guesses if sizes != first)]:
            compared += self._check_shape(gear, sizes, self._data)
            if compared == _SHAPES_PER_GEAR or len(self._unsteady) >= _MOST_UNSTEADY_CASES:
                break
        if self._data and self._unsteady and not compared:
            return self._check_shape(gear, first, {})
        return compared > 0

    def _check_shape(self, gear: Gear, sizes: inputs.Sizes, data: Arrays) -> bool:
        """Compare at one shape, with further values until the outputs tell something."""
        limits, compared = self._judge.reference.index_limits, False
        for style in inputs.STYLES:
            feeds = inputs.make_feeds(gear.inputs, sizes, style, limits, data)
            given = {name for name in feeds if feeds[name] is data.get(name)}
            try:
                match = self._judge.compare(feeds)
            except ReferenceFailure as failure:
                self._failures.append(failure)
            except Unsteady as unsteady:
                self._unsteady.append(unsteady)
                self._data_ran |= given == data.keys()
            else:
                self._data_ran |= given == data.keys()
                case, compared = describe(feeds), True
                self.errors[case] = max(match.error, self.errors.get(case, 0))
                if match.telling:
                    break
            if given == feeds.keys():
                break  # Nothing was generated, so another style changes nothing.
        return compared


def _fit_data(data: Arrays, gears: Sequence[Gear]) -> Arrays:
    """Check the user's arrays against the model, and give them its types."""
    ports = {port.name: port for port in gears[0].inputs}
    fitted = {}
    for name, array in data.items():
        if name not in ports:
            raise RequestError(f"The data holds {name!r}, which is no input.", suggest(name, ports))
        dtype = np.dtype(object if ports[name].opaque else ports[name].dtype)
        fitted[name] = array if "(" in ports[name].dtype else _convert(name, array, dtype)
    if all(inputs.sizes_from(gear, fitted) is None for gear in gears):
        wanted = ", ".join(f"{name}={list(ports[name].shape or ())}" for name in data)
        raise RequestError(
            f"The data ({describe(fitted)}) fits no shape that the model was compiled for.",
            f"Give arrays such as {wanted}, or compile for the data's shapes.",
        )
    return fitted


def _convert(name: str, value: object, dtype: np.dtype) -> object:
    array = np.asarray(value)
    if dtype.kind == "O" or array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if "float" in dtype.name or np.array_equal(converted, array):
            return converted
    elif array.dtype == dtype:
        return array
    raise RequestError(
        f"The data's {name!r} is {array.dtype}, with values that are not {dtype}.",
        f"Save it as {dtype}.",
    )
