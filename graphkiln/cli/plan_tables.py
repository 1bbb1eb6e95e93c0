"""What `precision: auto` tried and chose, for a terminal."""

from rich.table import Table

from graphkiln.cli.output import out, some, table
from graphkiln.dashboard.plans import PlanPlot, layer_groups, outcome, plot_plans
from graphkiln.pipeline.request.search_report import SearchReport
from graphkiln.tasks.units import show_figure

_WIDTH, _HEIGHT = 56, 10
_NAMES_SHOWN = 3


def print_report(report: SearchReport, tolerance: float | None, every_node: bool) -> None:
    if report.plans:
        out.print(_plans(report))
        out.print(_draw(plot_plans(report, tolerance)), soft_wrap=True)
        out.print(_each_layer(report) if every_node else _layer_groups(report))


def _plans(report: SearchReport) -> Table:
    listing = table("plan", "nodes", "ms", "error", "in the proof", "")
    for number, plan in enumerate(report.plans, 1):
        errors = ("" if error is None else f"{error:.2g}" for error in (plan.error, plan.proof))
        row = plan.label, show_figure(plan.ms, 2), *errors, outcome(report, number)
        listing.add_row(str(number), *row)
    return listing


def _draw(plot: PlanPlot) -> str:
    """Write each plan's number at its place, or just to the right if that is taken."""
    rows = [[" "] * (_WIDTH + 3 * len(plot.points)) for _ in range(_HEIGHT + 1)]
    limit = round(plot.tolerance * _HEIGHT)
    rows[limit][: _WIDTH + 1] = "." * (_WIDTH + 1)
    for point in plot.points:
        row, column, text = rows[round(point.y * _HEIGHT)], round(point.x * _WIDTH), point.number
        while any(map(str.isdigit, row[max(column - 1, 0) : column + 3])):
            column += 1
        row[column : column + len(str(text))] = str(text)
    labels = {0: f"<={plot.least_error:.0e}", _HEIGHT: f"{plot.most_error:.0e}", limit: "tolerance"}
    lines = [f"{labels.get(n, ''):>9} |{''.join(row)}".rstrip() for n, row in enumerate(rows)]
    axis = (
        f"{'':>9} +{'-' * (_WIDTH + 1)}\n{'0':>12}{show_figure(plot.most_ms, 2):>{_WIDTH - 3}} ms"
    )
    return "\n".join([f"{'error':>9}", *reversed(lines), axis])


def _layer_groups(report: SearchReport) -> Table:
    listing = table("precision", "op", "nodes")
    for (precision, op), names in layer_groups(report):
        listing.add_row(precision, op, some(names, _NAMES_SHOWN))
    return listing


def _each_layer(report: SearchReport) -> Table:
    listing = table("layer", "op", "precision", "ms", "in fp32")
    for layer in report.layers:
        times = (show_figure(layer.ms.get(kind, 0), 3) for kind in (layer.precision, "fp32"))
        listing.add_row(", ".join(layer.nodes), layer.op, layer.precision, *times)
    return listing
