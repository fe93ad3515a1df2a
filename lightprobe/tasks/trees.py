"""The structural tasks: distances between the words of a tree, and their depths."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from datamodules.treebanks.sentences import TreeDataModule
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.outcome import Record
from lightprobe.targets.trees import Depths, Distances, Trees, edges_of
from lightprobe.tasks.base import Predictions, Preview
from lightprobe.tasks.treebank import TreebankTask


class TreeTask(TreebankTask[TreeDataModule]):
    probe_target: Trees
    expected_counts = ("unmarked_punctuation",)  # It has a warning of its own.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.probe_target = replace(self.probe_target, rank=config.probe.rank)

    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[TreeDataModule]:
        options = self.data_options(controls)
        yield TreeDataModule(self.treebank, sources, self.probe_target.measure, **options)

    def preview(self, sources: Sequence[Source]) -> Preview:
        data = next(self.folds(sources, ()))
        trees = data.trees["train"]
        labels = (
            [f"→{sentence.words[head]}" if head >= 0 else "root" for head in tree.heads]
            for sentence, tree in zip(self.treebank.splits["train"], trees, strict=True)
        )
        depths = Counter(f"depth {depth}" for tree in trees for depth in tree.depths.tolist())
        return Preview(data.texts(), labels, depths, data.counts)


class DistanceTask(TreeTask):
    probe_target = Distances()

    def records_of(
        self, data: TreeDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        links = torch.stack([predictions[""][key] for key in ("link", "link_with_punctuation")], 1)
        for (sentence, both), tree in zip(self._deal(links, split), data.trees[split], strict=True):
            gold = edges_of(tree.heads)
            content = [e for e in gold if all(sentence.upos[word] != "PUNCT" for word in e)]
            found, found_with_punctuation = map(edges_of, zip(*both.tolist(), strict=True))
            yield {
                "id": sentence.id,
                "words": sentence.words,
                "gold": gold,
                "predicted": found,
                "predicted_with_punctuation": found_with_punctuation,
                "uuas": len({*found} & {*content}) / len(content) if content else None,
                "uuas_with_punctuation": (
                    len({*found_with_punctuation} & {*gold}) / len(gold) if gold else 1.0
                ),
            }


class DepthTask(TreeTask):
    probe_target = Depths()

    def records_of(
        self, data: TreeDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        predicted = (
            (own, part.tolist()) for own, part in self._deal(predictions[""]["depth"], split)
        )
        for (sentence, depths), tree in zip(predicted, data.trees[split], strict=True):
            content = [word for word, tag in enumerate(sentence.upos) if tag != "PUNCT"]
            yield {
                "id": sentence.id,
                "words": sentence.words,
                "gold": tree.depths.tolist(),
                "predicted": [round(depth, 4) for depth in depths],
                "root_accuracy": (
                    float(tree.heads[min(content, key=depths.__getitem__)] < 0) if content else None
                ),
            }
