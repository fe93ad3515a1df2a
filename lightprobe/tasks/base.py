"""What a task is: its data, its probe, its baselines and the form of its predictions."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torchmetrics import MetricCollection

from backbones.text import Text
from datamodules.base import ProbeDataModule
from datamodules.vectors.sources import Source
from lightprobe.building.networks import make_network
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError
from lightprobe.outcome import Baseline
from probes.modules.bank import ProbeBank
from probes.parts import Member

if TYPE_CHECKING:
    from lightprobe.saved_probe import SavedProbe

Predictions = Mapping[str, Mapping[str, Tensor]]
"""By head, what the probe's `predict` gave for the test split."""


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


class Task(ABC):
    """The constructor reads the data. It loads no model."""

    headline = "accuracy"
    """The metric that leads the results, and that warnings and controls are judged by."""
    expected_counts: Sequence[str] = ()
    """Causes of skipping that are part of the task, and so deserve no warning."""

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

    def head_groups(self, heads: Sequence[str]) -> dict[str, list[str]]:
        """Sets of heads whose mean headline is reported too."""
        return {}


class TrainedTask(Task):
    """A task that fits probes. `data` is always one of the DataModules that `folds` made."""

    default_hidden = 256
    marks_spans = False
    """Whether labels are about marked parts of texts, which a saved probe must then be given."""

    @abstractmethod
    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[Any]:
        """One `ProbeDataModule` for each fold. Most tasks have just one."""

    @abstractmethod
    def outputs(self, data: Any) -> int:
        """The size of the network's output."""

    @abstractmethod
    def probe(self, members: Sequence[Member], data: Any) -> ProbeBank: ...

    @abstractmethod
    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]: ...

    @abstractmethod
    def trivial_loss(self, data: Any, head: int) -> float:
        """The test loss of a guess that ignores the vectors."""

    @abstractmethod
    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        """One line of `predictions.jsonl` for each test example."""

    @abstractmethod
    def repeated(self, data: Any) -> float:
        """The share of the test split that also occurs in training."""

    def prepare(self, sources: Sequence[Source]) -> Mapping[str, Sequence[Text]]:
        return next(self.folds(sources, ())).texts()

    def readout(self, data: Any, source: int) -> nn.Linear | None:
        """A fixed last layer, which the trained network feeds."""
        return None

    def breakdown(
        self, data: Any, split: str, predicted: Mapping[str, Tensor]
    ) -> MetricCollection | None:
        """Further scores, on one test split, of a probe on the real labels."""
        return None

    @classmethod
    def network(cls, config: Config, inputs: int, outputs: int) -> nn.Module:
        return make_network(config.probe, inputs, outputs, config.seed, cls.default_hidden)

    @classmethod
    def read(cls, saved: "SavedProbe", vectors: Tensor) -> Any:
        """A saved probe's answer for one new text, whose words have `vectors` [words, dim]."""
        raise UserError(
            f"A {saved.config.task} probe needs more than a text. Call it on vectors instead."
        )

    def data_options(self, controls: Sequence[str]) -> dict[str, Any]:
        """The arguments that every `ProbeDataModule` takes."""
        trainer = self.config.trainer
        return {
            "batch_size": trainer.batch_size,
            "min_steps": trainer.min_steps,
            "accelerator": trainer.accelerator,
            "standardise": self.config.data.standardise,
            "seed": self.config.seed,
            "controls": controls,
        }


def real_labels(data: ProbeDataModule, split: str, head: int = 0) -> Any:
    """[items], as a numpy array."""
    return data.splits[split].labels[data.label_set(head)]
