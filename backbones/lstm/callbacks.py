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
