"""What the tasks on a treebank share."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from datamodules.formats.conllu import Sentence
from datamodules.treebanks.loading import Treebank, load_treebank
from datamodules.treebanks.sentences import SentenceOptions
from lightprobe.config.schema import Config, DataConfig
from lightprobe.tasks.base import Data, TrainedTask


class TreebankTask(TrainedTask[Data]):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.treebank = self.read_sentences(config.data)
        self.files, self.notes = self.treebank.files, self.treebank.notes

    def read_sentences(self, data: DataConfig) -> Treebank:
        return load_treebank(
            data.name,
            train=data.train,
            dev=data.dev,
            test=data.test,
            transfer=data.transfer,
            limit=data.limit,
            seed=data.seed,
            encoding=data.encoding,
        )

    def data_options(self, controls: Sequence[str]) -> SentenceOptions:
        return {
            **super().data_options(controls),
            "spacing": self.config.backbone.spacing,
            "max_unknown": self.config.data.max_unknown,
        }

    def repeated(self, data: Data) -> float:
        known = {sentence.words for sentence in self.treebank.splits["train"]}
        test = [sentence.words for sentence in self.treebank.splits["test"]]
        return sum(len(words) for words in test if words in known) / sum(map(len, test))

    def by_sentence(self, values: Tensor) -> Iterator[tuple[Sentence, list[int]]]:
        """Deal one value per test word out to the sentences."""
        return ((sentence, part.tolist()) for sentence, part in self._deal(values, "test"))

    def _deal(self, values: Tensor, split: str) -> Iterator[tuple[Sentence, Tensor]]:
        sentences = self.treebank.splits[split]
        return zip(sentences, values.split([len(own.words) for own in sentences]), strict=True)
