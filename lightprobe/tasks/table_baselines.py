"""The baselines that a table's probe must beat, other than trivial guesses and the model's own."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from datamodules.tables.datamodule import TableDataModule
from datamodules.tables.text_features import text_features
from lightprobe.store.result import COLUMN, TEXT_ONLY
from lightprobe.tasks.base import BaselineFit, RivalBaseline
from lightprobe_core.progress import progress_bars
from probes.solvers.sparse import fit_sparse

ABSENT_LOGIT = -30.0
"""Of a class that no training row has."""


class TextOnly(RivalBaseline[TableDataModule]):
    """A linear model of the texts' words and characters."""

    name = TEXT_ONLY

    def fits(self, data: TableDataModule, penalties: Sequence[float] = ()) -> Iterator[BaselineFit]:
        fits, classes = [], len(data.classes) or None
        with progress_bars() as bars:
            # The passes cannot be counted in advance, so the bar pulses and shows their number.
            bar, passes = bars.add_task("Text-only baseline: n-grams", total=None), count(1)

            def on_pass() -> None:
                bars.update(bar, description=f"Text-only baseline: pass {next(passes)}")

            splits = {split: data.table.splits[split] for split in data.splits}
            features = text_features(data.locator.as_read(splits))
            for subtask in range(len(data.subtasks)):
                train, dev = (data.real_labels(split, subtask) for split in ("train", "dev"))
                tried = [penalties[subtask]] if penalties else None
                model = fit_sparse(
                    features["train"], train, features["dev"], dev, classes, tried, on_pass
                )
                outputs = {split: model(matrix) for split, matrix in features.items()}
                fits.append(BaselineFit(outputs, model.solution.penalty))
            bars.update(bar, description="Trained the text-only baseline", total=1, completed=1)
        return iter(fits)


class OneScore(RivalBaseline[TableDataModule]):
    """A number for each row. The training rows say which way it points, and how strongly."""

    @abstractmethod
    def scores(self, data: TableDataModule) -> Mapping[str, np.ndarray]:
        """[rows], for each split that has them. A background's training rows have NaN."""

    def fits(self, data: TableDataModule, penalties: Sequence[float] = ()) -> Iterator[BaselineFit]:
        scores = {**self.scores(data)}
        known = np.isfinite(train := scores["train"])
        scores["train"] = np.where(known, train, np.median(train[known]))
        for subtask in range(len(data.subtasks)):
            labels = data.real_labels("train", subtask)
            if data.classes:
                yield BaselineFit(_logits(scores, labels, known, len(data.classes)))
            else:
                yield BaselineFit(_quantities(scores, labels))


class Column(OneScore):
    """Scores of the user's own. A transfer file that lacks the column goes without."""

    def __init__(self, column: str) -> None:
        self.column, self.name = column, COLUMN + column

    def scores(self, data: TableDataModule) -> Mapping[str, np.ndarray]:
        splits = {split: data.table.splits[split] for split in data.splits}
        scores = {
            split: np.array([dict(row.scores).get(self.column, np.nan) for row in rows])
            for split, rows in splits.items()
        }
        return {split: part for split, part in scores.items() if not np.isnan(part).all()}


def _logits(
    scores: Mapping[str, np.ndarray], labels: np.ndarray, known: np.ndarray, size: int
) -> dict[str, Tensor]:
    """By split, [rows, classes]: logistic regression on the `known` training scores' ranks.

    Ranks keep the order exactly, however far out a few scores lie, as perplexities may.
    """
    from sklearn.linear_model import LogisticRegression  # Slow to import.

    ranks = rankdata(np.concatenate([*scores.values()]))
    ranks = (ranks - ranks.mean()) / (ranks.std() or 1)
    ends = np.cumsum([len(part) for part in scores.values()])
    features = dict(zip(scores, np.split(ranks[:, None], ends[:-1]), strict=True))
    logits = {split: np.full((len(part), size), ABSENT_LOGIT) for split, part in scores.items()}
    train, labels = features["train"][known], labels[known]
    present = np.unique(labels)
    model = LogisticRegression().fit(train, labels) if len(present) > 1 else None
    for split, part in features.items():
        logits[split][:, present] = model.predict_log_proba(part) if model else 0
    return {split: torch.from_numpy(part).float() for split, part in logits.items()}


def _quantities(scores: Mapping[str, np.ndarray], labels: np.ndarray) -> dict[str, Tensor]:
    """By split, [rows, 1]: the least-squares line."""
    train = scores["train"]
    slope = np.mean((train - train.mean()) * labels) / (train.var() or 1)
    return {
        split: torch.from_numpy(labels.mean() + slope * (part - train.mean())).float()[:, None]
        for split, part in scores.items()
    }
