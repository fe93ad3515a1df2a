"""Callbacks for training with Adam: the start, each member's rate, early stop and best weights."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from probes.modules.classifier import ClassifierProbe
from probes.modules.parser import ParseProbe


@dataclass
class History:
    """How one member's training went."""

    epochs: int = 0
    best_epoch: int = 0
    best_loss: float = math.inf
    train_losses: list[float] = field(default_factory=list)
    dev_losses: list[float] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict, repr=False)


class HistoryRecorder(Callback):
    """Record each member's losses by epoch. Alone, it leaves the rate and the last weights be."""

    def __init__(self) -> None:
        self.histories: list[History] = []
        self.steps_per_epoch = 0.0

    def on_train_start(self, trainer: Trainer, bank: Any) -> None:
        self.histories = [History() for _ in bank.members]
        self.steps_per_epoch = trainer.num_training_batches

    def on_train_epoch_end(self, trainer: Trainer, bank: Any) -> None:
        for index, loss in bank.dev_losses.items():
            if index in bank.active:
                history = self.histories[index]
                history.epochs += 1
                history.train_losses.append(bank.train_losses[index])
                history.dev_losses.append(loss)
                self._judge(trainer, bank, index)

    def _judge(self, trainer: Trainer, bank: Any, index: int) -> None:
        """Decide which of a member's epochs is the one that counts."""
        history = self.histories[index]
        history.best_epoch, history.best_loss = history.epochs, history.dev_losses[-1]


class Plateau(HistoryRecorder):
    """Scale a member's rate after each epoch without a new best dev loss, and stop it after
    `patience` such epochs in a row. Training ends with every member's best weights in place.
    """

    def __init__(self, patience: int = 4, factor: float = 0.5) -> None:
        super().__init__()
        self.patience = patience
        self.factor = factor

    def _judge(self, trainer: Trainer, bank: Any, index: int) -> None:
        history = self.histories[index]
        if history.dev_losses[-1] < history.best_loss:
            super()._judge(trainer, bank, index)
            weights = bank.networks[index].state_dict()
            history.best_weights = {name: value.clone() for name, value in weights.items()}
            return
        trainer.optimizers[0].param_groups[index]["lr"] *= self.factor
        if history.epochs - history.best_epoch >= self.patience:
            bank.active.remove(index)
        if not bank.active:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, bank: Any) -> None:
        for network, history in zip(bank.networks, self.histories, strict=True):
            if history.best_weights:
                network.load_state_dict(history.best_weights)
                history.best_weights = {}


# Added to each count, so that a class which a small portion lacks is rare but not impossible.
PSEUDO_COUNT = 0.5


class FrequencyStart(Callback):
    """Set each classifier's last bias to the log frequencies of the labels that it will train on.

    Centred features cannot stand in for a bias, and Adam moves one slowly, so from zero a rare
    class is learned badly. It leaves other probes, and networks that end in no trained bias.
    """

    def on_fit_start(self, trainer: Any, bank: Any) -> None:
        if not isinstance(bank, ClassifierProbe | ParseProbe):
            return
        label_sets = torch.from_numpy(trainer.datamodule.training_labels())
        for member in bank.members:
            *_, last = member.network.modules()
            if isinstance(last, nn.Linear) and last.bias is not None and last.bias.requires_grad:
                bias = last.bias.detach()[bank.rank if isinstance(bank, ParseProbe) else 0 :]
                labels, classes = label_sets[member.labels], len(bias)
                counts = labels[labels >= 0].bincount(minlength=classes)[:classes]
                logits = (counts + PSEUDO_COUNT).log()
                bias.copy_(logits - logits.mean())
