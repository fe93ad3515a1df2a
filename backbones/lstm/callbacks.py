"""What happens around the steps of pretraining: seeds, progress, best weights and checkpoints."""

import math
import random
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from rich.progress import Progress
from torch import Tensor

from backbones.lstm.language_model import LanguageModel
from backbones.lstm.vocabulary import Vocabulary
from backbones.lstm.weights import VOCAB_FILE, WEIGHTS_FILE, write_weights
from lightprobe.core.errors import UserError
from lightprobe.core.storage import atomic_write


class Epochs(Callback):
    """Keeps each epoch's validation perplexity and the best weights, and saves a checkpoint."""

    def __init__(self, checkpoint: Path, seed: int) -> None:
        self.checkpoint, self.seed = checkpoint, seed
        self.perplexities: list[float] = []
        self.best_weights: dict[str, Tensor] = {}

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        # An epoch's order, dropout and samples then do not depend on where the run was resumed.
        torch.manual_seed(random.Random(f"{self.seed} {trainer.current_epoch}").getrandbits(32))

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        perplexity = cast(LanguageModel, module).perplexity
        if not math.isfinite(perplexity):
            raise UserError("Training diverged. Try a lower --lr, with a new --out.")
        if perplexity < min(self.perplexities, default=math.inf):
            weights = module.state_dict()
            self.best_weights = {key: value.to("cpu", copy=True) for key, value in weights.items()}
        self.perplexities.append(perplexity)
        with atomic_write(self.checkpoint) as partial:
            trainer.save_checkpoint(partial, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"perplexities": self.perplexities, "best_weights": self.best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.perplexities, self.best_weights = state["perplexities"], state["best_weights"]


class KeptSteps(Callback):
    """Saves the model at `count` steps, each as a folder `step-N` that `LstmBackbone` reads."""

    def __init__(self, folder: Path, vocabulary: Vocabulary, count: int) -> None:
        self.folder, self.vocabulary, self.count = folder, vocabulary, count
        self.steps: list[int] = []

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.steps = spaced_steps(int(trainer.estimated_stepping_batches), self.count)
        self.on_train_batch_end(trainer, module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if trainer.global_step in self.steps:
            folder = self.folder / f"step-{trainer.global_step}"
            self.vocabulary.write(folder / VOCAB_FILE)
            weights = {key: value.cpu() for key, value in pl_module.state_dict().items()}
            write_weights(weights, folder / WEIGHTS_FILE)


def spaced_steps(last: int, count: int) -> list[int]:
    """0, then steps from 1 to `last`, even on a log scale. Fewer only if training has no more."""
    steps = [0, *[1] * (count > 2)]
    while steps[-1] < last:
        left = count - len(steps)
        even = last if left == 1 else round(steps[-1] * (last / steps[-1]) ** (1 / left))
        steps.append(max(even, steps[-1] + 1))
    return steps


class Bar(Callback):
    """One bar over all steps. With `each_epoch`, also a line with each epoch's perplexity."""

    def __init__(self, progress: Progress, each_epoch: bool) -> None:
        self.progress, self.each_epoch = progress, each_epoch
        self.task = progress.add_task("Pretraining the LSTM")

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self.progress.update(self.task, total=total, completed=trainer.global_step)

    def on_train_batch_end(self, *_: Any) -> None:
        self.progress.advance(self.task)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.each_epoch:
            self.progress.console.print(
                f"Epoch {trainer.current_epoch + 1} of {trainer.max_epochs}: "
                f"validation perplexity {cast(LanguageModel, module).perplexity:.1f}"
            )
