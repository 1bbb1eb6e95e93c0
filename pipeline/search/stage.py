"""The search stage: calibration, and the search for the nodes that must stay in fp32.

Both measure one probe: the fp32 model with its weights, and the rounding of each product's input,
made into inputs. So any plan can be tried by a run, with no build.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from graphkiln.pipeline.build.stage import build
from graphkiln.pipeline.formats.reference import Arrays, ReferenceFailure, Survey
from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.formats.table import find_format, read_signature
from graphkiln.pipeline.fusion.stage import fuse
from graphkiln.pipeline.graph.codec import load_program, save_program
from graphkiln.pipeline.graph.dtypes import BOOL, FLOAT32, UINT8, Array
from graphkiln.pipeline.graph.model import GearGraph, Value
from graphkiln.pipeline.inference.sweep import sweep
from graphkiln.pipeline.option_files import read_samples
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.placement.stage import place
from graphkiln.pipeline.preprocess import precision
from graphkiln.pipeline.preprocess.building import standard_node
from graphkiln.pipeline.preprocess.precision import Use
from graphkiln.pipeline.preprocess.ranges import Range
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import Findings, Request, RunUntil
from graphkiln.pipeline.trials import Trials
from graphkiln.pipeline.verify import inputs
from graphkiln.pipeline.verify.boundary import Boundary
from graphkiln.pipeline.verify.compare import gauge_rows, tensors_of
from graphkiln.pipeline.verify.data import decode_arrays
from graphkiln.pipeline.verify.padding import Padding
from graphkiln.pipeline.verify.samples import Samples, find_port
from graphkiln.runtime import load
from graphkiln.runtime.arrays import find_dtype
from graphkiln.runtime.description import Gear
from graphkiln.runtime.errors import BuildError, InputError, RequestError
from graphkiln.runtime.signature import is_loose
from graphkiln.store import Key, Store

_MARGIN = 0.9  # The built model rounds a little differently from the probe.
_RANKING_TRIALS = 2  # Each costs one run for each node.
_RANGES_PER_OCTAVE = 8  # So coarse, ranges seldom depend on the CPU that measured them.
_PLAN_OPTIONS = ("precision", "node_precisions", "op_precisions", "activation_ranges")
_LEFT_OUT = (*_PLAN_OPTIONS, "calibrate", "calibration", "dump", "check_overflow", "max_memory")


def search(source: Key, request: Request, store: Store, run_until: RunUntil, _: Trials) -> Findings:
    """Return the options that replace the request's own."""
    options = parse_options(request.options)
    probe = _Probe(request, options, store, run_until)
    data = decode_arrays(store.get(request.data)) if request.data else {}
    found: Findings = {}
    if options.calibrate or options.calibration:
        samples = Samples(probe.read_raw(options, store) or data, probe.gears, calibrated=True)
        if not samples:
            raise RequestError("There is no data to calibrate with.", "Give it with --data.")
        probe.calibrate(samples)
        found["activation_ranges"] = dict(sorted(probe.ranges.items()))
    if request.tolerance is not None:
        padding = Padding(lambda feeds: probe.run(feeds, ()))
        cases = probe.cases(Samples(data, probe.gears, calibrated=options.calibrate))
        trials = [_Trial(probe, feeds, rows, padding) for feeds, rows in cases]
        kept = _most_harmful(list(probe.uses), trials, _MARGIN * request.tolerance)
        found["node_precisions"] = {**options.node_precisions, **dict.fromkeys(kept, "fp32")}
    return found


def _most_harmful(names: list[str], trials: list["_Trial"], limit: float) -> list[str]:
    """Return as few of the most harmful nodes as must stay in fp32 to meet the limit."""
    errors = {trial: trial.error(names) for trial in trials}
    if max(errors.values()) <= limit:
        return []
    # The worst go first: they rank the nodes, and are the soonest to rule a plan out.
    trials = sorted(trials, key=lambda trial: -errors[trial])
    names.sort(key=lambda name: -max(trial.error([name]) for trial in trials[:_RANKING_TRIALS]))

    def suffices(kept: int) -> bool:
        return all(trial.error(names[kept:]) <= limit for trial in trials)

    return names[: bisect_left(range(len(names)), True, 1, key=suffices)]


class _Trial:
    """One set of inputs, measured as verification will: by row, and without padding."""

    def __init__(self, probe: "_Probe", feeds: Arrays, rows: int, padding: Padding) -> None:
        self._run = partial(probe.run, feeds)
        exact = self._run(())
        real = padding.real_positions(feeds, exact)
        self._gauges = {
            key: gauge_rows(tensor, rows, real.get(key[0]))
            for key, tensor in tensors_of(exact).items()
        }

    def error(self, narrow: Collection[str]) -> float:
        got = tensors_of(self._run(narrow))
        return max(float(g.row_errors(got.get(key)).max()) for key, g in self._gauges.items())


class _Probe:
    """A model that each run tells which of its nodes are narrow."""

    def __init__(
        self, request: Request, options: Options, store: Store, run_until: RunUntil
    ) -> None:
        kept = {name: value for name, value in request.options.items() if name not in _LEFT_OUT}
        wide = replace(request, options={**kept, "target": "host"})
        settings = parse_options(wide.options)
        program = load_program(run_until("preprocess", wide, store), store)
        self.uses: dict[str, Use] = {}
        self.ranges = dict(options.activation_ranges)
        self._weights: dict[str, tuple[Array, Array]] = {}  # As they are, and as rounded.
        self._watched: set[str] = set()
        self._outputs = list(program.gears[0].output_names)
        self._own_inputs = len(program.gears[0].graph.inputs)
        plans = [precision.plan_precisions(gear.graph, options) for gear in program.gears]
        for gear, plan in zip(program.gears, plans, strict=True):
            for use in precision.weight_uses(gear.graph):
                self._adopt(use, plan[use.node], options)
        for gear in program.gears:
            self._open_up(gear)
            sweep(gear.graph, find_format(program.format).open_framework(settings), settings, store)
        key = save_program(program, store).key
        for stage in (place, fuse, build):
            key = stage(key, settings, store).key
        self._model = load(store.path(key), threads=2, mapped=True)
        self.gears = [
            replace(gear, inputs=gear.inputs[: self._own_inputs])
            for gear in self._model.description.gears
        ]
        source = load_source(request.source, store)
        try:
            survey = find_format(source.format).open_reference(source, store, options).survey
        except ReferenceFailure:
            survey = Survey()
        self._boundary = Boundary(read_signature(source, store, options), options, survey)

    def run(self, feeds: Arrays, narrow: Collection[str]) -> Arrays:
        outputs = self._run(feeds, narrow)
        return {name: outputs[name] for name in self._outputs}

    def cases(self, samples: Samples) -> Iterator[tuple[Arrays, int]]:
        """Yield the inputs that decide the verdict, and how many rows of the data each holds."""
        for gear in self.gears:
            for batch in samples.batches(gear):
                yield self._completed(gear, batch.arrays, 1)[0], len(batch.rows)
            if not (samples or is_loose(gear)):
                yield from ((feeds, 0) for feeds in self._completed(gear, {}, 2))

    def calibrate(self, samples: Samples) -> None:
        seen: dict[str, tuple[float, float]] = {}
        for feeds, _ in self.cases(samples):
            outputs = self._run(feeds, ())
            for name in self._watched:
                values, (low, high) = outputs[f"{name}~input"], seen.get(name, (0, 0))
                finite = values[np.isfinite(values)]
                seen[name] = float(finite.min(initial=low)), float(finite.max(initial=high))
        measured = {name: (-_coarse(-low), _coarse(high)) for name, (low, high) in seen.items()}
        # Where only zeros were seen, no scale can be chosen, so that input stays in fp32.
        self.ranges = {name: span for name, span in measured.items() if any(span)} | self.ranges
        if self._watched and not self.ranges:
            raise RequestError(
                "On the calibration data, no matrix product gets a finite input other than zero.",
                "Give --data with samples such as the model will see.",
            )

    def read_raw(self, options: Options, store: Store) -> Arrays:
        """Read ATC's calibration files, each of which holds whole samples with no header."""
        data = {}
        for name, raw in options.calibration.items():
            dtype = find_dtype(find_port(name, self.gears).dtype)
            content = read_samples(raw.path, options, store)
            try:
                samples = np.frombuffer(content, dtype).reshape(-1, *raw.shape)
                data[name] = np.concatenate(samples)
            except ValueError as error:
                raise RequestError(
                    f"The calibration data for {name!r} in {raw.path} cannot be read: {error}.",
                    f"It must hold whole {dtype} arrays of shape {raw.shape}, with no header.",
                ) from None
        return data

    def _adopt(self, use: Use, kind: str, options: Options) -> None:
        if kind not in precision.STORAGE or use.name in self.uses:
            return
        if parts := precision.narrowed(use.stored.array(), kind, use.axis):
            rounded = parts[0].astype(np.float32) * (1 if parts[1] is None else parts[1])
            exact, rounded = (
                np.require(array.T if use.transposed else array, requirements=("C", "A"))
                for array in (use.stored.array(), rounded)
            )
            self.uses[use.name], self._weights[use.name] = use, (exact, rounded)
            quantizes = options.calibrate or options.calibration or use.name in self.ranges
            if quantizes and kind == "int8" and precision.can_quantize_input(use):
                self._watched.add(use.name)

    def _open_up(self, gear: GearGraph) -> None:
        """Give every gear the same further inputs and outputs."""
        graph = gear.graph
        here = {use.name: use for use in precision.weight_uses(graph)}
        for name, (exact, _) in self._weights.items():
            graph.inputs.append(weights := Value(f"{name}~weights", FLOAT32, exact.shape))
            if name in here:
                here[name].node.inputs[here[name].position] = weights
        for name in sorted(self._watched):
            roles = {"scale": FLOAT32, "zero": UINT8, "rounds": BOOL}
            scale, zero, rounds = (Value(f"{name}~{role}", dtype) for role, dtype in roles.items())
            graph.inputs += [scale, zero, rounds]
            gear.output_names.append(f"{name}~input")
            graph.outputs.append(x := here[name].node.input(0) if name in here else scale)
            if name in here:
                small, rounded, chosen = (Value(f"{name}~{n}") for n in range(3))
                node, position = here[name].node, graph.nodes.index(here[name].node)
                graph.nodes[position:position] = [
                    standard_node("QuantizeLinear", [x, scale, zero], small),
                    standard_node("DequantizeLinear", [small, scale, zero], rounded),
                    standard_node("Where", [rounds, rounded, x], chosen),
                ]
                node.inputs[0] = chosen

    def _run(self, feeds: Arrays, narrow: Collection[str]) -> Arrays:
        plan = {f"{name}~weights": pair[name in narrow] for name, pair in self._weights.items()}
        for name in self._watched:
            scale, zero = Range.read(self.ranges.get(name, (0, 0))[:2], 1, name).quantization()
            rounds = name in narrow and name in self.ranges
            settings = {"scale": scale, "zero": zero, "rounds": rounds}
            plan |= {f"{name}~{role}": np.asarray(value) for role, value in settings.items()}
        return self._model.run(feeds | plan)

    def _completed(self, gear: Gear, data: Arrays, shapes: int) -> list[Arrays]:
        """Generate what the data lacks, at the first few shapes that the model takes."""
        found, refusals = [], []
        for sizes in inputs.sizes_for(gear, data):
            feeds = self._boundary.make_feeds(gear, sizes, "noise", data)
            try:
                self._run(feeds, ())
            except InputError as refusal:
                refusals.append(refusal)
            else:
                found.append(feeds)
                if len(found) == shapes:
                    break
        if found:
            return found
        if data:
            raise RequestError(
                f"The model refuses the data. {refusals[0].message}",
                "Give --data that the source runs on, for all of its inputs.",
            )
        raise BuildError("No inputs were found to tune the precision on.", "Give --data.")


def _coarse(bound: float) -> float:
    if bound <= 0:
        return 0.0
    exponent = math.ceil(math.log2(bound) * _RANGES_PER_OCTAVE) / _RANGES_PER_OCTAVE
    return float(f"{2**exponent:.4g}")
