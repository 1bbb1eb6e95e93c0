"""The tune stage: it times the problems that the bank does not know, and adds the winners."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphkiln.pipeline import bank
from graphkiln.pipeline.fingerprint import compiler_has_changed, kernels_fingerprint
from graphkiln.pipeline.options.parse import parse_options
from graphkiln.pipeline.request.request import Findings, Request, RunUntil
from graphkiln.pipeline.trials import Trial, Trials
from graphkiln.pipeline.tune.tuner import Choices, Race, Surveyed, Tuner
from graphkiln.store import Key, Store

_NOT_FOR_TRIALS = ("search_seconds", "search_report")


def tune(
    source: Key, request: Request, store: Store, run_until: RunUntil, trials: Trials
) -> Findings:
    """Return the records of the model's problems, old and new, and a summary."""
    options = parse_options(request.options)
    track = _Track(request, store, trials, options.search_seconds)
    model, track.snapshot = track.recall(options.tune_scope)
    known = bank.by_problem(bank.load_snapshot(track.snapshot, store), [model])
    tuner = Tuner(track, known)
    tuner.run()
    scope = kernels_fingerprint(), options.target, trials.cpu, model
    found = [bank.Record(*scope, *result) for result in tuner.results()]
    if not compiler_has_changed():
        bank.Bank(store.files).add(found)
    records = bank.merge(found, *(known.get(problem, ()) for problem in tuner.progress))
    return {
        "records": bank.encode(records).decode(),
        "problems": len(tuner.progress),
        "timed": len(found),
        "improved": len(tuner.leaders),
        "unfinished": tuner.unfinished,
        "speedup": round(tuner.speedup, 3),
    }


@dataclass
class _Track:
    """Asks for the tuner's trials."""

    request: Request
    store: Store
    trials: Trials
    seconds: float
    snapshot: Key | None = None  # What the bank knew when the tuning began.

    @property
    def has_time(self) -> bool:
        return self.trials.seconds < self.seconds

    def recall(self, scope: str) -> tuple[Key, Key | None]:
        given = {"snapshot": self.request.bank, "cpu": self.trials.cpu, "scope": scope}
        found = self._run("recall", variant=self._variant({}), **given)
        return found["model"], found["bank"]

    def survey(self, choices: Choices) -> Mapping[str, Surveyed]:
        """A choice that the user has forced is not for tuning."""
        forced = self.request.options.get("kernel_choices", {})
        problems = self._survey(choices)["problems"]
        return {key: Surveyed(**facts) for key, facts in problems.items() if key not in forced}

    def race(self, holder: Choices, others: Sequence[Choices], rounds: int) -> Sequence[Race]:
        # The bank's choices are spelt out, so that jobs whose banks differ elsewhere share trials.
        surveyed = self._survey(holder)
        chosen = {key: each.chosen for key, each in self.survey(holder).items()}
        held = {key: c for key, c in chosen.items() if c != surveyed["problems"][key]["offered"][0]}
        built = self._run("build_variant", variant=self._variant(held))
        shared = {"holder": built, "tasks": surveyed["tasks"], "rounds": rounds}
        challengers = (self._variant({**held, **choices}) for choices in others)
        races = [
            replace(self._trial("race", challenger=c, **shared), timed=True) for c in challengers
        ]
        return [Race(**result.value) for result in self.trials.run(races)]

    def _survey(self, choices: Choices) -> Any:
        return self._run("survey", variant=self._variant(choices), snapshot=self.snapshot)

    def _variant(self, choices: Choices) -> Key:
        plain = self.request.untuned
        options = {name: v for name, v in plain.options.items() if name not in _NOT_FOR_TRIALS}
        forced = {**choices, **options.get("kernel_choices", {})}
        variant = replace(plain, options=options | {"kernel_choices": forced, "search": False})
        return self.store.put(json.dumps(variant.as_argument).encode())

    def _trial(self, function: str, **arguments: Any) -> Trial:
        target = self.request.options["target"]
        return Trial(f"{__package__}.measurements:{function}", arguments, target=target)

    def _run(self, function: str, **arguments: Any) -> Any:
        return self.trials.run([self._trial(function, **arguments)])[0].value
