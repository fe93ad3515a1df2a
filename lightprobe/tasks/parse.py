"""Each word's head and its relation to it: a whole dependency tree."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch

from datamodules.treebanks.sentences import ParseDataModule
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.outcome import Record
from lightprobe.targets.parses import Parses, attachments
from lightprobe.tasks.base import Predictions, Preview
from lightprobe.tasks.treebank import TreebankTask


class ParseTask(TreebankTask[ParseDataModule]):
    probe_target = Parses()

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.probe_target = Parses(config.probe.rank)

    def folds(
        self, sources: Sequence[Source], controls: Sequence[str]
    ) -> Iterator[ParseDataModule]:
        yield ParseDataModule(self.treebank, sources, **self.data_options(controls))

    def preview(self, sources: Sequence[Source]) -> Preview:
        data = next(self.folds(sources, ()))
        train = self.treebank.splits["train"], data.trees["train"], data.relations["train"]
        labels = (
            [
                name + f"→{sentence.words[head]}" * (head >= 0)
                for head, name in zip(tree.heads, names, strict=True)
            ]
            for sentence, tree, names in zip(*train, strict=True)
        )
        frequencies = Counter(name for names in data.relations["train"] for name in names)
        return Preview(data.texts(), labels, frequencies, data.counts)

    def records_of(
        self, data: ParseDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        answers = torch.stack([predictions[""][key] for key in ("head", "relation")], 1)
        parts = self._deal(answers, split), data.trees[split], data.relations[split]
        for (sentence, both), tree, names in zip(*parts, strict=True):
            gold = [(head + 1, name) for head, name in zip(tree.heads, names, strict=True)]
            predicted = attachments(both[:, 0], both[:, 1], data.classes)
            yield {
                "id": sentence.id,
                "words": sentence.words,
                "gold": gold,
                "predicted": predicted,
                "uas": fmean(a[0] == b[0] for a, b in zip(gold, predicted, strict=True)),
                "las": fmean(a == b for a, b in zip(gold, predicted, strict=True)),
            }
