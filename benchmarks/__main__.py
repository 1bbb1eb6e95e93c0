"""Measure GraphKiln beside its peers: python -m benchmarks SUITE [MODEL ...]"""

import argparse
import tempfile
from pathlib import Path

import yaml

from benchmarks import classical, latency, memory, peers, processes, small_models
from benchmarks.corpus import EVERY_MODEL
from benchmarks.report import DOCS, Report, describe_machine
from benchmarks.settings import Settings

PUBLISHED = {
    "latency": latency.latency,
    "int8": latency.int8,
    "held-out": latency.held_out,
    "held-out-int8": latency.held_out_int8,
    "shapes": latency.shapes,
    "dynamic": latency.dynamic,
    "streams": small_models.streams,
    "overhead": small_models.overhead,
    "classical": classical.classical,
    "compile": processes.compile_time,
    "startup": processes.startup,
    "memory": memory.memory,
}
SUITES = {**PUBLISHED, "bf16": latency.bf16, "bf16x3": latency.bf16x3, "profile": latency.profile}


def parse_arguments() -> argparse.Namespace:
    suites = "\n".join(f"  {name:15}{suite.__doc__}" for name, suite in SUITES.items())
    models = " ".join(EVERY_MODEL)
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{suites}\n  {'all':15}All but the last three.\n\nmodels: {models}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", choices=[*SUITES, "all"], metavar="SUITE")
    add("names", nargs="*", metavar="MODEL", help="default: the suite's own")
    add("--threads", type=int, nargs="+", default=[1, 2], metavar="N")
    add("--seconds", type=float, default=5, help="time for each comparison")
    add("--rounds", type=int, default=15, help="least turns for each contestant")
    add("--peers", nargs="+", choices=peers.installed(), default=peers.installed())
    add("--option", action="append", default=[], dest="options", metavar="KEY=VALUE")
    add("--batch", type=int, help="the size of every input's first axis")
    add("--sequence", type=int, help="the size of every input's second axis")
    add("--tasks", type=int, default=25, help="tasks that profile lists; 0 is all, in order")
    add("--iree", type=Path, metavar="VENV", help="a virtual environment with IREE, for compile")
    add("--write", action="store_true", help="put the results into docs/benchmarks.md")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - set(EVERY_MODEL):
        parser.error(f"no model {unknown.pop()!r}; choose from {', '.join(EVERY_MODEL)}")
    if arguments.write and arguments.suite not in [*PUBLISHED, "all"]:
        parser.error(f"the docs have no place for {arguments.suite}")
    pairs = (option.partition("=") for option in arguments.options)
    arguments.options = {key: yaml.safe_load(value) for key, _, value in pairs}
    return arguments


def main() -> None:
    arguments = vars(parse_arguments())
    wanted, write = arguments.pop("suite"), arguments.pop("write")
    machine = Report()
    machine.say(describe_machine(arguments["peers"]))
    if write:
        machine.write("machine")
    for name in PUBLISHED if wanted == "all" else [wanted]:
        print(f"\n{SUITES[name].__doc__}\n")
        report = Report()
        with tempfile.TemporaryDirectory(prefix="graphkiln-") as folder:
            SUITES[name](Settings(**arguments, folder=Path(folder)), report)
        if write:
            report.write(name)
        if write and name == "latency":
            from benchmarks.plot import plot_speedups  # Only this needs matplotlib.

            plot_speedups(report.speedups, DOCS / f"{name}.svg")


if __name__ == "__main__":
    main()
