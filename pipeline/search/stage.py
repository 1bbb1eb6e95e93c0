"""The search stage: calibration, the nodes that must stay in fp32, and `precision: auto`.

It only asks for trials and reads their results, since it starts again after each batch of them.
"""

import math
from dataclasses import replace

from graphkiln.pipeline.engines.cpu.kernels.integers.packing import may_dot
from graphkiln.pipeline.engines.cpu.targets import Target, find_target
from graphkiln.pipeline.formats.reference import TOLERANCES, coarsest
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import Findings, Request, RunUntil
from graphkiln.pipeline.search.auto import LEAST_ROWS, AutoSearch
from graphkiln.pipeline.search.fitting import fit
from graphkiln.pipeline.search.lab import Lab, Rows
from graphkiln.pipeline.search.stand_ins import multiplies_bf16, stand_in
from graphkiln.pipeline.trials import Trial, Trials
from graphkiln.runtime.errors import BuildError, RequestError
from graphkiln.store import Key, Store

_MARGIN = 0.9  # The search compares with our own fp32, and verification with the source.


def search(
    source: Key, request: Request, store: Store, run_until: RunUntil, trials: Trials
) -> Findings:
    """Return the options that replace the request's own."""
    options = parse_options(request.options)
    if options.precision == "auto":
        return _choose(request, options, store, trials)
    return _fit(request, options, store, trials)


def _choose(request: Request, options: Options, store: Store, trials: Trials) -> Findings:
    if request.data is None or request.tolerance is None:
        lacks = {"data": request.data, "a tolerance": request.tolerance}
        raise RequestError(
            f"Precision auto needs {' and '.join(n for n, v in lacks.items() if v is None)}.",
            f"Give --data with at least {LEAST_ROWS} real inputs, and the error that you accept, "
            "as in --tolerance 0.005.",
        )
    lab = Lab(request, options.target, True, trials)
    lab.nodes = [node for node in lab.list_nodes() if node.products and not node.is_pinned]
    target = find_target(options.target)
    lab.for_int8 = {
        "calibrate": True,
        "reduce_range": options.reduce_range or _gains_by_7_bits(target),
    }
    limits = request.tolerance, request.metric, options.search_seconds
    plan, report = AutoSearch(lab, target, *limits).run()
    return lab.options_for(plan, store) | {"search_report": report.model_dump(mode="json")}


def _gains_by_7_bits(target: Target) -> bool:
    return target.architecture == "x86_64" and not may_dot(target)


def _fit(request: Request, options: Options, store: Store, trials: Trials) -> Findings:
    target, rounds_bf16 = find_target(options.target), "bf16" in options.narrow_storages
    here = stand_in(target, rounds_bf16)
    is_alike = not rounds_bf16 or multiplies_bf16(here) == multiplies_bf16(target)
    is_calibrated = bool(options.calibrate or options.calibration)
    may_verify = request.tolerance is None and is_alike
    if may_verify and not is_calibrated and _passes(request, {}, here, trials):
        return {}
    lab = Lab(request, here.name, options.calibrate, trials)
    lab.nodes = [node for node in lab.list_nodes() if node.is_changed_by(node.precision)]
    lab.for_int8 = {"reduce_range": options.reduce_range}
    asked = {node.name: node.precision for node in lab.nodes}
    if is_calibrated:
        if not (request.data or options.calibration):
            raise RequestError("There is no data to calibrate with.", "Give it with --data.")
        lab.calibrate([name for name, kind in asked.items() if kind == "int8"], Rows())
        found = lab.options_for(asked, store)
        if not request.is_fitted or (may_verify and _passes(request, found, here, trials)):
            return found
    tolerance = request.tolerance
    limit = _MARGIN * (
        TOLERANCES[coarsest(options.narrow_storages)] if tolerance is None else tolerance
    )
    if not is_alike:  # The target rounds both operands and the stand-in one: twice the variance.
        limit /= 2 if request.metric == "cosine" else math.sqrt(2)
    try:
        return lab.options_for(fit(lab, asked, limit, request.metric), store)
    except BuildError:
        if tolerance is not None:
            raise
        return lab.options_for(asked, store)  # Nobody asked for this search, so it may give up.


def _passes(request: Request, found: Findings, here: Target, trials: Trials) -> bool:
    """Verify the build as it was asked for. Any other failure is for its own stage to report."""
    options = {**request.options, **found, "target": here.name, "search": False}
    variant = {"request": replace(request, options=options).as_argument}
    trial = Trial(f"{__package__}.measurements:passes", {"variant": variant}, target=here.name)
    return trials.run([trial])[0].returned is not False
