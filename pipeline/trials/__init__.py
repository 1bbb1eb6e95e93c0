"""Trials: the heavy work of a search, in pieces that run side by side and are never repeated."""

from graphkiln.pipeline.trials.results import Suspended, Trial, TrialResult, Trials

__all__ = ["Suspended", "Trial", "TrialResult", "Trials"]
