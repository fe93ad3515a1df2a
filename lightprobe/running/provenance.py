"""What produced a result."""

import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from backbones.devices import precision_of
from datamodules.vectors.sources import Source
from lightprobe.config.registry import plugin_digests
from lightprobe.config.schema import Config
from lightprobe.models import blend_of
from lightprobe.running.cell_run import CellRun
from lightprobe.store.upgrade import METHOD
from lightprobe_core.storage import value_digest

PACKAGES = (
    "lightprobe",
    "torch",
    "lightning",
    "transformers",
    "torchmetrics",
    "gensim",
    "numpy",
    "numba",
    "scikit-learn",
)


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def provenance(
    config: Config, files: Mapping[str, str], source: Source | None, run: CellRun
) -> dict[str, Any]:
    fingerprint = source.backbone.fingerprint if source else {}
    cautions = source.backbone.cautions if source else []
    # Groups decide what the bootstrap draws. Under `sound`, `run.test_sets` covers them.
    groups = filter(None, [config.data.group_column] if config.protocol == "paper" else [])
    on_gpu = run.device.type == "cuda"
    return {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "method": METHOD,
        "versions": dict(_versions()),
        "model_revision": fingerprint.get("revision"),
        "backbone": fingerprint,
        **({"model_cautions": cautions} if cautions else {}),
        "layer": blend_of(config).name(source.layer) if source else None,
        "data_hashes": files,
        "plugins": plugin_digests(config),
        "test_set": value_digest([config.task, config.data.feature, run.test_sets, *groups]),
        "device": torch.cuda.get_device_name(run.device) if on_gpu else "cpu",
        "threads": torch.get_num_threads(),
        "precision": precision_of(config.trainer.precision, run.device),
    }
