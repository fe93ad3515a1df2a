"""The base of every probe: one or more networks that train on the same batches.

A family of probes is a subclass that defines `losses`, `predict`, `make_metrics` and `score`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MetricCollection

from probes.batches import HOST_KEYS, Batch, Code, Losses, Member, Output, groups_of_words
from probes.codes import mixture_bits
from probes.metrics.intervals import resample
from probes.metrics.summed import collect, scores_of
from probes.networks.layers import by_token, run_on_bags
from probes.networks.products import can_stack, run_network, run_on_pairs, run_stacked

TOKEN_KEYS = ("token_weights", "token_outputs")
Predictions = dict[str, Tensor]
"""One member's answers by name, each [words, ...]."""


class ProbeBank(LightningModule, ABC):
    """The base of every probe. Its networks share only batches, so each trains as if alone.

    `members` is one network, or a list of `Member`s. After `Trainer.test`, `scores` holds each
    member's metrics, `resampled` their bootstrap distributions, and `predictions` its answers.
    `Trainer.predict` sets only the last, and needs no labels.
    """

    skips_negative_labels = False
    """Whether a negative label means that a word has no target, and so need not be computed."""
    fold = 0
    """Seeds the draws of `resampled`."""

    def __init__(self, members: nn.Module | Sequence[Member]) -> None:
        super().__init__()
        self.members = [Member(members)] if isinstance(members, nn.Module) else list(members)
        networks = [member.network for member in self.members]
        self.networks = nn.ModuleList(networks)
        single_sources = all(isinstance(m.source, int) and not m.columns for m in self.members)
        self._stackable = len(networks) > 1 and single_sources and can_stack(networks)
        self.everyone = list(range(len(networks)))
        self.active = self.everyone.copy()
        """The members still training. One that is taken out costs nothing more."""
        self.train_losses: dict[int, float] = {}
        self.dev_losses: dict[int, float] = {}
        """The last epoch's mean losses, by member."""
        self.scores: list[dict[str, float]] = []
        self.test_metrics: list[MetricCollection] = []
        self.test_groups = 0
        """Each member's metrics as the last test left them, and the groups that they cover."""
        self.predictions: list[Predictions] = []
        """By member, what `predict` gave, in the order of the split.

        Where examples are bags of tokens, also each token's `token_weights` and `token_outputs`.
        """

    @cached_property
    def resampled(self) -> list[dict[str, np.ndarray]]:
        return resample(self.test_metrics, self.test_groups, self.fold)

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        """The losses of `outputs` [members, words, size] and `labels` [members, words]."""

    @abstractmethod
    def predict(self, outputs: Tensor, batch: Batch) -> Predictions:
        """What one member's outputs, [words, size], answer. It reads no labels."""

    @abstractmethod
    def make_metrics(self) -> MetricCollection:
        """The test metrics of one member. Those that `score` never updates are left out."""

    @abstractmethod
    def score(self, member: int, output: Output, metrics: MetricCollection) -> Predictions:
        """Add a batch to one member's metrics, and return what `predict` gives for it."""

    def code(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code | None:
        """One member's bits for a batch under each of some codes, [codes], if it has any.

        outputs: [words, size]. labels: [words].
        """
        return None

    def prior(self, labels: Tensor, lengths: Tensor, size: int) -> Tensor | None:
        """The bits for the targets of `code` with no vectors to help, if there is such a code.

        labels: [words]. lengths: [examples]. size: that of a network's output.
        """
        return None

    def forward(self, features: Tensor, members: Sequence[int] | None = None) -> Tensor:
        """[sources, words, dim] to [members, words, size]."""
        chosen = [self.members[index] for index in (self.everyone if members is None else members)]
        if self._stackable:
            sources: list[Any] = [member.source for member in chosen]
            outputs = run_stacked([member.network for member in chosen], features, sources)
        else:
            outputs = torch.stack([run_network(m.network, m.read(features)) for m in chosen])
        return outputs.to(self.dtype)

    def outputs(self, batch: Batch, members: Sequence[int]) -> Tensor:
        """[members, words, size]."""
        for key, run in (("pairs", run_on_pairs), ("bags", run_on_bags)):
            if key in batch:
                chosen = [self.members[index] for index in members]
                parts = [run(m.network, m.read(batch["features"]), batch[key]) for m in chosen]
                return torch.stack(parts).to(self.dtype)
        return self(batch["features"], members)

    def batch_losses(self, batch: Batch, members: Sequence[int]) -> Losses:
        labels = torch.stack([batch["labels"][self.members[index].labels] for index in members])
        # On a GPU, picking the rows would cost a sync, which is dearer than computing them all.
        skip = self.skips_negative_labels and not (self._stackable or labels.is_cuda)
        if not (skip and (labels < 0).any()):
            return self.losses(self.outputs(batch, members), labels, batch)
        parts = [
            self.losses(self(batch["features"][:, words], [index]), gold[None, words], batch)
            for index, gold, words in zip(members, labels, map(_with_targets, labels), strict=True)
        ]
        return Losses(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def measure(self, batches: Iterable[Batch], members: Sequence[int] | None = None) -> Losses:
        """The losses on any batches, without the overhead of a Lightning loop."""
        members = self.everyone if members is None else members
        with self._evaluating(batches) as moved:
            return Losses.sum(self.batch_losses(batch, members) for batch in moved)

    def measure_words(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor, Tensor]:
        """Each word's group [words], and its loss and whether it is scored [members, words].

        Only for a loss that takes each word alone, as a classifier's does.
        """
        groups, parts = [], []
        with self._evaluating(batches) as moved:
            for batch in moved:
                labels = torch.stack([batch["labels"][member.labels] for member in self.members])
                outputs = self.outputs(batch, self.everyone).flatten(0, 1)
                losses = self.losses(outputs[:, None], labels.view(-1, 1), batch)
                groups.append(groups_of_words(batch))
                parts.append([part.view_as(labels) for part in losses])
        totals, scored = (torch.cat(column, 1) for column in zip(*parts, strict=True))
        return torch.cat(groups), totals, scored

    def measure_code(self, batches: Iterable[Batch]) -> Code | None:
        """What it costs each member to send the batches' targets. Both parts are [members]."""
        by_member: list[list[Code]] = [[] for _ in self.members]
        with self._evaluating(batches) as moved:
            for index, output in self._each_output(moved, self.everyone):
                if (code := self.code(*output)) is None:
                    return None
                by_member[index].append(code)
        bits = [torch.stack([code.bits for code in codes]).sum(0) for codes in by_member]
        uniform = [torch.stack([code.uniform_bits for code in codes]).sum() for codes in by_member]
        return Code(torch.stack([*map(mixture_bits, bits)]), torch.stack(uniform))

    def outputs_on(self, batches: Iterable[Batch], members: Sequence[int]) -> list[list[Output]]:
        """By member, then by batch. The batches are held without their features."""
        found: dict[int, list[Output]] = {index: [] for index in members}
        with self._evaluating(batches) as moved:
            for index, output in self._each_output(moved, members):
                light = {key: value for key, value in output.batch.items() if key != "features"}
                found[index].append(output._replace(batch=light))
        return list(found.values())

    def measure_scores(
        self, batches: Iterable[Batch], members: Sequence[int]
    ) -> list[dict[str, float]]:
        """What a test would give as `scores`, without the overhead of a Lightning loop."""
        metrics = {index: self.make_metrics().to(self.device) for index in members}
        with self._evaluating(batches) as moved:
            for index, output in self._each_output(moved, members):
                self.score(index, output, metrics[index])
        return [scores_of(_updated(metrics[index])) for index in members]

    def _each_output(
        self, batches: Iterable[Batch], members: Sequence[int]
    ) -> Iterator[tuple[int, Output]]:
        for batch in batches:
            for index, values in zip(members, self.outputs(batch, members), strict=True):
                yield index, Output(values, batch["labels"][self.members[index].labels], batch)

    def output_size(self, batches: Iterable[Batch]) -> int:
        """How many numbers a network gives for a word, as seen on the first batch."""
        with self._evaluating(batches) as moved:
            return self.outputs(next(moved), [0]).shape[-1]

    @contextmanager
    def _evaluating(self, batches: Iterable[Batch]) -> Iterator[Iterator[Batch]]:
        modes = {module: module.training for module in self.modules()}  # A part may be frozen.
        self.eval()
        try:
            with torch.no_grad(), self.trainer.precision_plugin.forward_context():
                yield (self.transfer_batch_to_device(batch, self.device, 0) for batch in batches)
        finally:
            for module, mode in modes.items():  # Parents come before their children.
                module.train(mode)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return BankAdam(
            [
                {
                    "params": [p for p in member.network.parameters() if p.requires_grad],
                    "lr": member.lr,
                    "weight_decay": member.weight_decay,
                }
                for member in self.members
            ],
            fused=True,
        )

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        if device.type == "cpu" and batch["features"].is_cpu:
            return batch
        # These steer Python code, so on the device they would force a sync.
        on_host = {key: batch[key] for key in HOST_KEYS if key in batch}
        rest = {key: value for key, value in batch.items() if key not in on_host}
        return on_host | super().transfer_batch_to_device(rest, device, dataloader_idx)

    def on_fit_start(self) -> None:
        self.active = self.everyone.copy()
        self._train_parts: list[Losses] = []  # A resumed fit may begin inside an epoch.

    def on_train_epoch_start(self) -> None:
        self._train_parts = []
        self.dev_losses = {}  # An epoch without validation must not be judged by an earlier one's.

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        losses = self.batch_losses(batch, self.active)
        self._train_parts.append(Losses(losses.total.detach(), losses.targets))
        return self._loss_to_minimise(losses)

    def _loss_to_minimise(self, losses: Losses) -> Tensor:
        return losses.mean.sum()

    def on_validation_epoch_start(self) -> None:
        self._dev_parts: list[Losses] = []

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._dev_parts.append(self.batch_losses(batch, self.active or self.everyone))

    def on_validation_epoch_end(self) -> None:
        self.dev_losses = self._by_member(self._dev_parts)
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.train_losses = self._by_member(self._train_parts)
        for index, loss in self.dev_losses.items():
            self._log_member(index, {"dev_loss": loss})

    def on_test_epoch_start(self) -> None:
        self._metrics = [self.make_metrics().to(self.device) for _ in self.members]
        self.test_groups = 0
        self.on_predict_epoch_start()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.test_groups = max(self.test_groups, int(groups_of_words(batch).max()) + 1)
        outputs = self._each_output([batch], self.everyone)
        self._keep(batch, [self.score(i, output, self._metrics[i]) for i, output in outputs])

    def on_test_epoch_end(self) -> None:
        self.on_predict_epoch_end()
        self.test_metrics = [_updated(metrics) for metrics in self._metrics]
        self.scores = [scores_of(metrics) for metrics in self.test_metrics]
        vars(self).pop("resampled", None)
        for index, scores in enumerate(self.scores):
            self._log_member(index, scores)

    def on_predict_epoch_start(self) -> None:
        self._words, self._tokens = _Collector(), _Collector()

    def predict_step(self, batch: Batch, batch_idx: int) -> list[Predictions]:
        """By member, the answers for this batch. `predictions` has them all, in order."""
        answers = [self.predict(outputs, batch) for outputs in self.outputs(batch, self.everyone)]
        self._keep(batch, answers)
        return answers

    def on_predict_epoch_end(self) -> None:
        words, tokens = self._words, self._tokens
        self.predictions = [words.in_order(i) | tokens.in_order(i) for i in self.everyone]
        del self._words, self._tokens

    def _keep(self, batch: Batch, answers: Sequence[Predictions]) -> None:
        self._words.add(batch["ids"], batch["lengths"], answers)
        if (bags := batch.get("bags")) is not None:
            shares = (by_token(m.network, m.read(batch["features"]), bags) for m in self.members)
            named = [dict(zip(TOKEN_KEYS, pair, strict=True)) for pair in shares]
            self._tokens.add(batch["ids"], bags, named)

    def _by_member(self, parts: list[Losses]) -> dict[int, float]:
        members = self.active or self.everyone
        return dict(zip(members, Losses.sum(parts).mean.tolist(), strict=True))

    def _log_member(self, index: int, values: dict[str, float]) -> None:
        suffix = f"/{index}" if len(self.members) > 1 else ""
        self.log_dict({name + suffix: value for name, value in values.items()})


def _with_targets(labels: Tensor) -> Tensor:
    """The words that have a target, and a few more: oneDNN keeps memory for every size it meets."""
    return (labels < 0).argsort(stable=True)[: 32 * math.ceil((labels >= 0).sum() / 32)]


def _updated(metrics: MetricCollection) -> MetricCollection:
    return collect({name: metric for name, metric in metrics.items() if metric.update_called})


class BankAdam(torch.optim.Adam):
    """Adam with a group for each member, in which groups that are set alike take one step together.

    A small probe's update costs less than the Python around each group.
    """

    def step(self, closure: Any = None) -> Any:
        groups, merged = self.param_groups, dict[tuple[Any, ...], dict[str, Any]]()
        for group in groups:
            settings = tuple(value for key, value in group.items() if key != "params")
            merged.setdefault(settings, group | {"params": []})["params"] += group["params"]
        self.param_groups = list(merged.values())
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups


class _Collector:
    """Each member's predictions for words or for tokens, which arrive in batches of any order."""

    def __init__(self) -> None:
        self.examples: list[Tensor] = []
        self.batches: list[list[Predictions]] = []

    def add(self, ids: Tensor, sizes: Tensor, by_member: Sequence[Predictions]) -> None:
        """ids, sizes: [examples]."""
        self.examples.append(ids.repeat_interleave(sizes.cpu()))
        self.batches.append([{name: part[name].cpu() for name in part} for part in by_member])

    def in_order(self, member: int) -> Predictions:
        """As the examples stand in their split."""
        if not self.examples:
            return {}
        order = torch.cat(self.examples).argsort(stable=True)
        parts = [batch[member] for batch in self.batches]
        return {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}
