"""A class for each word of a treebank: its tag, its relation, or a morphological feature."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torchmetrics import MetricCollection

from backbones.text import Text
from datamodules.formats.conllu import Sentence
from datamodules.treebanks.annotations import UNLABELLED, feature, features_of, relations
from datamodules.treebanks.sentences import RelationDataModule, TaggingDataModule
from datamodules.vectors.sources import Source
from lightprobe.core.errors import UserError
from lightprobe.outcome import Baseline
from lightprobe.saved_probe import SavedProbe
from lightprobe.tasks.base import Predictions, Preview
from lightprobe.tasks.baselines import majority, most_frequent_tag, seen_and_unseen
from lightprobe.tasks.treebank import TreebankTask
from probes import ClassifierProbe, Member


class TaggingTask(TreebankTask):
    """Subclass this and write `tags` to ask a question of your own about each word."""

    expected_counts: Sequence[str] = ("unlabelled_words",)

    @abstractmethod
    def tags(self, sentence: Sentence) -> Sequence[str]:
        """One label for each word. `_` leaves a word out."""

    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[Any]:
        yield TaggingDataModule(self.treebank, sources, self.tags, **self.data_options(controls))

    def preview(self, sources: Sequence[Source]) -> Preview:
        texts, data = self.prepare(sources), next(self.folds(sources, ()))
        frequencies = Counter(name for name in data.names["train"] if name != UNLABELLED)
        return Preview(
            texts, map(self.tags, self.treebank.splits["train"]), frequencies, data.counts
        )

    def outputs(self, data: Any) -> int:
        return len(data.classes)

    def probe(self, members: Sequence[Member], data: Any) -> ClassifierProbe:
        return ClassifierProbe(members)

    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]:
        return [majority(data, split), most_frequent_tag(data, split)]

    def trivial_loss(self, data: Any, head: int) -> float:
        return math.log2(len(data.classes))

    def breakdown(self, data: Any, split: str, predicted: Mapping[str, Tensor]) -> MetricCollection:
        return seen_and_unseen(data, split, predicted["label"])

    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        for sentence, ids in self.by_sentence(predictions[""]["label"]):
            gold, predicted = self.tags(sentence), [data.classes[index] for index in ids]
            right = [a == b for a, b in zip(gold, predicted, strict=True) if a != UNLABELLED]
            yield {
                "id": sentence.id,
                "words": sentence.words,
                "gold": gold,
                "predicted": predicted,
                "accuracy": sum(right) / len(right) if right else None,
            }

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> list[str]:
        return [saved.classes[index] for index in saved(vectors).argmax(-1)]


class UposTask(TaggingTask):
    expected_counts = ()

    def tags(self, sentence: Sentence) -> Sequence[str]:
        return sentence.upos


class XposTask(TaggingTask):
    expected_counts = ()

    def tags(self, sentence: Sentence) -> Sequence[str]:
        return sentence.xpos


class FeatureTask(TaggingTask):
    def tags(self, sentence: Sentence) -> Sequence[str]:
        return feature(str(self.config.data.feature))(sentence)

    def prepare(self, sources: Sequence[Source]) -> Mapping[str, Sequence[Text]]:
        bundles = {feats for sentence in self.treebank.splits["train"] for feats in sentence.feats}
        names = sorted({name for feats in bundles for name in features_of(feats)})
        if self.config.data.feature not in names:
            raise UserError(
                f"data.feature: no training word has {self.config.data.feature!r}. "
                f"The treebank's features are: {', '.join(names) or 'none'}."
            )
        return super().prepare(sources)


class RelationTask(TaggingTask):
    def tags(self, sentence: Sentence) -> Sequence[str]:
        return relations(sentence)

    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[Any]:
        yield RelationDataModule(self.treebank, sources, **self.data_options(controls))

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> Any:
        return TreebankTask.read(saved, vectors)  # A new text has no heads to pair words with.
