"""Asking a model for a word's length, with no probe in between."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torchmetrics import MetricCollection

from backbones.base import Backbone
from backbones.devices import choose_device
from backbones.text import Text
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.outcome import Baseline, Outcome, Record, outcomes_of
from lightprobe.tasks.base import Preview, PromptedTask
from lightprobe.tasks.spelling import read_word_list
from lightprobe.tasks.targets import Quantities, constant_numbers
from lightprobe_core.errors import UserError
from probes.metrics.summed import Ratio, WeightedF1

ANSWERS = range(1, 21)


@runtime_checkable
class AnswerScorer(Protocol):
    """A backbone that can say how likely each answer to a prompt is."""

    def score_answers(
        self, prompts: Sequence[str], answers: Sequence[str], device: torch.device
    ) -> Tensor: ...


class LengthPromptTask(PromptedTask):
    probe_target = Quantities("f1_weighted")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        word_list, self.files = read_word_list(config.data)
        self.words = word_list.words[: config.data.limit]
        self.counts = word_list.counts.copy()
        self.counts["test_words"] = len(self.words)

    def prepare(self, sources: Sequence[Source]) -> Mapping[str, Sequence[Text]]:
        if "{word}" not in self.config.prompt or "{answer}" not in self.config.prompt:
            raise UserError("prompt must hold {word} and, where the number goes, {answer}.")
        if not isinstance(backbone := sources[0].backbone, AnswerScorer):
            raise UserError(f"backbone.kind={self.config.backbone.kind} cannot answer a prompt.")
        backbone.score_answers([], [], torch.device("cpu"))  # Refuses a model with no output layer.
        return {}

    def preview(self, sources: Sequence[Source]) -> Preview:
        self.prepare(sources)
        lengths = [f"length {len(word)}" for word in self.words]
        texts = {"test": [Text.from_words([word]) for word in self.words]}
        return Preview(texts, ([name] for name in lengths), Counter(lengths), self.counts)

    def ask(self, backbone: Backbone) -> tuple[Outcome, list[Record]]:
        assert isinstance(backbone, AnswerScorer)
        device = choose_device(self.config.trainer.accelerator)
        prompts = [self.config.prompt.replace("{word}", word) for word in self.words]
        scores = backbone.score_answers(prompts, [*map(str, ANSWERS)], device)
        backbone.release()
        said = torch.tensor(ANSWERS)[scores.argmax(-1).cpu()]
        gold = torch.tensor([len(word) for word in self.words])

        groups, ones = torch.arange(len(gold)), torch.ones_like(gold)
        metrics = MetricCollection(
            {"f1_weighted": WeightedF1(), "accuracy": Ratio(), "mse": Ratio()}
        )
        metrics["f1_weighted"].update(groups, said, gold)
        metrics["accuracy"].update(groups, said == gold, ones)
        metrics["mse"].update(groups, (said - gold).square(), ones)
        [outcome] = outcomes_of([metrics], len(gold))
        outcome.baselines = constant_numbers(gold.numpy(), gold.numpy())
        outcome.baselines.append(
            Baseline("majority", "accuracy", int(gold.bincount().max()) / len(gold))
        )
        return outcome, [
            {"surface": word, "gold": len(word), "predicted": answer}
            for word, answer in zip(self.words, said.tolist(), strict=True)
        ]
