"""Small classical models, whose time is mostly that of getting in and out."""

import sys
from functools import partial

import graphkiln
from benchmarks import peers
from benchmarks.classical_data import CLASSICAL, make_rows
from benchmarks.report import Report, times
from benchmarks.settings import Settings
from graphkiln.pipeline.measure.timing import race
from graphkiln.pipeline.verify.compare import difference


def classical(settings: Settings, report: Report) -> None:
    """sklearn pipelines with a string column, and LightGBM, all with ZipMap."""
    if not all(path.exists() for path in CLASSICAL.values()):
        sys.exit("The classical models are missing. Run `make corpus`.")
    report.table("model", "rows", "threads", "GraphKiln µs", "ONNX Runtime µs", "speed-up", "error")
    for name, source in CLASSICAL.items():
        built = settings.compile(source, None)
        for threads in settings.threads:
            model = graphkiln.load(built, threads)
            session = peers.onnxruntime_session(source, threads)
            for rows in (1, 1000):
                table = make_rows(rows, seed=1)[0]
                feed = {port.name: table[port.name] for port in model.inputs}
                runs = {
                    "ours": partial(model.run, feed),
                    "theirs": partial(session.run, None, feed),
                }
                pairs = zip(runs["ours"]().values(), runs["theirs"](), strict=True)
                error = max(difference(got, wanted).error for got, wanted in pairs)
                ours, theirs = (t.p50 * 1e6 for t in race(runs, settings.seconds / 5).values())
                cells = f"{ours:.1f}", f"{theirs:.1f}", times(theirs / ours), f"{error:.0e}"
                report.row(name, rows, threads, *cells)
