"""A class for each word of a treebank: its tag, its relation, or a morphological feature."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import SupportsIndex

from backbones.text import Text
from datamodules.formats.conllu import Sentence
from datamodules.treebanks.annotations import UNLABELLED, feature, features_of, relations
from datamodules.treebanks.sentences import RelationDataModule, TaggingDataModule
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.inference.positive import put_positive_second
from lightprobe.outcome import Record, rounded
from lightprobe.targets.base import Target
from lightprobe.targets.tags import Tags
from lightprobe.tasks.base import Predictions, Preview
from lightprobe.tasks.treebank import TreebankTask
from lightprobe_core.errors import UserError


class TaggingTask(TreebankTask[TaggingDataModule], Tags[TaggingDataModule]):
    """Subclass this and write `tags` to ask a question of your own about each word.

    It is its own target, so a subclass may override `headline`, `baselines` and the like too.
    """

    probe_target: Target[TaggingDataModule] = Tags()
    expected_counts: Sequence[str] = ("unlabelled_words",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.probe_target = self

    @abstractmethod
    def tags(self, sentence: Sentence) -> Sequence[str]:
        """One label for each word. `_` leaves a word out."""

    def folds(
        self, sources: Sequence[Source], controls: Sequence[str]
    ) -> Iterator[TaggingDataModule]:
        data = TaggingDataModule(self.treebank, sources, self.tags, **self.data_options(controls))
        put_positive_second(self.config, data)
        yield data

    def preview(self, sources: Sequence[Source]) -> Preview:
        texts, data = self.prepare(sources), next(self.folds(sources, ()))
        frequencies = Counter(name for name in data.names["train"] if name != UNLABELLED)
        return Preview(
            texts, map(self.tags, self.treebank.splits["train"]), frequencies, data.counts
        )

    def records_of(
        self, data: TaggingDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        labels, sure = predictions[""]["label"], predictions[""].get("probability")
        dealt: Iterable[tuple[Sentence, Iterable[SupportsIndex]]]
        dealt = self.by_sentence(labels) if split == "test" else self._deal(labels, split)
        # A subclass's own probe may give no probabilities.
        chances = iter(() if sure is None else self._deal(sure, split))
        for sentence, ids in dealt:
            probability = next((rounded(part) for _, part in chances), None)
            gold, predicted = self.tags(sentence), [data.classes[index] for index in ids]
            right = [a == b for a, b in zip(gold, predicted, strict=True) if a != UNLABELLED]
            yield {
                "id": sentence.id,
                "words": sentence.words,
                "gold": gold,
                "predicted": predicted,
                "probability": probability,
                "accuracy": sum(right) / len(right) if right else None,
            }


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

    def folds(
        self, sources: Sequence[Source], controls: Sequence[str]
    ) -> Iterator[TaggingDataModule]:
        data = RelationDataModule(self.treebank, sources, **self.data_options(controls))
        put_positive_second(self.config, data)
        yield data
