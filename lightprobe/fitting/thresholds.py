"""The thresholds of a cross-validated table, whose dev splits have too few negatives for one."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from datamodules.base import ProbeDataModule
from lightprobe.outcome import Outcome, Point, outcomes_of
from probes import ClassifierProbe
from probes.batches import Batch, groups_of_words
from probes.metrics.folds import HeldOut, Scale, negatives_in, threshold_from
from probes.metrics.thresholds import log_odds


def held_out_scores(bank: ClassifierProbe, data: ProbeDataModule) -> list[HeldOut]:
    """By member, what one fold has to offer to the thresholds of the other fits."""
    tested = zip(_scored(bank, data.test_dataloader()), _scales(bank, data), strict=True)
    return [HeldOut(*scored, scale) for scored, scale in tested]


def add_recalls(folds: Sequence[Outcome], rate: float) -> None:
    """Score each fold of one probe at a threshold from the other folds' negatives, in place.

    If any fold has too few of those, none is scored, since the rest would be only a part of a test.
    """
    held_out = _held_out(folds)
    if not held_out:
        return
    others = [held_out[:fold] + held_out[fold + 1 :] for fold in range(len(folds))]
    found = [
        threshold_from(rest, scores.scale, rate)
        for rest, scores in zip(others, held_out, strict=True)
    ]
    thresholds = [threshold for threshold in found if threshold]
    if len(thresholds) < len(folds):
        for outcome in folds:
            outcome.training["threshold_negatives"] = min(map(negatives_in, others))
        return
    for fold, (outcome, scores, threshold) in enumerate(
        zip(folds, held_out, thresholds, strict=True)
    ):
        groups = int(scores.groups.max()) + 1
        outcome.add(*outcomes_of([scores.flagged_above(threshold)], groups, fold))
        outcome.training["threshold"], outcome.training["threshold_negatives"] = threshold


def set_final_thresholds(
    bank: ClassifierProbe, data: ProbeDataModule, folds: Sequence[Sequence[Outcome]], rate: float
) -> dict[int, Point]:
    """For a fit to all the rows, from each member's `folds`. Returns what was set, by member."""
    thresholds, settings = {}, dict[int, Point]()
    for member, scale in enumerate(_scales(bank, data)):
        held_out = _held_out(folds[member])
        settings[member] = {"threshold_negatives": negatives_in(held_out)}
        if threshold := threshold_from(held_out, scale, rate):
            thresholds[member], settings[member]["threshold"] = threshold, threshold.log_odds
    bank.thresholds = thresholds
    return settings


def _held_out(folds: Sequence[Outcome]) -> list[HeldOut]:
    return [fold.held_out for fold in folds if fold.held_out]


def _scales(bank: ClassifierProbe, data: ProbeDataModule) -> list[Scale]:
    return [Scale.of(odds) for odds, _, _ in _scored(bank, data.block(0, data.train_size))]


def _scored(bank: ClassifierProbe, batches: Iterable[Batch]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """By member, each row's log-odds, whether it is positive, and its group: all [rows]."""
    return [
        (
            torch.cat([log_odds(values)[:, 1] for values, _, _ in outputs]).cpu(),
            torch.cat([labels == 1 for _, labels, _ in outputs]).cpu(),
            torch.cat([groups_of_words(batch) for _, _, batch in outputs]).cpu(),
        )
        for outputs in bank.outputs_on(batches, bank.everyone)
    ]
