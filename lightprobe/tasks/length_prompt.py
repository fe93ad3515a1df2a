"""Asking a model for a word's length, with no probe in between."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torchmetrics import MetricCollection

from backbones.lightning_setup import choose_device
from backbones.text import Text
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError
from lightprobe.outcome import Baseline, Outcome
from lightprobe.tasks.base import Preview, Task
from lightprobe.tasks.baselines import constant_numbers
from lightprobe.tasks.surface import read_word_list
from probes.metrics.summed import Ratio, WeightedF1

ANSWERS = range(1, 21)


class LengthPromptTask(Task):
    headline = "f1_weighted"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        word_list, self.files = read_word_list(config.data)
        self.words = word_list.words[: config.data.limit]
        self.counts = word_list.counts.copy()
        self.counts["test_words"] = len(self.words)

    def prepare(self, sources: Sequence[Source]) -> Mapping[str, Sequence[Text]]:
        if "{word}" not in self.config.prompt or "{answer}" not in self.config.prompt:
            raise UserError("prompt must hold {word} and, where the number goes, {answer}.")
        if not hasattr(backbone := sources[0].backbone, "score_answers"):
            raise UserError(f"backbone.kind={self.config.backbone.kind} cannot answer a prompt.")
        backbone.score_answers([], [], torch.device("cpu"))  # Refuses a model with no head.
        return {}

    def preview(self, sources: Sequence[Source]) -> Preview:
        self.prepare(sources)
        lengths = [f"length {len(word)}" for word in self.words]
        texts = {"test": [Text.from_words([word]) for word in self.words]}
        return Preview(texts, ([name] for name in lengths), Counter(lengths), self.counts)

    def ask(self, backbone: Any) -> tuple[Outcome, list[dict[str, Any]]]:
        """The scores of a model's answers, and a record of each."""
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
        outcome = Outcome(baselines=constant_numbers(gold.numpy(), gold.numpy()))
        outcome.baselines.append(
            Baseline("majority", "accuracy", int(gold.bincount().max()) / len(gold))
        )
        records = [
            {"surface": word, "gold": len(word), "predicted": answer}
            for word, answer in zip(self.words, said.tolist(), strict=True)
        ]
        return outcome.add_scores(metrics, len(gold)), records
