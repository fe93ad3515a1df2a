"""The LSTM language model as it is trained, and the windows of text that it is trained on."""

import math
from array import array
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from backbones.corpus import Corpus
from backbones.devices import has_native_bfloat16
from backbones.lstm.weights import END, Vocabulary
from backbones.pretrain_settings import LstmSettings
from lightprobe_core.errors import UserError

PADDING = -100
WINDOWS_PER_PASSAGE = 4
SENTENCE_ENDS = (".", "!", "?", "。")
MAX_GRADIENT_NORM = 1.0
WEIGHT_DECAY = 0.05
WARM_UP_SHARE = 0.02
# Logits over a whole vocabulary are large, and several times faster to make in small pieces.
EVALUATION_ROWS = 64


class Window(NamedTuple):
    """One step of training or evaluation."""

    inputs: Tensor
    """[time, batch]"""
    targets: Tensor
    """[time, batch]: the next word, or `PADDING`."""
    continues: bool
    """Whether each column goes on where the last window stopped, and so takes over its state."""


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


def read_stream(corpus: Corpus, vocabulary: Vocabulary) -> Tensor:
    """[tokens]: the ids of a text, with `<eos>` first and after each line."""
    ids = vocabulary.ids | {END: vocabulary.end}
    stream = array("q", [vocabulary.end])
    for words in corpus:
        stream.extend([ids.get(word, vocabulary.unknown) for word in words])
        if words[-1] != END:
            stream.append(vocabulary.end)
    if len(stream) == 1:
        raise UserError(f"{corpus.path} holds no words.")
    return torch.frombuffer(stream, dtype=torch.int64)


class TrainingWindows:
    """Passages of a few windows each, shuffled by torch's generator at every pass.

    A passage begins with a sentence and a zero state, because that is how a probe will read the
    model. One endless stream would show it a zero state only once per epoch.
    """

    def __init__(self, stream: Tensor, vocabulary: Vocabulary, batch_size: int, bptt: int) -> None:
        self.stream, self.batch_size, self.bptt = stream, batch_size, bptt
        self.length = min(WINDOWS_PER_PASSAGE * bptt, len(stream) - 1)
        ends = [vocabulary.end, *(vocabulary.ids.get(end, -1) for end in SENTENCE_ENDS)]
        is_end = np.isin(stream.numpy(), ends)
        sentences = np.flatnonzero(is_end[:-1] & ~is_end[1:]) + 1
        self.starts = torch.tensor(_passage_starts(sentences, len(stream), self.length))

    def __len__(self) -> int:
        return math.ceil(len(self.starts) / self.batch_size) * math.ceil(self.length / self.bptt)

    def __iter__(self) -> Iterator[Window]:
        # This is a generator, so the shuffle waits for the first step: after the epoch's seeding.
        for starts in self.starts[torch.randperm(len(self.starts))].split(self.batch_size):
            positions = starts + torch.arange(self.length)[:, None]
            yield from _cut(self.stream[positions], self.stream[positions + 1], self.bptt)


def evaluation_windows(stream: Tensor, batch_size: int, bptt: int) -> DataLoader:
    """Unbroken columns of text, in which every token but the first is a target exactly once."""
    padding = -(len(stream) - 1) % batch_size
    inputs = F.pad(stream[:-1], (0, padding)).view(batch_size, -1).T
    targets = F.pad(stream[1:], (0, padding), value=PADDING).view(batch_size, -1).T
    windows: Any = list(_cut(inputs, targets, bptt))
    return DataLoader(windows, batch_size=None)


def _passage_starts(sentences: np.ndarray, tokens: int, length: int) -> list[int]:
    """Cover the stream. Each passage goes back to the sentence that the one before cut short."""
    last = tokens - 1 - length
    starts = [min(1, last)]
    while starts[-1] < last:
        end = starts[-1] + length
        begun = sentences[: np.searchsorted(sentences, end, side="right")]
        start = int(begun[-1]) if len(begun) and begun[-1] > starts[-1] else end
        starts.append(min(start, last))
    return starts


def _cut(inputs: Tensor, targets: Tensor, bptt: int) -> Iterator[Window]:
    for start in range(0, len(inputs), bptt):
        yield Window(inputs[start : start + bptt], targets[start : start + bptt], start > 0)
