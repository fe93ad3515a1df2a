"""Starting a classifier from the frequencies of its classes."""

from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from probes.modules.classifier import ClassifierProbe
from probes.modules.parser import ParseProbe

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
