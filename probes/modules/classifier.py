"""Probes that choose among classes, or answer yes or no."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics import MetricCollection

from probes.batches import Batch, Code, Losses, Output, groups_of_words
from probes.codes import BITS_PER_NAT, class_prior_bits
from probes.metrics.ranking import Auroc, best_f1_threshold
from probes.metrics.summed import BinaryScores, MacroF1, Ratio, collect
from probes.metrics.thresholds import Threshold, log_odds, threshold_at
from probes.modules.bank import Predictions, ProbeBank

MAX_RANKED_CLASSES = 32
"""With more there is no `auroc` and no `probabilities`, whose costs grow with every class."""


class ClassifierProbe(ProbeBank):
    """Softmax classifiers. The loss is cross-entropy in bits per word.

    Networks map [words, dim] to [words, classes]. A negative label means no target. A label past
    the last class is one that training never saw: it is an error, and costs log2(classes) bits.
    """

    skips_negative_labels = True
    thresholds: Mapping[int, Threshold] = {}
    """By member, what `set_thresholds` found."""

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        scored = labels >= 0
        return Losses((class_bits(outputs, labels) * scored).sum(-1), scored.sum(-1))

    def code(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code:
        total, count = self.losses(outputs[None].double(), labels[None], batch)
        return Code(total, count[0].double() * math.log2(outputs.shape[-1]))

    def prior(self, labels: Tensor, lengths: Tensor, size: int) -> Tensor:
        counts = labels[labels >= 0].bincount(minlength=size)
        return class_prior_bits(counts[:size]) + int(counts[size:].sum()) * math.log2(size)

    def set_thresholds(
        self, batches: Iterable[Batch], rate: float, *, in_sample: bool = False
    ) -> dict[int, int]:
        """Set each member's threshold on class 1's log-odds, so tests give `recall_at_fpr`.

        It comes from the batches' negatives, the words of any other class, by `threshold_at`. A
        member gets none unless there are two classes and it has enough negatives for the rate.
        Returns how many each member has.
        """
        if not 0 <= rate < 1:
            raise ValueError(f"A false-positive rate is at least 0 and under 1, not {rate}.")
        parts: dict[int, list[Tensor]] = {}
        with self._evaluating(batches) as moved:
            for index, (outputs, labels, _) in self._each_output(moved, self.everyone):
                if outputs.shape[-1] == 2:
                    is_negative = (labels >= 0) & (labels != 1)
                    parts.setdefault(index, []).append(log_odds(outputs[is_negative])[:, 1])
        negatives = {index: torch.cat(scores) for index, scores in parts.items()}
        self.thresholds = {
            index: threshold
            for index, scores in negatives.items()
            if (threshold := threshold_at(scores, rate, in_sample=in_sample))
        }
        return {index: len(scores) for index, scores in negatives.items()}

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.thresholds = {}  # They held for the old weights.

    def make_metrics(self) -> MetricCollection:
        return collect(
            {
                "accuracy": Ratio(),
                "auroc": Auroc(),
                "f1_macro": MacroF1(),
                "false_positive_rate": Ratio(),
                "log_loss": Ratio(),
                "recall_at_fpr": Ratio(),
            }
        )

    def predict(self, outputs: Tensor, batch: Batch) -> Predictions:
        probabilities = outputs.softmax(-1)
        answers = {"label": outputs.argmax(-1), "probability": probabilities.amax(-1)}
        if outputs.shape[-1] <= MAX_RANKED_CLASSES:
            answers["probabilities"] = probabilities
        return answers

    def score(self, member: int, output: Output, metrics: MetricCollection) -> Predictions:
        outputs, labels, batch = output
        answers, scored = self.predict(outputs, batch), labels >= 0
        groups, gold = groups_of_words(batch)[scored.cpu()], labels[scored]
        logits, chosen, ones = outputs[scored], answers["label"][scored], torch.ones_like(gold)
        metrics["accuracy"].update(groups, chosen == gold, ones)
        metrics["f1_macro"].update(groups, chosen, gold)
        metrics["log_loss"].update(groups, class_bits(outputs[None], labels[None])[0, scored], ones)
        if outputs.shape[-1] <= MAX_RANKED_CLASSES:
            odds = log_odds(logits)
            metrics["auroc"].update(groups, odds, gold, ones)
            if member in self.thresholds:
                yes = odds[:, 1] > self.thresholds[member].log_odds
                metrics["recall_at_fpr"].update(groups, yes & (gold == 1), gold == 1)
                metrics["false_positive_rate"].update(groups, yes & (gold != 1), gold != 1)
        return answers


def class_bits(outputs: Tensor, labels: Tensor) -> Tensor:
    """[members, words, classes] and [members, words] to each word's bits, [members, words]."""
    classes = outputs.shape[-1]
    nats = functional.cross_entropy(outputs.mT, labels.clamp(0, classes - 1), reduction="none")
    return torch.where(labels < classes, nats * BITS_PER_NAT, math.log2(classes))


class BinaryProbe(ProbeBank):
    """Yes-or-no classifiers. The loss is cross-entropy in bits per example.

    Networks map [words, dim] to one logit, [words, 1]. Labels are 1, 0, or negative for no target.
    Where a test's negatives are a sample, its batches' `weights` say how many each stands for.
    """

    skips_negative_labels = True
    thresholds: Mapping[int, float] = {}
    """By member, the logit that `tune_thresholds` found."""

    def tune_thresholds(self, batches: Iterable[Batch]) -> None:
        """Set each member's threshold to the batches' best for F1, so tests give `f1_tuned`.

        A member gets none unless it has some positives, and all its logits are finite.
        """
        answers: list[list[tuple[Tensor, ...]]] = [[] for _ in self.members]
        with self._evaluating(batches) as moved:
            for index, output in self._each_output(moved, self.everyone):
                answers[index].append(_scored_answers(output)[1:])
        joined = (
            [torch.cat(field).cpu() for field in zip(*parts, strict=True)] for parts in answers
        )
        self.thresholds = {
            index: best_f1_threshold(logits, truths, weights)
            for index, (logits, truths, weights) in enumerate(joined)
            if truths.any() and logits.isfinite().all()
        }

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.thresholds = {}  # They held for the old weights.

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        scored, nats = labels >= 0, _binary_nats(outputs.squeeze(-1), labels == 1)
        return Losses((nats * scored).sum(-1) * BITS_PER_NAT, scored.sum(-1))

    def code(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code:
        total, count = self.losses(outputs[None].double(), labels[None], batch)
        return Code(total, count[0].double())

    def prior(self, labels: Tensor, lengths: Tensor, size: int) -> Tensor:
        return class_prior_bits((labels[labels >= 0] == 1).long().bincount(minlength=2))

    def make_metrics(self) -> MetricCollection:
        return collect(
            {
                "answers": BinaryScores(),
                "auroc": Auroc(),
                "f1_tuned": Ratio(),
                "log_loss": Ratio(),
            }
        )

    def predict(self, outputs: Tensor, batch: Batch) -> Predictions:
        return {"logit": outputs.squeeze(-1)}

    def score(self, member: int, output: Output, metrics: MetricCollection) -> Predictions:
        groups, logits, truths, weights = _scored_answers(output)
        bits = _binary_nats(logits, truths) * BITS_PER_NAT
        metrics["answers"].update(groups, logits, truths, weights)
        # Yes is the one class that is ranked, and so class 0.
        metrics["auroc"].update(groups, logits[:, None], ~truths, weights)
        metrics["log_loss"].update(*_by_group(groups, bits * weights, weights))
        if member in self.thresholds:
            yes = (logits >= self.thresholds[member]) * weights
            metrics["f1_tuned"].update(*_by_group(groups, 2 * yes * truths, yes + truths))
        return self.predict(output.values, output.batch)


def _binary_nats(logits: Tensor, truths: Tensor) -> Tensor:
    targets = truths.to(logits.dtype)
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def _scored_answers(output: Output) -> tuple[Tensor, ...]:
    """The group, logit, truth and weight of each example that has a target."""
    logits, labels, batch = output.values.squeeze(-1), output.labels, output.batch
    [scored] = torch.where(labels >= 0)
    weights = batch.get("weights", torch.ones_like(logits)).masked_fill(labels == 1, 1)
    fields = (groups_of_words(batch), logits, labels == 1, weights)
    return tuple(field.index_select(0, scored.to(field.device)) for field in fields)


def _by_group(groups: Tensor, *terms: Tensor) -> tuple[Tensor, ...]:
    """Each run of one group with its sums, as there can be millions of pairs. All are [items]."""
    distinct, places = groups.unique_consecutive(return_inverse=True)
    stacked = torch.stack(terms).cpu().double()
    return distinct, *stacked.new_zeros(len(terms), len(distinct)).index_add(1, places, stacked)
