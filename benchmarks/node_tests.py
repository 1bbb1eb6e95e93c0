"""Runs ONNX's node tests through graphkiln.backend: `python -m benchmarks.node_tests [FAMILY...]`.

Outputs are compared by ONNX's own runner, at each case's own tolerances. A case is first run with
fallback off, and only if that is refused, again with it on. The exit status is 1 if any case gives
a wrong value or crashes.
"""

import argparse
import copy
import fnmatch
import importlib
import multiprocessing
import os
import pkgutil
import re
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case import node as onnx_cases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner

from graphkiln import GraphKilnError, backend

KINDS = {
    "native": "pass with fallback off",
    "fallback": "pass only with fallback on",
    "refused": "are refused with a reason",
    "random": "run, but expect the draws of NumPy's generator",
    "differs": "differ from the expected value for a known reason",
    "wrong": "give a wrong value",
    "crashed": "crash",
}
FAULTS = ("wrong", "crashed")

# These still do not pass. docs/operators.md says more.
KNOWN_DIFFERENCES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "expects ceil_mode's overhang to count as padding; ONNX Runtime does not count it either"
    ),
    **dict.fromkeys(
        ["test_dft_inverse", "test_dft_inverse_opset19"],
        "expects float32 noise of 2e-7 where the exact value is 0",
    ),
}

_SECONDS_PER_CASE = 300
_LONGEST_SHAPE = 8


@dataclass(frozen=True)
class Outcome:
    name: str
    kind: str
    cause: str = ""


def load_cases(families: Sequence[str] = ("*",)) -> list[TestCase]:
    """Generate the cases of ONNX's test modules that match, such as `resize` or `reduce*`."""
    for module in pkgutil.walk_packages(onnx_cases.__path__, f"{onnx_cases.__name__}."):
        if any(fnmatch.fnmatch(module.name.rpartition(".")[2], glob) for glob in families):
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(module.name)
    return sorted(onnx_cases._NodeTestCases, key=lambda case: case.name)


def with_free_sizes(case: TestCase) -> TestCase:
    """Make each dimension a free one of its own, except in short vectors such as shapes."""
    assert case.model
    model = copy.deepcopy(case.model)
    del model.graph.value_info[:]
    for port in model.graph.output:
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")
    for number, port in enumerate(model.graph.input):
        shape = port.type.tensor_type.shape.dim
        if len(shape) > 1 or any(size.dim_value > _LONGEST_SHAPE for size in shape):
            for axis, size in enumerate(shape):
                size.dim_param = f"size_{number}_{axis}"
    return replace(case, model=model)


def with_constant_inputs(case: TestCase) -> TestCase:
    """Make the numeric inputs initializers, so that the compiler folds the model."""
    assert case.model and case.data_sets
    model, (given, wanted), left = copy.deepcopy(case.model), case.data_sets[0], []
    for port, value in zip(case.model.graph.input, _arrays(given), strict=True):
        if port.type.HasField("tensor_type") and np.asarray(value).dtype.kind not in "OSU":
            model.graph.input.remove(port)
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(np.asarray(value), port.name)
            )
        else:
            left.append(value)
    return replace(case, model=model, data_sets=[(left, wanted)])


VARIANTS = {"given": lambda case: case, "free": with_free_sizes, "constant": with_constant_inputs}


def run_case(case: TestCase) -> Outcome:
    first = _attempt(case, fallback=False)
    if first.kind != "refused":
        return first
    second = _attempt(case, fallback=True)
    return Outcome(case.name, "fallback", first.cause) if second.kind == "native" else second


def _attempt(case: TestCase, fallback: bool) -> Outcome:
    assert case.model and case.data_sets
    try:
        prepared = backend.prepare(case.model, fallback=fallback, threads=2)
        runs = [(prepared.run(_arrays(given)), _arrays(wanted)) for given, wanted in case.data_sets]
    except GraphKilnError as error:
        return Outcome(case.name, "refused", _gist(error.message))
    except Exception:
        return Outcome(case.name, "crashed", traceback.format_exc(-4))
    try:
        for got, wanted in runs:
            if _is_random(case, got, wanted):
                return Outcome(case.name, "random")
            _compare(case, got, wanted)
    except (AssertionError, AttributeError, TypeError) as error:
        if case.name in KNOWN_DIFFERENCES:
            return Outcome(case.name, "differs", KNOWN_DIFFERENCES[case.name])
        return Outcome(case.name, "wrong", " ".join(str(error).split())[:400])
    return Outcome(case.name, "native")


def _compare(case: TestCase, got: Sequence[Any], wanted: Sequence[Any]) -> None:
    # ONNX's runner would not notice that a sequence is too short, and fails on scalars in one.
    assert len(got) == len(wanted), f"There are {len(got)} values, not {len(wanted)}."
    for have, want in zip(got, wanted, strict=True):
        if isinstance(want, list):
            _compare(case, have, want)
        else:
            Runner.assert_similar_outputs([want], [have], case.rtol, case.atol)


def _is_random(case: TestCase, got: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """Tell whether a case draws at random. Only its types and shapes can then be checked."""
    if not re.match("test_(bernoulli|training_dropout(?!.*zero_ratio))", case.name):
        return False
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in wanted]
    return True


def _arrays(values: Iterable[Any]) -> list[Any]:
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _gist(message: str) -> str:
    """Cut a refusal down to what it shares with others of its cause."""
    lines = message.splitlines()
    line = lines[1] if message.startswith("No engine") else " ".join(lines)
    return re.sub(r" ?'[^']*'|; framework: fallback is off", "", line).strip()[:200]


def _run_guarded(case: TestCase) -> Outcome:
    signal.alarm(_SECONDS_PER_CASE)
    outcome = run_case(case)
    signal.alarm(0)
    mark = f"\n{outcome.name} {outcome.kind}\n" if outcome.kind in FAULTS else "."
    print(mark, end="", file=sys.stderr, flush=True)
    return outcome


def _run_isolated(cases: Sequence[TestCase]) -> list[Outcome]:
    """Run cases in a child process, and in a new one after each that ends it."""
    outcomes: list[Outcome] = []
    while len(outcomes) < len(cases):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            try:
                for case in cases[len(outcomes) :]:
                    outcomes.append(child.submit(_run_guarded, case).result())
            except BrokenProcessPool:
                print(f"\n{case.name} crashed", file=sys.stderr)
                outcomes.append(Outcome(case.name, "crashed", "The process died or hung."))
    return outcomes


def _report(outcomes: Sequence[Outcome]) -> None:
    causes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for outcome in outcomes:
        causes[outcome.kind, outcome.cause].append(outcome.name)
    for kind in list(KINDS)[1:]:
        alike = [(names, cause) for (k, cause), names in causes.items() if k == kind]
        for names, cause in sorted(alike, key=lambda pair: (-len(pair[0]), pair[0])):
            shown = names if kind in FAULTS else names[:1]
            print(f"{kind:8} {len(names):4}  {' '.join(shown)}: {cause}")
    counts = Counter(outcome.kind for outcome in outcomes)
    print(f"\nOf {len(outcomes)} node tests of onnx {onnx.__version__}:")
    for kind, meaning in KINDS.items():
        print(f"{counts[kind]:6} {meaning}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["*"], help="globs of ONNX's test modules")
    parser.add_argument("-k", dest="pattern", default="", help="a regular expression for names")
    parser.add_argument("-j", dest="jobs", type=int, default=1, help="processes to run in")
    parser.add_argument("--list", type=Path, help="write each case's outcome to this file")
    parser.add_argument("--inputs", choices=VARIANTS, default="given", help="vary the cases")
    arguments = parser.parse_args()
    chosen = (c for c in load_cases(arguments.families) if re.search(arguments.pattern, c.name))
    cases = list(map(VARIANTS[arguments.inputs], chosen))
    if not cases:
        parser.error("no case matches")
    with tempfile.TemporaryDirectory() as store, ThreadPoolExecutor(arguments.jobs) as threads:
        os.environ.setdefault("GRAPHKILN_STORE", store)
        shares = [cases[n :: arguments.jobs] for n in range(arguments.jobs)]
        outcomes = [outcome for done in threads.map(_run_isolated, shares) for outcome in done]
    outcomes.sort(key=lambda outcome: outcome.name)
    print(file=sys.stderr)
    _report(outcomes)
    if arguments.list:
        arguments.list.write_text("".join(f"{o.name} {o.kind}\n" for o in outcomes))
    return int(any(outcome.kind in FAULTS for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
