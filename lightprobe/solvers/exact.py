"""Logistic and ridge regression at their optimum, with the penalty chosen on dev."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_high

import probes
from lightprobe.config.schema import Config
from lightprobe.outcome import Outcome
from lightprobe.solvers.linear import LinearSolver


class Exact(LinearSolver):
    description = (
        "logistic or ridge regressions, solved to their optimum with the L2 penalty "
        "({probe.penalty}) that had the best dev loss"
    )
    keys = ("probe.penalty",)
    callback: probes.ExactFit

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        given = config.probe.penalty
        penalties = None if given == "auto" else given if isinstance(given, list) else [given]
        self.callback = probes.ExactFit(penalties)

    def follow(self, folds: Sequence[Sequence[Outcome]]) -> None:
        self.callback.settled = dict(enumerate(map(median_penalty, folds)))


def median_penalty(folds: Sequence[Outcome]) -> float:
    """Of two in the middle, the stronger."""
    return median_high(fold.training["penalty"] for fold in folds)
