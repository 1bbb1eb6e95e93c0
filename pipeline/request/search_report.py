"""What `precision: auto` measured. It is an option, so that a replay gives the same bytes."""

from pydantic import BaseModel, FiniteFloat


class TriedPlan(BaseModel, extra="forbid", frozen=True):
    nodes: dict[str, int]  # How many have each precision.
    ms: FiniteFloat  # On one thread.
    error: FiniteFloat | None = None  # On the search's rows. None if it was only timed.
    proof: FiniteFloat | None = None  # The error on the other rows, if it came to that.

    @property
    def label(self) -> str:
        return ", ".join(f"{count} {precision}" for precision, count in self.nodes.items())


class PlannedLayer(BaseModel, extra="forbid", frozen=True):
    nodes: tuple[str, ...]
    op: str
    precision: str
    ms: dict[str, FiniteFloat]  # By precision, with the light tasks just before it.


class SearchReport(BaseModel, extra="forbid", frozen=True):
    cpu: str
    notes: list[str]
    plans: list[TriedPlan]  # The first is fp32.
    chosen: int  # An index into `plans`.
    layers: list[PlannedLayer]
