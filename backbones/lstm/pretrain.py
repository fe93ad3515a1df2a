"""Pretraining an LSTM language model on plain text, into a folder that `LstmBackbone` reads."""

import json
import math
import random
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, cast

import torch
from filelock import FileLock, Timeout
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from rich.progress import Progress
from torch import Tensor

from backbones.corpus import Corpus
from backbones.devices import choose_device
from backbones.errors import writing_to
from backbones.lightning_setup import quiet_trainer
from backbones.lstm.language_model import (
    LanguageModel,
    TrainingWindows,
    evaluation_windows,
    read_stream,
)
from backbones.lstm.weights import (
    DAMAGED_RECORD,
    FORMAT,
    RECORD_FILE,
    VOCAB_FILE,
    WEIGHTS_FILE,
    Vocabulary,
    check_empty,
    write_weights,
)
from backbones.pretrain_settings import LstmSettings
from lightprobe_core.errors import UserError
from lightprobe_core.progress import console, progress_bars
from lightprobe_core.storage import atomic_write, check_format, file_digest

CHECKPOINT_FILE = "resume.ckpt"
KEPT_FOLDER = "checkpoints"
Precision = Literal["auto", "float32", "bfloat16"]


def pretrain_lstm(
    texts: dict[str, Path],
    out: Path,
    settings: LstmSettings,
    accelerator: str = "auto",
    precision: Precision = "auto",
    verbose: bool = True,
    checkpoints: int = 0,
) -> dict[str, float]:
    """Train on `texts` (`train`, `valid` and optionally `test`) and return the perplexities.

    A second call with the same texts and settings resumes after the last whole epoch, or returns
    at once if the run has finished. The model is also kept at `checkpoints` steps along the way,
    which changes nothing in its training.
    """
    if checkpoints < 0 or checkpoints == 1:
        raise UserError(f"--checkpoints is {checkpoints}, not 0 or at least 2: the first and last.")
    device = choose_device(accelerator)
    for split, path in texts.items():
        if not path.is_file():
            raise UserError(f"--{split}: {path} is not a file.")
    digests = {split: file_digest(path) for split, path in texts.items()}
    record: dict[str, Any] = {"format": FORMAT, "settings": asdict(settings), "sha256": digests}
    record |= {"checkpoints": checkpoints} if checkpoints else {}
    if finished := _earlier_record(out, record).get("perplexity"):
        return finished

    corpora = {
        split: Corpus(path, settings.encoding, settings.tokenized) for split, path in texts.items()
    }
    vocabulary = Vocabulary.from_text(corpora["train"], settings.min_count, settings.max_vocab)
    streams = {split: read_stream(corpus, vocabulary) for split, corpus in corpora.items()}
    if not vocabulary.ids:
        raise UserError(f"No word of {texts['train']} reaches --min-count {settings.min_count}.")
    if verbose:
        tokens = len(streams["train"]) - 1
        console.print(f"{tokens:,} training tokens, and a vocabulary of {len(vocabulary):,}")

    with writing_to(out), _sole_run(out):
        if finished := _earlier_record(out, record).get("perplexity"):
            return finished
        _write_record(out, record)
        # Training seeds the global generators, since dropout takes no other.
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            record |= _train(
                streams, vocabulary, out, settings, device, precision, verbose, checkpoints
            )
        _write_record(out, record)
        for leftover in [out / CHECKPOINT_FILE, *out.rglob(".*.partial")]:
            leftover.unlink()
    return record["perplexity"]


@contextmanager
def _sole_run(out: Path) -> Iterator[None]:
    """Hold the folder's lock, and end with SIGTERM's own status if that stops the run."""
    try:
        with FileLock(out / ".lock", blocking=False):
            yield
    except Timeout:
        raise UserError(f"Another process is training in {out}.") from None
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None  # Lightning would report success.


def _train(
    streams: dict[str, torch.Tensor],
    vocabulary: Vocabulary,
    out: Path,
    settings: LstmSettings,
    device: torch.device,
    precision: Precision,
    verbose: bool,
    checkpoints: int,
) -> dict[str, Any]:
    """Fit the model, save its best weights, and return what the record says of the run."""
    torch.manual_seed(settings.seed)
    model = LanguageModel(settings, streams["train"].bincount(minlength=len(vocabulary)))
    if precision == "auto":
        # cuDNN's LSTM runs in TF32, and autocast would take it to float16.
        precision = "float32"
    shape = settings.batch_size, settings.bptt
    epochs = Epochs(out / CHECKPOINT_FILE, settings.seed)
    savers = [StepCheckpoints(out / KEPT_FOLDER, vocabulary, checkpoints)] if checkpoints else []
    with progress_bars() as progress:
        trainer = quiet_trainer(
            device,
            max_epochs=settings.epochs,
            precision="bf16-mixed" if precision == "bfloat16" else "32-true",
            callbacks=[epochs, *savers, PretrainingProgress(progress, each_epoch=verbose)],
            inference_mode=False,  # Or autocast converts the whole decoder again at every use.
        )
        trainer.fit(
            model,
            TrainingWindows(streams["train"], vocabulary, *shape),
            evaluation_windows(streams["valid"], *shape),
            ckpt_path=epochs.checkpoint if epochs.checkpoint.exists() else None,
            weights_only=True,
        )
        perplexity = {"valid": min(epochs.perplexities)}
        if "test" in streams:
            model.load_state_dict(epochs.best_weights)
            trainer.validate(model, evaluation_windows(streams["test"], *shape), verbose=False)
            perplexity["test"] = model.perplexity
    vocabulary.write(out / VOCAB_FILE)
    write_weights(epochs.best_weights, out / WEIGHTS_FILE)
    return {
        "device": device.type,
        "precision": precision,
        "valid_perplexity_by_epoch": epochs.perplexities,
        "perplexity": perplexity,
    }


def _earlier_record(out: Path, record: dict[str, Any]) -> dict[str, Any]:
    """The record of this same run in `out`, if any. Anything else there is refused."""
    path = out / RECORD_FILE
    if not path.exists():
        check_empty(out)
        return {}
    try:
        earlier = json.loads(path.read_bytes())
        check_format(path, earlier["format"], FORMAT)
        was, now = (run["settings"] | run["sha256"] for run in (earlier, record))
    except DAMAGED_RECORD:
        raise UserError(f"{path} is damaged. Choose another --out.") from None
    if "checkpoints" in record or "perplexity" not in earlier:  # Spare ones do no harm.
        was["checkpoints"] = earlier.get("checkpoints")
        now["checkpoints"] = record.get("checkpoints")
    if changed := [key for key in was | now if was.get(key) != now.get(key)]:
        options = ", ".join(f"--{key.replace('_', '-')}" for key in changed)
        raise UserError(f"{out} holds a run with a different {options}. Choose another --out.")
    return earlier


def _write_record(out: Path, record: dict[str, Any]) -> None:
    with atomic_write(out / RECORD_FILE) as partial:
        partial.write_text(json.dumps(record, indent=2) + "\n")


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


class StepCheckpoints(Callback):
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
    steps = [0, 1] if count > 2 else [0]
    while steps[-1] < last:
        left = count - len(steps)
        even = last if left == 1 else round(steps[-1] * (last / steps[-1]) ** (1 / left))
        steps.append(max(even, steps[-1] + 1))
    return steps


class PretrainingProgress(Callback):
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
