"""What a task is: which data it reads, which target it has, and how it writes its predictions.

A task may ask several things of the same vectors, such as one for each letter. Each is a *subtask*
with a probe of its own. Most tasks have only one, whose name is "".
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast

from torch import Tensor, nn

from backbones.base import Backbone
from backbones.text import Text
from datamodules.base import BatchOptions, ProbeDataModule
from datamodules.formats.table_files import Origin
from datamodules.treebanks.loading import Treebank, load_treebank
from datamodules.treebanks.sentences import SentenceOptions
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.data_keys import DataConfig
from lightprobe.config.plugins import load_plugins
from lightprobe.config.schema import Config
from lightprobe.outcome import Leak, Outcome, Record
from lightprobe.tasks.targets import Target
from lightprobe_core.lines import steady_files
from probes import ProbeBank

Data = TypeVar("Data", bound=ProbeDataModule)
Predictions = Mapping[str, Mapping[str, Tensor]]
"""By subtask, what the probe's `predict` gave for a test split."""
Tables = Mapping[str, Origin]
"""By split, the tables in memory that stand for a config's files."""


@dataclass(frozen=True)
class Preview:
    """A task's data, as `lightprobe check` shows it. The mappings are by split."""

    texts: Mapping[str, Sequence[Text]]
    labels: Iterable[Sequence[str]] = ()
    """For each training text, the label of each word."""
    frequencies: Counter[str] = field(default_factory=Counter)
    """Of the training labels."""
    counts: Counter[str] = field(default_factory=Counter)
    tokens: Sequence[str] | None = None
    """Where no model reads the texts, the token that each training text stands for."""
    ignores_case: bool = False
    """Whether texts that differ only in case count as the same one."""


class BaselineFit(NamedTuple):
    """What a baseline makes of one fold, for one subtask."""

    outputs: dict[str, Tensor]
    """By split, [items, size], in place of a probe's. A transfer test may be left out."""
    penalty: float | None = None


class RivalBaseline(ABC, Generic[Data]):
    """A baseline that answers each item, and so is tested as a probe is, and paired with it."""

    name: str

    @abstractmethod
    def fits(self, data: Data, penalties: Sequence[float] = ()) -> Iterator[BaselineFit]:
        """One for each subtask. A final fit is given the `penalties` that the folds chose."""


class Task(ABC, Generic[Data]):
    """The constructor reads the data. It loads no model."""

    probe_target: Target[Data]
    """An instance may refine its class's, which serves saved probes."""
    expected_counts: Sequence[str] = ()
    """Causes of skipping that are part of the task, and so deserve no warning."""
    scores_words = True
    """Whether a test counts words, of which one draw of the bootstrap may hold many."""
    pools_folds = False
    """Whether the folds' tests are scored as one test set, rather than averaged."""

    chat_template: dict[str, object] | None = None
    """As it was used, if any text was a chat."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.files: dict[str, str] = {}
        """The digest of each file read."""
        self.notes: list[str] = []

    @abstractmethod
    def prepare(self, sources: Sequence[Source]) -> Mapping[str, Sequence[Text]]:
        """Refuse what cannot run on these sources, and return the texts that they must read."""

    def preview(self, sources: Sequence[Source]) -> Preview:
        """Extracts no vector."""
        return Preview(self.prepare(sources))


class TrainedTask(Task[Data]):
    """A task that fits probes to the DataModules that its `folds` makes."""

    default_hidden = 256
    has_folds = False
    refits = False
    """Whether the probe that is saved and transferred is fitted anew, to the `final_fold`."""
    self_transfers: Sequence[str] = ()
    """The transfer tests that are the cross-validated data itself, and so share its scores."""
    held_out_sources: Sequence[str] = ()
    """Where each fold tests one source of the data, their names."""
    marks_spans = False
    """Whether labels are about marked parts of texts, which a saved probe must then be given."""
    reads_chats = False
    """Whether every training text is a chat, so that a plain one would mislead a saved probe."""

    @abstractmethod
    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[Data]:
        """One DataModule for each fold. Most tasks have just one."""

    @abstractmethod
    def records_of(self, data: Data, split: str, predictions: Predictions) -> Iterator[Record]:
        """One for each example of the test split, or of a transfer test."""

    @abstractmethod
    def leaks(self, data: Data) -> dict[str, Leak]:
        """By test split, how much of it also occurs in training."""

    def sources_of(self, data: Data, split: str) -> Sequence[str]:
        """Where there are `held_out_sources`, that of each example."""
        raise NotImplementedError

    def final_fold(self, first: Data, holds_out_dev: bool) -> Data:
        """Where the task `refits`: the first fold, with all the data to train on."""
        raise NotImplementedError

    def prepare(self, sources: Sequence[Source]) -> Mapping[str, Sequence[Text]]:
        data = next(self.folds(sources, ()))
        registry.solver_of(self.config.probe.solver).check_target(self.probe_target, data)
        return data.texts()

    def rival_baselines(self, source: Source | None) -> Sequence[RivalBaseline[Data]]:
        """Those for a cell that reads this. One that serves several cells is the same object."""
        return ()

    def further_outcomes(self, bank: ProbeBank, data: Data, fold: int) -> Sequence[Outcome]:
        """By member, what the task measures of a tested bank beyond its test splits, if any."""
        return ()

    @classmethod
    def network(cls, config: Config, inputs: int, outputs: int) -> nn.Module:
        return cls.probe_target.build_network(config, inputs, outputs, cls.default_hidden)

    def data_options(self, controls: Sequence[str]) -> BatchOptions:
        trainer = self.config.trainer
        return {
            "batch_size": trainer.batch_size,
            "min_steps": trainer.min_steps,
            "accelerator": trainer.accelerator,
            "standardise": self.config.data.standardise,
            "seed": self.config.seed,
            "controls": controls,
        }


class TreebankTask(TrainedTask[Data]):
    """What tagging and trees share: sentences, with a label for each word."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.treebank = self.read_sentences(config.data)
        self.files, self.notes = self.treebank.files, self.treebank.notes

    def read_sentences(self, data: DataConfig) -> Treebank:
        # The config's check has refused a file for each class.
        train, dev, test = cast(list[str | None], [data.train, data.dev, data.test])
        return load_treebank(
            data.name,
            train=train,
            dev=dev,
            test=test,
            transfer=cast(list[str], data.transfer),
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

    def leaks(self, data: Data) -> dict[str, Leak]:
        known = {sentence.words for sentence in self.treebank.splits["train"]}
        test = [sentence.words for sentence in self.treebank.splits["test"]]
        copied = sum(len(words) for words in test if words in known)
        return {"test": Leak(copied / sum(map(len, test)))}

    def per_sentence(self, values: Tensor, split: str) -> Sequence[Tensor]:
        """Cut `values` [words, ...] of a split into one tensor for each sentence."""
        return values.split([len(sentence.words) for sentence in self.treebank.splits[split]])


class PromptedTask(Task[ProbeDataModule]):
    """A task that asks the model itself, with no probe in between."""

    words: Sequence[str]
    counts: Counter[str]

    @abstractmethod
    def ask(self, backbone: Backbone) -> tuple[Outcome, list[Record]]:
        """The scores of a model's answers, and a record of each."""


AnyTask = TrainedTask[ProbeDataModule] | PromptedTask


def make_task(config: Config, tables: Tables | None = None) -> AnyTask:
    """Only a task that reads tables takes `tables`."""
    load_plugins(config.plugins)
    make = registry.task_of(config.task)
    with steady_files():
        return make(config, tables) if tables else make(config)
