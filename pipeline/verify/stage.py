"""Verifying a built model against its source."""

from dataclasses import replace
from pathlib import Path

from graphkiln.pipeline.engines.cpu.kernels.amx.availability import can_use_tiles
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.formats.format import Source
from graphkiln.pipeline.formats.reference import TOLERANCES, Arrays, ReferenceFailure, coarsest
from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.formats.table import read_signature
from graphkiln.pipeline.request.metrics import Metric, accepted_error
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import Findings, Request, RunUntil
from graphkiln.pipeline.trials import Trials
from graphkiln.pipeline.verify.boundary import Counterpart, input_differences
from graphkiln.pipeline.verify.data import decode_arrays
from graphkiln.pipeline.verify.emulation.guest import CannotEmulate, find_emulator
from graphkiln.pipeline.verify.emulation.model import emulate
from graphkiln.pipeline.verify.judge import Judge, Nondeterministic, Runnable, Unsteady
from graphkiln.pipeline.verify.samples import Samples
from graphkiln.pipeline.verify.session import Session
from graphkiln.pipeline.verify.verdict import Verdict
from graphkiln.runtime import Model, cpu, load, read_description
from graphkiln.runtime.description import Description
from graphkiln.runtime.dumps import without_dumps
from graphkiln.runtime.errors import InputError
from graphkiln.runtime.model import keep_dumps_as_outputs
from graphkiln.store import Key, Store

_EFFORT_WHEN_EMULATED = 1 / 32


def verify(
    artefact: Key, request: Request, store: Store, run_until: RunUntil, trials: Trials
) -> Findings:
    data = decode_arrays(store.get(request.data)) if request.data else {}
    source = load_source(request.source, store)
    path = store.path(artefact)
    return verify_file(path, source, store, data, request.tolerance, request.metric).findings()


def verify_file(
    path: Path,
    source: Source,
    store: Store,
    data: Arrays,
    tolerance: float | None,
    metric: str | None = None,
) -> Verdict:
    """Compare a .kiln file with its source, and raise `VerificationError` if they differ.

    Without a tolerance or a metric, the file's own holds, or else the default.
    """
    description = read_description(path)
    tolerance, metric = accepted_error(
        (description.tolerance, description.metric), tolerance, metric
    )
    verdict = _verify(path, description, source, store, data, tolerance, metric)
    return replace(verdict, metric=metric)


def _verify(
    path: Path,
    description: Description,
    source: Source,
    store: Store,
    data: Arrays,
    tolerance: float | None,
    metric: Metric,
) -> Verdict:
    options = Options.from_record(description.options)
    samples = Samples(data, description.gears, calibrated=options.calibrate)
    hint = _hint(options, has_tolerance=tolerance is not None, has_data=bool(data))
    missing = cpu.missing_features(description.cpu_features)
    try:
        if missing:
            find_emulator(find_target(description.target))
        elif _is_denied_tiles(description, store):
            return Verdict(False, "this process may not use its AMX unit, which the model needs")
        reference = Counterpart(source, options, store)
        tolerances = {
            name: TOLERANCES[coarsest([kind, *options.narrow_storages])]
            for name, kind in reference.survey.arithmetic.items()
        }
        if tolerance is None:
            tolerance = max(tolerances.values(), default=TOLERANCES["fp32"])
        else:
            tolerances = dict.fromkeys(tolerances, tolerance)
        with emulate(path) if missing else load(path, threads=2, mapped=True) as model:
            judge = Judge(_Undebugged(model), reference, tolerances, hint, metric, bool(data))
            effort = _EFFORT_WHEN_EMULATED if missing else 1
            session = Session(judge, reference, samples, bool(options.narrow_storages), effort)
            reason = next(iter(session.check(description.gears)), "")
    except CannotEmulate as obstacle:
        return Verdict(False, f"this machine cannot run {description.target}, and {obstacle}")
    except ReferenceFailure as failure:
        return Verdict(False, str(failure))
    except Nondeterministic:
        remedy = "export it after PyTorch's eval(), or give data that turns its noise off"
        return Verdict(False, f"the source's outputs are random; {remedy}")
    if reason and not source.made(description.source_sha256):
        signature = read_signature(source, store, options)
        reason = next(input_differences(description.gears, signature, options), reason)
    tally, cases = session.tally, tuple(session.tally.errors)
    return Verdict(not reason, reason, tally.error, tolerance, cases, bool(missing), str(tally))


def _is_denied_tiles(description: Description, store: Store) -> bool:
    """The kernels would then use fp32, and flatter a model that rounds more on other machines."""
    requires_tiles = "amx_tile" in description.cpu_features
    return requires_tiles and not can_use_tiles(find_target(description.target), store)


def _hint(options: Options, has_tolerance: bool, has_data: bool) -> str:
    if not options.narrow_storages:
        return (
            "Try --option plain_arithmetic=on, or accept the error with --tolerance. "
            "To rule out a fusion, try --option fusions=all:off. "
            + ("" if has_data else "If the model needs particular inputs, give them with --data. ")
            + "To find the node, compile with --no-verify and run `graphkiln verify --per-layer`."
        )
    if options.precision != "fp32" and not has_tolerance:
        hint = "A build that is verified, with the search on, keeps such nodes in fp32."
    else:
        hint = "Keep more nodes in fp32 with node_precisions, or accept a larger --tolerance."
    return hint if has_data else f"{hint} With --data, your own inputs decide instead."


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
