"""The LSTM language model as it is trained."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from backbones.devices import has_native_bfloat16
from backbones.lstm.settings import LstmSettings
from backbones.lstm.windows import PADDING, Window

MAX_GRADIENT_NORM = 1.0
WEIGHT_DECAY = 0.05
WARM_UP_SHARE = 0.02
# Logits over a whole vocabulary are large, and several times faster to make in small pieces.
EVALUATION_ROWS = 64


class LanguageModel(LightningModule):
    """Embeddings, an LSTM and a tied softmax, under the names of Gulordava et al. (2018).

    `counts` [vocabulary] says how often each word occurs in the training text.
    """

    sampling_rates: Tensor

    def __init__(self, settings: LstmSettings, counts: Tensor) -> None:
        super().__init__()
        self.settings = settings
        width, layers = settings.hidden, settings.layers
        self.encoder = nn.Embedding(len(counts), width, sparse=True)
        self.rnn = nn.LSTM(width, width, layers, dropout=settings.dropout if layers > 1 else 0)
        self.decoder = nn.Linear(width, len(counts))
        self.decoder.weight = self.encoder.weight
        self.dropout = nn.Dropout(settings.dropout)

        frequencies = (counts + 1) / (counts + 1).sum()
        nn.init.uniform_(self.encoder.weight, -0.1, 0.1)
        with torch.no_grad():
            self.decoder.bias.copy_(frequencies.log())  # Start as the unigram model.
        rates = sampling_rates(frequencies, settings.samples)
        self.register_buffer("sampling_rates", rates, persistent=False)

        self.state: tuple[Tensor, ...] | None = None
        self.held_out_loss = MeanMetric(nan_strategy="disable").set_dtype(torch.float64)

    def forward(self, window: Window) -> Tensor:
        """[time x batch, width]: the top layer's outputs. The state is carried between calls."""
        embedded = self.dropout(self.encoder(window.inputs))
        # Some CPUs have no LSTM kernel at all for bfloat16.
        is_able = self.device.type != "cpu" or has_native_bfloat16(self.device)
        with nullcontext() if is_able else torch.autocast("cpu", enabled=False):
            outputs, state = self.rnn(embedded, self.state if window.continues else None)
        self.state = tuple(part.detach() for part in state)
        return self.dropout(outputs).flatten(0, 1)

    def training_step(self, window: Window) -> Tensor:
        words, log_rates, targets = sample_words(self.sampling_rates, window.targets.flatten())
        logits = F.linear(self(window), self.encoder(words), self.decoder.bias[words] - log_rates)
        return F.cross_entropy(logits.float(), targets)

    def on_train_epoch_start(self) -> None:
        # The table's sparse gradients are added into one dense buffer, which validation frees.
        # Allocating it at each step took a third of the time on a CPU.
        self.encoder.weight.grad = torch.zeros_like(self.encoder.weight)

    def optimizer_zero_grad(self, epoch: int, batch: int, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad(set_to_none=False)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # The Trainer's own clipping refuses a fused optimiser under mixed precision.
        nn.utils.clip_grad_norm_(self.parameters(), MAX_GRADIENT_NORM)

    def on_validation_epoch_start(self) -> None:
        self.held_out_loss.reset()

    def validation_step(self, window: Window) -> None:
        outputs = self(window)
        targets = window.targets.flatten()
        real = targets != PADDING
        pieces = outputs[real].split(EVALUATION_ROWS), targets[real].split(EVALUATION_ROWS)
        for rows, words in zip(*pieces, strict=True):
            # One loss per word, because this metric ignores weights when it keeps NaN.
            losses = F.cross_entropy(self.decoder(rows).float(), words, reduction="none")
            self.held_out_loss.update(losses)

    @property
    def perplexity(self) -> float:
        """Of the text last validated, under the full softmax."""
        return self.held_out_loss.compute().exp().item()

    def configure_optimizers(self) -> Any:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.settings.lr, fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / (WARM_UP_SHARE * steps), 1 - step / steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def sampling_rates(frequencies: Tensor, samples: int) -> Tensor:
    """[vocabulary]: each word's chance to be among a step's `samples`. 0 samples means all."""
    if not 0 < samples < len(frequencies):
        return torch.ones_like(frequencies)
    weights = frequencies.sqrt()
    return (samples * weights / weights.sum()).clamp(max=1)


def sample_words(rates: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Choose the words of a sampled softmax: all the `targets`, and each other word at its rate.

    Returns their ids [chosen], their log rates [chosen], and each target's place among them.
    With the log rates taken off the logits, the softmax's denominator is an unbiased estimate of
    the full one, so the trained weights are those of an ordinary full-softmax model.
    """
    rates = rates.index_fill(0, targets, 1.0)
    words = (torch.rand_like(rates) < rates).nonzero().squeeze(1)
    return words, rates[words].log(), torch.searchsorted(words, targets)
