"""What a monitor is tested on beyond its table: ordinary texts, buried rows, and each length."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from datamodules.splitting import BACKGROUND, BURIED
from datamodules.tables.datamodule import TableDataModule
from datamodules.vectors.examples import EvaluationBatches
from lightprobe.outcome import Outcome, Row, ScoredTexts, outcomes_of
from probes import ClassifierProbe
from probes.metrics.ranking import Auroc
from probes.metrics.summed import Ratio, collect
from probes.metrics.thresholds import log_odds

LENGTH_EDGES = (1, 32, 128, 512, 2048, 8192, 10**9)


def monitor_outcomes(bank: ClassifierProbe, data: TableDataModule, fold: int) -> list[Outcome]:
    """By member. Each fold scores its own share of the background, so that none counts twice."""
    shares = {"test": np.arange(len(data.splits["test"]))}
    if BURIED in data.splits:  # A baseline from a column has no scores for these texts.
        shares |= {split: by_fold[fold] for split, by_fold in data.table.shares.items()}
    scored = {split: _scored(bank, data, split, rows) for split, rows in shares.items()}
    outcomes = [Outcome() for _ in bank.everyone]
    if BURIED in shares:
        buried_groups = data.splits[BURIED].groups
        assert buried_groups is not None
        _, groups = np.unique(buried_groups[shares[BURIED]], return_inverse=True)
        count = int(groups.max()) + 1
        texts = torch.from_numpy(groups), count + torch.arange(len(shares[BACKGROUND]))
        metrics = []
        for member, (buried, ordinary) in enumerate(
            zip(scored[BURIED], scored[BACKGROUND], strict=True)
        ):
            found: dict[str, Auroc | Ratio] = {"auroc_buried": _auroc(texts[0], buried)}
            if threshold := bank.thresholds.get(member):
                above = threshold.log_odds
                found |= {
                    "recall_buried": _flagged(texts[0], buried, above, True),
                    "false_positive_rate_buried": _flagged(texts[0], buried, above, False),
                    "false_positive_rate_background": _flagged(texts[1], ordinary, above, False),
                }
            metrics.append(collect(found))
        outcomes = outcomes_of(metrics, count + len(texts[1]), fold)
    for member, outcome in enumerate(outcomes):
        outcome.scored = {split: by_member[member] for split, by_member in scored.items()}
    return outcomes


def _scored(
    bank: ClassifierProbe, data: TableDataModule, split: str, rows: np.ndarray
) -> list[ScoredTexts]:
    """By member. `rows` are in ascending order."""
    unit, lengths = data.lengths_read(split)
    if not len(rows):  # There are more folds than held-out texts.
        nothing = ScoredTexts(torch.empty(0), torch.empty(0).bool(), torch.empty(0), unit)
        return [nothing] * len(bank.everyone)
    batches, found = EvaluationBatches(data.splits[split], rows, keep=False), []
    for outputs in bank.outputs_on(batches, bank.everyone):
        order = torch.cat([batch["ids"] for _, _, batch in outputs]).argsort()
        odds = torch.cat([log_odds(values)[:, 1] for values, _, _ in outputs]).cpu()
        is_positive = torch.cat([labels == 1 for _, labels, _ in outputs]).cpu()
        found.append(
            ScoredTexts(odds[order], is_positive[order], torch.from_numpy(lengths[rows]), unit)
        )
    return found


def _auroc(groups: Tensor, texts: ScoredTexts) -> Auroc:
    metric, ones = Auroc(), torch.ones(len(groups))
    metric.update(groups, texts.log_odds[:, None], ~texts.is_positive, ones)
    return metric


def _flagged(groups: Tensor, texts: ScoredTexts, threshold: float, of_positives: bool) -> Ratio:
    metric, chosen = Ratio(), texts.is_positive == of_positives
    metric.update(groups, chosen & (texts.log_odds > threshold), chosen)
    return metric


def flags_by_length(folds: Sequence[Outcome]) -> list[Row]:
    """Recall and false alarms for each split and range of lengths, each fold at its threshold."""
    if not all(fold.scored and "threshold" in fold.training for fold in folds):
        return []
    rows: list[Row] = []
    for split, first in folds[0].scored.items():
        parts = [(fold.scored[split], fold.training["threshold"]) for fold in folds]
        flagged = torch.cat([texts.log_odds > threshold for texts, threshold in parts])
        is_positive = torch.cat([texts.is_positive for texts, _ in parts])
        lengths = torch.cat([texts.lengths for texts, _ in parts])
        for low, high in pairwise(LENGTH_EDGES):
            within = (low <= lengths) & (lengths < high)
            if not within.any():
                continue
            positives, negatives = flagged[within & is_positive], flagged[within & ~is_positive]
            shortest, longest = int(lengths[within].min()), int(lengths[within].max())
            rows.append(
                {
                    "texts": split,
                    "length": f"{shortest:,} to {longest:,} {first.unit}",
                    "positives": len(positives),
                    "recall": _share(positives),
                    "negatives": len(negatives),
                    "false alarms": _share(negatives),
                }
            )
    return rows


def _share(flagged: Tensor) -> float | None:
    return float(flagged.double().mean()) if len(flagged) else None
