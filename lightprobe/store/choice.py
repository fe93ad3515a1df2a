"""The choice of a layer: which is saved, which are tied with it, and what score to report.

Every view takes its best layer from here. docs/methods.md gives the rules.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Self

import numpy as np

from datamodules.splitting import TRANSFER
from lightprobe.store.definitions import Definitions
from lightprobe.store.evidence import warnings_on_score
from lightprobe.store.files import load_resamples
from lightprobe.store.result import (
    Difference,
    Nested,
    Result,
    Scores,
    TestScores,
    describe_place,
)
from lightprobe_core.errors import UserError
from probes.metrics.intervals import SHARES, Z, least_error, score_difference, score_interval

if TYPE_CHECKING:
    import pandas as pd

OWN_TEST = "test"
STANDING = ["standing", "tie_break"]
"""The columns by which `best_first` sorts."""
MIN_GROUPS_IN_A_FOLD = 5
"""The resamples of a smaller fold show too little spread."""
CHOICE_STRETCH = 1.15
"""Resampling a fold's test rows leaves its choice of layer fixed, and so misses some spread."""
OF_SOME_ROWS = ("recall", "false_positive_rate", "accuracy_")
"""These begin the names of shares that count only some of a fold's rows, such as its positives."""


def folds_key(rival: str | None) -> str:
    """In a cell's resamples: the headline's in each fold, of the probe or of one of its rivals."""
    return f"folds:{rival or ''}"


def other_test_key(test: str) -> str:
    """In a cell's resamples: the headline's on a further test. A file's name may be no UTF-8."""
    return test.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class Scored:
    """A cell's results, and its resamples by name."""

    results: Result
    resamples: Mapping[str, np.ndarray]

    @classmethod
    def stored(cls, results: Result, folder: Path) -> Self:
        """It has no resamples if their file is damaged, or was left behind in a copy."""
        with suppress(UserError):
            return cls(results, load_resamples(folder))
        return cls(results, {})

    @property
    def seed(self) -> tuple[int, int | None]:
        return self.results.config.seed, self.results.config.backbone.init_seed

    def scores(self, test: str) -> TestScores:
        return self.results if test == OWN_TEST else self.results.other_tests[test]

    def score(self, test: str = OWN_TEST) -> float:
        """The headline."""
        return self.scores(test).metrics[self.results.headline]

    def resampled(self, test: str = OWN_TEST) -> np.ndarray | None:
        """The headline's, [resamples]."""
        key = self.results.headline if test == OWN_TEST else other_test_key(test)
        return self.resamples.get(key)


Candidate = Sequence[Scored]
"""One layer, head or setting: a cell for each seed."""


@dataclass(frozen=True)
class Choice:
    saved: Candidate
    tied: Sequence[Candidate]
    """Those that the test cannot tell from `saved`, which is among them."""
    nested: Candidate = ()
    """`saved`, with the test scores that arise if each fold chooses its own layer. It is empty
    without folds, or with nothing to choose from."""

    @property
    def is_led_by_nested(self) -> bool:
        return bool(self.nested) and self.saved[0].results.is_sound

    @property
    def reported(self) -> Candidate:
        return self.nested if self.is_led_by_nested else self.saved

    def range_on(self, test: str) -> tuple[float, float]:
        """The lowest and highest headline among the tied."""
        scores = [fmean(cell.score(test) for cell in candidate) for candidate in self.tied]
        return min(scores), max(scores)

    def has(self, test: str) -> bool:
        """Whether all the tied have the headline on one of their further tests."""
        return all(
            test in result.other_tests and result.headline in result.other_tests[test].metrics
            for candidate in self.tied
            for result in (cell.results for cell in candidate)
        )


def choose(candidates: Sequence[Candidate]) -> Choice:
    """Of candidates that stand alike, the first is saved."""
    saved = min(candidates, key=standing_of)
    tied = [other for other in candidates if other is saved or _is_tied(saved, other)]
    cells = [cell for candidate in candidates for cell in candidate]
    nested = [_nested(one, [cell for cell in cells if cell.seed == one.seed]) for one in saved]
    return Choice(saved, tied, [*filter(None, nested)] if all(nested) else ())


def as_reported(cells: Iterable[Result], choices: Iterable[Choice]) -> list[Result]:
    """Each cell's results, with the nested scores in place of a saved cell's own."""
    led = {
        id(saved.results): shown.results
        for choice in choices
        for saved, shown in zip(choice.saved, choice.reported, strict=True)
    }
    return [led.get(id(results), results) for results in cells]


def tied_places(choice: Choice) -> str:
    """Such as "3 to 5, 9", or with heads "layer 3, head 1; layer 4, head 0"."""
    cells = [candidate[0].results for candidate in choice.tied]
    if any(describe_place(cell) != f"layer {cell.provenance.layer}" for cell in cells):
        return "; ".join(dict.fromkeys(map(describe_place, cells)))
    layers = {layer for cell in cells if isinstance(layer := cell.provenance.layer, int)}
    runs = groupby(enumerate(sorted(layers)), key=lambda pair: pair[1] - pair[0])
    spans = [[layer for _, layer in run] for _, run in runs]
    return ", ".join(
        f"{span[0]} to {span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans
    )


def transfers_of(choice: Choice) -> list[str]:
    """Those with the headline, apart from the training file."""
    saved = choice.saved[0].results
    tests = (test for test in saved.other_tests if test.startswith(TRANSFER))
    return [test for test in tests if not saved.is_training_file(test) and choice.has(test)]


def is_chosen_over_folds(results: Result) -> bool:
    """As a cross-validated table is, whose dev splits are too small. Others choose by dev loss."""
    return results.is_table and bool(results.folds) and results.is_sound


def standing(results: Result) -> tuple[float, float]:
    """Lower is better, and the second breaks a tie."""
    dev_loss = results.training.get("dev_loss", 0)  # A prompt trains nothing.
    if not is_chosen_over_folds(results):
        return dev_loss, 0
    return -sign_of(results) * results.score, results.metrics.get("log_loss", dev_loss)


def standing_of(candidate: Candidate) -> tuple[float, ...]:
    means = np.mean([standing(cell.results) for cell in candidate], axis=0)
    return tuple(means.round(12))  # Sums in another order must not break a tie.


def best_first(rows: "pd.DataFrame") -> "pd.DataFrame":
    """Rows with the columns `STANDING` and `is_random`. Trained models come before random ones."""
    order = rows[["is_random", *STANDING]].astype(float).round(12).to_numpy()
    return rows.iloc[np.lexsort(order.T[::-1])]


def sign_of(results: Result) -> int:
    """Times this, the higher of two headlines is the better."""
    return Definitions.stored_in(results).metric(results.headline).sign


def _is_tied(saved: Candidate, other: Candidate) -> bool:
    """Whether `other` falls short by at most one paired standard error."""
    pairs = [(a, b) for a in saved for b in other if a.seed == b.seed and _share_a_test(a, b)]
    if not pairs:
        return False
    gap = sign_of(saved[0].results) * fmean(a.score() - b.score() for a, b in pairs)
    return gap <= fmean(_paired_error(a, b) for a, b in pairs)


def _share_a_test(first: Scored, second: Scored) -> bool:
    return first.results.provenance.test_set == second.results.provenance.test_set


def _paired_error(first: Scored, second: Scored) -> float:
    name, ours, theirs = first.results.headline, first.resampled(), second.resampled()
    if ours is None or theirs is None:  # The error of one score stands in.
        low, high = first.results.intervals.get(name, (0, 0))
        return (high - low) / (2 * Z)
    units = first.results.units.get(name, math.inf)
    return max(float(np.std(ours - theirs, ddof=1)), least_error(name, units))


def _nested(saved: Scored, cells: Sequence[Scored]) -> Scored | None:
    """Each fold is tested at the cell that it chooses without its test rows."""
    folds = saved.results.folds
    if len(cells) < 2 or not folds or not all(_share_a_test(saved, cell) for cell in cells):
        return None
    if not all("dev_loss" in fold.training for cell in cells for fold in cell.results.folds):
        return None
    return _FoldChoices(saved, [_chosen_in(fold, cells) for fold in range(len(folds))]).nested()


def _chosen_in(fold: int, cells: Sequence[Scored]) -> Scored:
    """By the left-out loss if all have one. Dev loss decides among the settings of one layer."""
    fits = [cell.results.folds[fold].training for cell in cells]
    name = "left_out_loss" if all("left_out_loss" in fit for fit in fits) else "dev_loss"
    losses = [(round(fit[name], 9), fit["dev_loss"]) for fit in fits]
    return cells[losses.index(min(losses))]


@dataclass(frozen=True)
class _FoldChoices:
    """A `rival` is a control or a rival baseline, and None is the probe itself."""

    saved: Scored
    chosen: Sequence[Scored]
    """For each fold."""

    def nested(self) -> Scored:
        result, name = deepcopy(self.saved.results), self.saved.results.headline
        result.folds = [cell.results.folds[fold] for fold, cell in enumerate(self.chosen)]
        result.nested = Nested(
            layers=[cell.results.provenance.layer for cell in self.chosen],
            saved_metrics=dict(result.metrics),
        )
        for metric in result.spread.keys() & result.intervals.keys():
            result.spread[metric] = stdev(fold.metrics[metric] for fold in result.folds)
        resampled = self._rescore(result, None)
        for rival, scores in result.rivals.items():
            theirs = self._rescore(scores, rival)
            if not (before := scores.difference):
                continue
            gap = result.score - scores.metrics[name]
            if resampled is None or theirs is None:
                ends = [end + gap - before.value for end in before.interval]
                scores.difference = Difference(value=gap, interval=ends, p=None)
            else:
                paired = score_difference(
                    name, gap, resampled, theirs, result.units[name], cross_validated=True
                )
                scores.difference = Difference(**paired._asdict())
        keys = [name]
        for test, repeated in result.other_tests.items():
            if repeated.intervals == self.saved.results.intervals:  # The training file itself.
                repeated.update({key: result[key] for key in repeated})
                keys.append(other_test_key(test))
        for fold, cell in zip(result.folds, self.chosen, strict=True):
            if source := fold.test:
                result.other_tests[source] = cell.results.other_tests[source]
                result.warnings = [other for other in result.warnings if other.test != source]
                result.warnings += [one for one in cell.results.warnings if one.test == source]
        result.warnings = warnings_on_score(result)
        if resampled is None and (of_saved := self.saved.resampled()) is not None:
            resampled = of_saved + result.score - self.saved.score()
        headline = {} if resampled is None else dict.fromkeys(keys, resampled)
        return Scored(result, {**self.saved.resamples, **headline})

    def _rescore(self, scores: Scores, rival: str | None) -> np.ndarray | None:
        """Make a copy of the saved cell's test scores nested. Returns the headline's resamples.

        The headline's interval comes from each fold's resamples at its chosen layer, where
        `_spread` can give them. Other intervals are the saved cell's, moved with their scores.
        """
        for metric, ends in scores.intervals.items():
            shifted = np.array([scores.metrics[metric], *ends]) + self._shift(metric, rival)
            if SHARES.fullmatch(metric):
                shifted = shifted.clip(0, 1)
            scores.metrics[metric], *scores.intervals[metric] = shifted.tolist()
        name = self.saved.results.headline
        if name not in scores.intervals or (spread := self._spread(rival)) is None:
            return None
        resampled = scores.metrics[name] + spread
        scores.intervals[name] = score_interval(
            name, scores.metrics[name], resampled, scores.units, cross_validated=True
        )
        return resampled

    def _shift(self, metric: str, rival: str | None) -> float:
        """The nested score less the saved cell's. Exact for a score that is a mean over folds."""
        gaps, weights = [], []
        for fold, cell in enumerate(self.chosen):
            ours = _of_fold(cell, fold, rival).get(metric)
            theirs = _of_fold(self.saved, fold, rival).get(metric)
            if ours is not None and theirs is not None:
                gaps.append(ours - theirs)
                weights.append(self._weight(fold, metric))
        return fmean(gaps, weights) if gaps else 0

    def _spread(self, rival: str | None) -> np.ndarray | None:
        """How far each resample moves the nested headline, [resamples], if the folds can say."""
        name, moves, weights = self.saved.results.headline, [], []
        for fold, cell in enumerate(self.chosen):
            if (value := _of_fold(cell, fold, rival).get(name)) is None:
                continue
            groups, stored = self._groups(fold), cell.resamples.get(folds_key(rival))
            if stored is None or groups < MIN_GROUPS_IN_A_FOLD:
                return None
            moves.append((stored[fold] - value) * math.sqrt(groups / (groups - 1)))
            weights.append(self._weight(fold, name))
        return CHOICE_STRETCH * np.average(moves, axis=0, weights=weights) if moves else None

    def _groups(self, fold: int) -> int:
        return max(self.saved.results.folds[fold].units.values(), default=1)

    def _weight(self, fold: int, metric: str) -> int:
        """As when a cell's own folds are joined."""
        if not self.saved.results.is_table:
            return 1
        scores = self.saved.results.folds[fold]
        if metric.startswith(OF_SOME_ROWS) and metric in scores.units:
            return scores.units[metric]
        return scores.rows if scores.rows and metric != "auroc" else self._groups(fold)


def _of_fold(cell: Scored, fold: int, rival: str | None) -> Mapping[str, float]:
    """A fold's metrics, each in the form whose mean over the folds is the whole test's."""
    scores = cell.results.folds[fold]
    metrics = dict(scores.rivals.get(rival, {}) if rival else scores.metrics)
    if (r2 := scores.r2_in_whole.get(rival or "")) is not None:
        metrics["r2"] = r2
    if "selectivity" in cell.results.metrics and "word_type" in scores.rivals:
        metrics["selectivity"] = metrics["accuracy"] - scores.rivals["word_type"]["accuracy"]
    return metrics
