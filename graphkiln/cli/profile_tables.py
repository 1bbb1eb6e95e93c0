"""A profile as tables."""

from rich.table import Table

from graphkiln.cli.output import table
from graphkiln.pipeline.measure.profile import Profile, gigaflops, task_label
from graphkiln.tasks.units import show_figure


def kernel_table(profile: Profile) -> Table:
    result = table("kernel", "tasks", "ms", "share", "GFLOP/s", title="Time by kernel")
    for each in profile.slowest_kernels():
        figures = _figures(profile, each.seconds, each.flops)
        result.add_row(each.kernels[0], str(len(each.tasks)), *figures)
    return result


def layer_table(profile: Profile, limit: int) -> Table:
    layers = profile.slowest_layers()
    title = f"Time by layer ({len(layers[:limit])} of {len(layers)})"
    result = table("source nodes", "ops", "tasks", "ms", "share", "GFLOP/s", title=title)
    for each in layers[:limit]:
        names = task_label(each.tasks[0].task), ", ".join(each.ops)
        result.add_row(*names, str(len(each.tasks)), *_figures(profile, each.seconds, each.flops))
    return result


def task_table(profile: Profile, limit: int) -> Table:
    """Return the `limit` slowest tasks, or with 0 all of them in the order that they run."""
    tasks = profile.slowest_tasks()[:limit] if limit else profile.tasks
    title = f"Time by task ({len(tasks)} of {len(profile.tasks)})"
    result = table("task", "source nodes", "kernel", "runs", "ms", "share", "GFLOP/s", title=title)
    for each in tasks:
        figures = _figures(profile, each.seconds, each.flops)
        names = task_label(each.task), each.task.kernel
        result.add_row(str(each.number), *names, str(each.executions), *figures)
    return result


def _figures(profile: Profile, seconds: float, flops: int) -> tuple[str, str, str]:
    rate = gigaflops(flops, seconds)
    share = seconds / profile.seconds if seconds else 0
    return show_figure(seconds * 1e3, 3), f"{share:.1%}", show_figure(rate, 0) if rate else ""
