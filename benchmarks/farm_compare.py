"""Compare the farm's throughput with another checkout's: python -m benchmarks.farm_compare OTHER

Each builds 200 small models on two slots, with the Redis settings of its own docker-compose.yml.
They take turns, so that both meet the same noise.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.farm_rig import open_rig, warm_store
from benchmarks.report import describe_machine


def build_batch(checkout: Path, folder: Path, seeds: range, like: Path | None = None) -> float:
    """Return the seconds that `submit --wait` takes, starting from a copy of the store `like`."""
    if like:
        warm_store(folder / "store", like)
    with open_rig(folder, "--appendfsync", _sync_policy(checkout)) as rig:
        rig.settings |= {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}
        manifest = rig.manifest(seeds)
        rig.start_worker("-c", "2")
        started = time.perf_counter()
        status = rig.run("submit", manifest, "--wait")
        assert status["state"] == "succeeded" and not status["counts"]["cached"], status["failures"]
        return time.perf_counter() - started


def _sync_policy(checkout: Path) -> str:
    services = yaml.safe_load((checkout / "docker-compose.yml").read_text())["services"]
    _, *words = services["redis"]["command"]
    options = dict(zip(words[::2], words[1::2], strict=True))
    return str(options.get("--appendfsync", "everysec"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    checkouts = {"this": Path(__file__).parents[1], "other": arguments.other.resolve()}
    times: dict[str, list[float]] = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as scratch:
        for name, checkout in checkouts.items():  # Each compiles its own kernel library.
            build_batch(checkout, Path(scratch, name), range(10**6, 10**6 + 2))
        for turn in range(arguments.rounds):
            for name in sorted(checkouts, reverse=bool(turn % 2)):
                folder, warm = Path(scratch, f"{name}{turn}"), Path(scratch, name, "store")
                seconds = build_batch(checkouts[name], folder, range(arguments.jobs), warm)
                times[name].append(seconds)
    rates = {name: arguments.jobs / statistics.median(times[name]) for name in checkouts}
    for name, checkout in checkouts.items():
        each = ", ".join(f"{seconds:.1f}" for seconds in times[name])
        print(f"{checkout}: {rates[name]:.1f} jobs a second ({each} s)")
    print(f"This checkout has {rates['this'] / rates['other']:.2f}x the other's throughput.")
    print(describe_machine(["celery"]))


if __name__ == "__main__":
    main()
