"""A class for each word: a treebank's tags, relations or features, or the user's own tags."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MetricCollection

from backbones.text import Text
from datamodules.formats.conllu import Sentence
from datamodules.splitting import TRANSFER
from datamodules.treebanks.annotations import (
    UNLABELLED,
    feature,
    features_of,
    marks_spans,
    relations,
    spans_of,
)
from datamodules.treebanks.loading import Treebank
from datamodules.treebanks.sentences import RelationDataModule, SentenceOptions, TaggingDataModule
from datamodules.treebanks.tagged import TaggedSentence, load_tagged
from datamodules.vectors.sources import Source
from lightprobe.config.data_keys import DataConfig
from lightprobe.config.schema import Config
from lightprobe.inference.from_config import put_positive_second
from lightprobe.outcome import Baseline, Record, rounded
from lightprobe.tasks.base import Predictions, Preview, Tables, TreebankTask
from lightprobe.tasks.targets import Tags, Target, looked_up
from lightprobe_core.errors import UserError
from probes.metrics.summed import Ratio


class TaggingTask(TreebankTask[TaggingDataModule]):
    """Subclass this and write `tags` to ask a question of your own about each word."""

    probe_target: Target[TaggingDataModule] = Tags()
    expected_counts: Sequence[str] = ("unlabelled_words",)

    @abstractmethod
    def tags(self, sentence: Sentence) -> Sequence[str]:
        """One label for each word. `_` leaves a word out."""

    def folds(
        self, sources: Sequence[Source], controls: Sequence[str]
    ) -> Iterator[TaggingDataModule]:
        data = self.make_data(sources, self.data_options(controls))
        put_positive_second(self.config, data)
        yield data

    def make_data(self, sources: Sequence[Source], options: SentenceOptions) -> TaggingDataModule:
        return TaggingDataModule(self.treebank, sources, self.tags, **options)

    def preview(self, sources: Sequence[Source]) -> Preview:
        texts, data = self.prepare(sources), next(self.folds(sources, ()))
        frequencies = Counter(name for name in data.names["train"] if name != UNLABELLED)
        return Preview(
            texts, map(self.tags, self.treebank.splits["train"]), frequencies, data.counts
        )

    def records_of(
        self, data: TaggingDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        sentences = self.treebank.splits[split]
        labels = self.per_sentence(predictions[""]["label"], split)
        probabilities = self.per_sentence(predictions[""]["probability"], split)
        for sentence, label, probability in zip(sentences, labels, probabilities, strict=True):
            gold = self.tags(sentence)
            predicted = [data.classes[index] for index in label.tolist()]
            right = [a == b for a, b in zip(gold, predicted, strict=True) if a != UNLABELLED]
            yield {
                "id": sentence.id,
                "words": sentence.words,
                "gold": gold,
                "predicted": predicted,
                "probability": rounded(probability),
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

    def make_data(self, sources: Sequence[Source], options: SentenceOptions) -> TaggingDataModule:
        return RelationDataModule(self.treebank, sources, **options)


class SpanTags(Tags[TaggingDataModule]):
    """Where the classes are BIO tags, whole spans are scored too, and their F1 leads."""

    def best_headline(self, classes: Sequence[str]) -> str:
        return "span_f1" if marks_spans(classes) else super().best_headline(classes)

    def baselines(self, data: TaggingDataModule, subtask: int, split: str) -> list[Baseline]:
        found = super().baselines(data, subtask, split)
        if marks_spans(data.classes):
            guesses = looked_up(data, subtask, split)
            right, answered, gold = _span_counts(data, split, guesses).sum(1)
            f1 = 2 * right / max(answered + gold, 1)
            found.append(Baseline("most_frequent_tag_f1", "span_f1", float(f1)))
        return found

    def breakdown(
        self, data: TaggingDataModule, split: str, predicted: Mapping[str, Tensor]
    ) -> MetricCollection | None:
        metrics = super().breakdown(data, split, predicted)
        if metrics is not None and marks_spans(data.classes):
            right, answered, gold = torch.from_numpy(
                _span_counts(data, split, predicted["label"].numpy())
            )
            for name, chances in {
                "span_f1": (answered + gold) / 2,
                "span_precision": answered,
                "span_recall": gold,
            }.items():
                (metric := Ratio()).update(torch.arange(len(right)), right, chances)
                metrics.add_metrics({name: metric})
        return metrics


class TagTask(TaggingTask):
    """The user's own tag for each word, from a table or a file of columns."""

    probe_target = SpanTags()
    expected_counts = ()

    def __init__(self, config: Config, tables: Tables | None = None) -> None:
        self.tables = tables or {}
        super().__init__(config)

    def read_sentences(self, data: DataConfig) -> Treebank:
        return load_tagged(
            self.tables.get("train", data.train),
            self.tables.get("dev", data.dev),
            self.tables.get("test", data.test),
            transfer=[self.tables.get(f"{TRANSFER}{files}", files) for files in data.transfer],
            text_column=data.text_column,
            label_column=data.label_column,
            limit=data.limit,
            seed=data.seed,
            encoding=data.encoding,
        )

    def tags(self, sentence: Sentence) -> Sequence[str]:
        return cast(TaggedSentence, sentence).tags


def _span_counts(data: TaggingDataModule, split: str, labels: np.ndarray) -> np.ndarray:
    """[3, sentences] from [words]: the spans that are right, answered and gold.

    Gold spans come from the tags' names, so that one of a type which training lacks is a miss.
    """
    names, answers, counts = data.names[split], labels.tolist(), []
    for start, stop in data.splits[split].ranges.tolist():
        scored = [word for word in range(start, stop) if names[word] != UNLABELLED]
        gold = spans_of([names[word] for word in scored])
        answered = spans_of([data.classes[answers[word]] for word in scored])
        counts.append((len(gold & answered), len(answered), len(gold)))
    return np.array(counts).T
