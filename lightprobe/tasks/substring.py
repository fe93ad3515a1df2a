"""Whether one token lies inside another."""

from collections.abc import Iterator

import numpy as np

from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.substrings import SubstringDataModule
from datamodules.spelling.tokens import FoldOptions
from datamodules.splitting import Fold
from lightprobe.outcome import Record
from lightprobe.targets.yes_or_no import RareYes
from lightprobe.tasks.base import Predictions
from lightprobe.tasks.surface import SurfaceTask


class SubstringTask(SurfaceTask[SubstringDataModule]):
    probe_target = RareYes("f1_positive")

    def fold_data(self, lexicon: Lexicon, fold: Fold, options: FoldOptions) -> SubstringDataModule:
        data = self.config.data
        return SubstringDataModule(
            lexicon,
            fold,
            negatives=data.negatives,
            max_train_pairs=data.max_train_pairs,
            max_test_pairs=data.max_test_pairs,
            **options,
        )

    def records_of(
        self, data: SubstringDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        """A line for each word, since there are millions of pairs."""
        test, said_yes = data.splits["test"], predictions[""]["logit"].numpy() > 0
        assert test.groups is not None
        assert test.weights is not None
        positive, words = data.real_labels("test") == 1, len(data.fold["test"])
        parts: list[dict[str, list[str]]] = [{"found": [], "missed": []} for _ in range(words)]
        for pair in np.flatnonzero(positive):
            part = data.lexicon.tokens[test.rows[pair, 1]]
            parts[test.groups[pair]]["found" if said_yes[pair] else "missed"].append(part)
        alarms = np.bincount(test.groups, test.weights * (said_yes & ~positive), words).tolist()
        for (line, _), own, count in zip(self.test_tokens(data), parts, alarms, strict=True):
            yield {**line, **own, "false_alarms": round(count)}
