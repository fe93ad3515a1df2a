"""Whether one token lies inside another."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datamodules.spelling.folds import Fold
from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.substrings import SubstringDataModule
from lightprobe.outcome import Baseline
from lightprobe.tasks.base import Predictions, real_labels
from lightprobe.tasks.baselines import constant_answers
from lightprobe.tasks.surface import SurfaceTask
from probes import BinaryProbe, Member


class SubstringTask(SurfaceTask):
    headline = "f1_positive"

    def fold_data(
        self, lexicon: Lexicon, fold: Fold, options: dict[str, Any]
    ) -> SubstringDataModule:
        data = self.config.data
        return SubstringDataModule(
            lexicon,
            fold,
            negatives=data.negatives,
            max_train_pairs=data.max_train_pairs,
            max_test_pairs=data.max_test_pairs,
            **options,
        )

    def outputs(self, data: Any) -> int:
        return 1

    def probe(self, members: Sequence[Member], data: Any) -> BinaryProbe:
        return BinaryProbe(members)

    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]:
        labels, weights = real_labels(data, split), data.splits[split].weights
        share = np.average(labels, weights=np.where(labels, 1, 1 if weights is None else weights))
        return constant_answers(float(share))

    def trivial_loss(self, data: Any, head: int) -> float:
        return 1

    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        """A line for each word, since there are millions of pairs."""
        test, said_yes = data.splits["test"], predictions[""]["logit"].numpy() > 0
        positive = real_labels(data, "test") == 1
        lines: list[Any] = [token | {"found": [], "missed": []} for token in self.test_tokens(data)]
        for pair in np.flatnonzero(positive):
            part = data.lexicon.tokens[test.rows[pair, 1]]
            lines[test.groups[pair]]["found" if said_yes[pair] else "missed"].append(part)
        alarms = np.bincount(test.groups, test.weights * (said_yes & ~positive), len(lines))
        for line, count in zip(lines, alarms.tolist(), strict=True):
            yield line | {"false_alarms": round(count)}
