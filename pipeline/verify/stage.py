"""Verifying a built model: every gear, and two shapes of a dynamic one."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from graphkiln.pipeline.codegen.targets import find_target
from graphkiln.pipeline.emulation.guest import CannotEmulate, find_emulator
from graphkiln.pipeline.emulation.model import emulate
from graphkiln.pipeline.frontends import read_signature
from graphkiln.pipeline.options.model import Options
from graphkiln.pipeline.sources import Source, load_source
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.boundary import Counterpart
from graphkiln.pipeline.verify.compare import TOLERANCES, coarsest
from graphkiln.pipeline.verify.data import Arrays, decode_arrays
from graphkiln.pipeline.verify.ports import input_differences
from graphkiln.pipeline.verify.reference import ReferenceFailure
from graphkiln.pipeline.verify.samples import fit_samples
from graphkiln.pipeline.verify.trial import (
    Doubt,
    Judge,
    Match,
    Nondeterministic,
    Runnable,
    Unsteady,
    describe,
)
from graphkiln.pipeline.verify.verdict import Verdict
from graphkiln.runtime import Model, cpu, load, read_description
from graphkiln.runtime.description import Gear
from graphkiln.runtime.dumps import without_dumps
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.model import keep_dumps_as_outputs
from graphkiln.store import Key, Store

if TYPE_CHECKING:
    from graphkiln.pipeline.stages import Request

_SHAPES_PER_GEAR = 2
_MOST_DOUBTS = 16  # Half of all inputs may raise one.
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
    options = Options.from_record(description.options)
    data = fit_samples(data, description.gears, several=options.calibrate)[0]
    hint = _hint(options, has_tolerance=tolerance is not None)
    missing = cpu.missing_features(description.cpu_features)
    try:
        if missing:
            find_emulator(find_target(description.target))
        reference = Counterpart(source, options, store)
        tolerances = {
            name: TOLERANCES[coarsest([kind, *options.narrow_storages])]
            for name, kind in reference.arithmetic.items()
        }
        if tolerance is None:
            tolerance = max(tolerances.values(), default=TOLERANCES["fp32"])
        else:
            tolerances = dict.fromkeys(tolerances, tolerance)
        with emulate(path) if missing else load(path, threads=2) as model:
            judge = Judge(_Undebugged(model), reference, tolerances, hint)
            session = _Session(judge, reference, data)
            reason = next(iter(session.check(description.gears)), "")
    except CannotEmulate as obstacle:
        return Verdict(False, f"this machine cannot run {description.target}, and {obstacle}")
    except ReferenceFailure as failure:
        return Verdict(False, str(failure))
    except Nondeterministic:
        return Verdict(False, "the source's outputs are random; give data that turns its noise off")
    if reason and source.model != description.source_sha256:
        signature = read_signature(source, store, options)
        reason = next(input_differences(description.gears, signature, options), reason)
    error = max(session.errors.values(), default=None)
    return Verdict(not reason, reason, error, tolerance, tuple(session.errors), bool(missing))


def _hint(options: Options, has_tolerance: bool) -> str:
    if options.precision != "fp32" and not has_tolerance:
        return "Compile with --tolerance, and the nodes that break it are found and kept in fp32."
    if options.narrow_storages:
        return "Keep more nodes in fp32 with node_precisions, or accept a larger --tolerance."
    return (
        "Try --option plain_arithmetic=on, or accept the error with --tolerance. "
        "To rule out a fusion, try --option fusions=all:off. "
        "If the model needs particular inputs, give them with --data. "
        "To find the node, compile with --no-verify and run `graphkiln verify --per-layer`."
    )


class _Undebugged:
    """A model without what a debugging build adds to its runs."""

    def __init__(self, model: Runnable) -> None:
        self._model = model
        if isinstance(model, Model):
            keep_dumps_as_outputs(model)

    def run(self, feeds: Arrays) -> Arrays:
        try:
            return without_dumps(self._model.run(feeds))
        except InputError as error:
            if error.message.startswith("OverflowCheck"):
                raise Unsteady(error.message.rstrip(".")) from None
            raise


class _Session:
    """Chooses the shapes and values to compare on, and remembers what came of them."""

    def __init__(self, judge: Judge, reference: Counterpart, data: Arrays) -> None:
        self.errors: dict[str, float] = {}  # By the shapes compared.
        self._judge = judge
        self._reference = reference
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
        candidates = list(inputs.sizes_to_try(gear, self._data))
        compared = 0
        for sizes in candidates:
            compared += self._check_shape(gear, sizes, self._data)
            if compared == _SHAPES_PER_GEAR or len(self._unsteady) >= _MOST_UNSTEADY_CASES:
                break
        if self._data and self._unsteady and not compared:
            return self._check_shape(gear, candidates[0], {})
        return compared > 0

    def _check_shape(self, gear: Gear, sizes: inputs.Sizes, data: Arrays) -> bool:
        """Compare at one shape, with further values until the outputs tell something."""
        compared = False
        for style in inputs.STYLES:
            feeds = self._reference.make_feeds(gear, sizes, style, data)
            given = {name for name in feeds if feeds[name] is data.get(name)}
            try:
                remake = partial(self._reference.make_feeds, gear, sizes, style)
                match = self._compare(feeds, remake, {} if given == feeds.keys() else data)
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

    def _compare(
        self, feeds: Arrays, remake: Callable[[Arrays, int], Arrays], data: Arrays
    ) -> Match:
        """Settle a doubt on other values of the same kind."""
        doubts = []
        for seed in range(1, _MOST_DOUBTS + 1):
            try:
                return self._judge.compare(feeds)
            except Doubt as doubt:
                doubts.append(doubt)
                feeds = remake(data, seed)
        raise doubts[0].mismatch
