"""How lightprobe builds a Lightning Trainer."""

import logging
import os
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightprobe.core.errors import UserError

LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric")


def choose_device(accelerator: str = "auto") -> torch.device:
    """The first visible GPU where there is one, unless `accelerator` says otherwise."""
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(f"accelerator is {accelerator}, but torch sees no CUDA GPU.")
    return torch.device("cuda", 0)


def quiet_trainer(device: torch.device, **options: Any) -> Trainer:
    """A Trainer on one device that prints and writes nothing unless `options` ask for it."""
    for name in LIGHTNING_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    expected = ["does not have many workers", "LeafSpec", "GPU avail", "transfer_batch_to_device"]
    expected += ["`srun` command is available"]
    warnings.filterwarnings("ignore", message=f".*({'|'.join(expected)})")
    defaults: dict[str, Any] = {
        "accelerator": device.type,
        # Several devices would mean DDP, which pads test sets with duplicates.
        "devices": 1,
        # Under SLURM, Lightning would otherwise take the job's tasks for its own processes,
        "plugins": [LightningEnvironment()],
        # and resume each fresh fit from any `hpc_ckpt_*` file in the working folder.
        "default_root_dir": os.devnull,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | options)


def precision_of(asked: str, device: torch.device) -> str:
    if asked != "auto":
        return asked
    return "bfloat16" if has_native_bfloat16(device) else "float32"


def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001
