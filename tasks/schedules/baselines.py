"""Which of a channel's models each of a run's jobs is compared with."""

from collections.abc import Mapping, Sequence

from graphkiln.pipeline.request.baseline import Baseline
from graphkiln.tasks.manifest.schema import Gates
from graphkiln.tasks.records.jobs import Job, Spec
from graphkiln.tasks.schedules.drift import slowdown_left


def predecessors(old: Sequence[Job], new: Sequence[Spec]) -> Mapping[str, Job]:
    """Return by label the job that each replaces: its namesake, or one of a precision now gone."""
    labels = {spec.label for spec in new}
    namesakes = {job.spec.label: job for job in old}
    gone = {_role(job.spec): job for job in old if job.spec.label not in labels}
    found = {spec.label: namesakes.get(spec.label) or gone.get(_role(spec)) for spec in new}
    return {label: job for label, job in found.items() if job}


def baseline_for(spec: Spec, old: Job, compiler: str, gates: Gates, batch: str) -> Baseline | None:
    """Return what the compare stage needs, if any gate will read its findings."""
    limit = gates.max_slowdown if spec.measure else None
    judges_error = spec.verify and old.verified and gates.max_error_growth is not None
    if not old.artefact or (limit is None and not judges_error):
        return None
    return Baseline(
        artefact=old.artefact,
        source=old.spec.source,
        occasion=batch,
        max_slowdown=limit and slowdown_left(old, limit),
        judges_error=judges_error,
        judged_by=(compiler, old.spec.data, old.spec.metric),
    )


def target_of(spec: Spec) -> str:
    """`host` stands for another target on each machine."""
    return str(spec.options.get("target", spec.target))


def _role(spec: Spec) -> tuple[str, str, str]:
    return spec.model, spec.profile, target_of(spec)
