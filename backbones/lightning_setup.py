"""How lightprobe builds a Lightning Trainer."""

import logging
import os
import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric")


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
