"""Fitting a bank as often as a config's scores ask, and having each of them measure it."""

import math
from collections.abc import Sequence

from lightprobe.config import registry
from lightprobe.outcome import Outcome
from lightprobe.running.fit import Fitter, Probe
from lightprobe.scores.base import Score
from lightprobe_core.errors import UserError
from probes.effort.formulas import portion_sizes


def fit_count(fitter: Fitter) -> int:
    scores = _scores_for(fitter).values()
    portions = (
        len(portion_sizes(len(fitter.data.cuts))) if any(s.needs_portions for s in scores) else 1
    )
    return portions + sum(score.further_fits for score in scores)


def fit_and_score(fitter: Fitter, probes: Sequence[Probe]) -> Sequence[Outcome]:
    config = fitter.task.config
    scores = {name: kind(config) for name, kind in _scores_for(fitter).items()}
    callbacks = [callback for score in scores.values() for callback in score.callbacks()]
    fit = fitter.fit(probes, callbacks, any(score.needs_portions for score in scores.values()))
    for name, score in scores.items():
        measured = list(score.measure(fit))
        if len(measured) != len(probes):
            raise UserError(
                f"scores: {name} gave {len(measured)} outcomes for {len(probes)} probes."
            )
        for outcome, own in zip(fit.outcomes, measured, strict=True):
            _check(name, score, own, outcome)
            outcome.add(own)
    for outcome in fit.outcomes:
        if not all(map(math.isfinite, [*outcome.metrics.values(), *outcome.training.values()])):
            outcome.flags.add("diverged")
    return fit.outcomes


def _scores_for(fitter: Fitter) -> dict[str, type[Score]]:
    """A final fit has no test rows left to score."""
    scores = {} if fitter.earlier else registry.scores_of(fitter.task.config.scores)
    skips_effort = fitter.task.refits and fitter.fold > 0
    return {name: x for name, x in scores.items() if not (skips_effort and x.measures_effort)}


def _check(name: str, score: Score, measured: Outcome, earlier: Outcome) -> None:
    """An undeclared metric would pass for one where higher is better."""
    for metric, value in measured.metrics.items():
        if metric not in (declared.name for declared in score.metrics):
            raise UserError(f"scores: {name} gave {metric!r}, which its `metrics` do not declare.")
        if metric in earlier.metrics:
            raise UserError(f"scores: {name} gave {metric!r}, which this run has already.")
        if not isinstance(value, int | float):
            raise UserError(f"scores: {name} must give {metric!r} as a float, not {value!r}.")
