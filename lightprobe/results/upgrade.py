"""All that lightprobe knows of its earlier releases. Other modules know only today's format.

An old file is upgraded in memory as it is read, and is never rewritten. Nothing here needs torch.
"""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from lightprobe.config.schema import DEFAULTS
from lightprobe.core.errors import FormatError

# Frozen: what a file of format 1 means by a key that it lacks, whatever the default is today.
FORMAT_1_DEFAULTS: Mapping[str, Any] = {
    "task": "upos",
    "protocol": "sound",
    "data.name": None,
    "data.train": None,
    "data.dev": None,
    "data.test": None,
    "data.transfer": [],
    "data.limit": None,
    "data.encoding": "utf-8",
    "data.seed": 0,
    "data.standardise": True,
    "data.max_unknown": 0.5,
    "data.feature": None,
    "data.text_column": "text",
    "data.label_column": "label",
    "data.group_column": None,
    "data.split_column": None,
    "data.cross_validate": False,
    "data.positive_class": None,
    "data.false_positive_rate": 0.01,
    "data.span_column": "span",
    "data.minimal_pair": [],
    "data.label_type": "auto",
    "data.tokens": None,
    "data.generation_prompt": False,
    "data.level": "subword",
    "data.words": None,
    "data.folds": 10,
    "data.run_folds": None,
    "data.group_folds": True,
    "data.negatives": "random",
    "data.max_train_pairs": 2000000,
    "data.max_test_pairs": 5000000,
    "data.positions": 10,
    "data.letters": None,
    "backbone.kind": "hf",
    "backbone.name": None,
    "backbone.layer": -1,
    "backbone.site": "residual",
    "backbone.head": None,
    "backbone.init": "pretrained",
    "backbone.init_seed": None,
    "backbone.pooling": "mean",
    "backbone.spacing": "spaces",
    "backbone.start_token": True,
    "backbone.revision": None,
    "backbone.step": None,
    "backbone.dtype": "float32",
    "backbone.device_map": None,
    "backbone.max_tokens": 2048,
    "backbone.trust_remote_code": False,
    "backbone.vocab": None,
    "backbone.start": "zero",
    "backbone.lowercase": False,
    "backbone.encoding": "utf-8",
    "backbone.adapter": None,
    "probe.kind": "linear",
    "probe.solver": "adam",
    "probe.penalty": "auto",
    "probe.hidden": None,
    "probe.layers": 1,
    "probe.rank": 64,
    "probe.bottleneck": None,
    "probe.dropout": 0.0,
    "probe.weight_decay": 0.0,
    "trainer.max_epochs": 40,
    "trainer.batch_size": 24,
    "trainer.lr": 0.001,
    "trainer.patience": 4,
    "trainer.min_steps": 50,
    "trainer.dibs_every_step": False,
    "trainer.variational_epochs": 200,
    "trainer.sdl_threshold": 0.5,
    "trainer.accelerator": "auto",
    "trainer.precision": "float32",
    "trainer.bank_memory_gb": 2.0,
    "trainer.save_probe": True,
    "prompt": "The number of characters in {word} is {answer}.",
    "scores": ["dibs", "online", "curve"],
    "controls": [],
    "interventions": [],
    "steer.answers": {},
    "steer.strengths": [1.0],
    "headline": None,
    "text_only": False,
    "grid": {},
    "workers": 1,
    "cluster.address": None,
    "cluster.slurm": {},
    "shard": None,
    "plugins": [],
    "seed": 0,
    "output": None,
    "rerun_older": False,
    "wandb.mode": "auto",
    "wandb.project": None,
    "wandb.entity": None,
    "wandb.group": None,
    "wandb.tags": [],
}
# Keys that format 1 did not have, where today's default is not what its releases did.
BEFORE_FORMAT_2: Mapping[str, Any] = {}


def upgrade_settings(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """A config as a file of this format stored it, by dotted key, with every key of today."""
    implied = {**BEFORE_FORMAT_2, **FORMAT_1_DEFAULTS} if version == 1 else {}
    return deepcopy(DEFAULTS | implied) | dict(stored)


# Format 1 read at most this many tokens at once, and 512 where a model declared no limit.
FORMAT_1_WINDOW = 4096
FORMAT_1_CONVENTIONS = {
    "fallback_context": 512,
    "layers_as_listed": False,
    "objective_as_listed": False,
    "opens_with_bos": False,
    "applies_inner_adapter": True,
}
FIRST_RELEASE_CONVENTIONS = FORMAT_1_CONVENTIONS | {
    "layers_as_listed": True,
    "objective_as_listed": True,
    "opens_with_bos": True,
    "applies_inner_adapter": False,
}


def upgrade_probe(
    path: Path, record: Mapping[str, Any], tensors: Mapping[str, Any], version: int
) -> dict[str, Any]:
    """A saved probe's record, with the options that read a text as its own release did.

    `tensors` are in the order of the file.
    """
    upgraded = dict(record, config=upgrade_settings(record["config"], version))
    if version > 1:
        return upgraded
    if _has_zeroed_end(tensors):
        raise FormatError(
            f"{path} is damaged: it ends in zeros where its weights should be. Copy it again from "
            "where it came, or train the probe again."
        )
    if len(record["classes"]) == 2:  # The second was positive, whether it was named or not.
        upgraded["config"]["data.positive_class"] = record["classes"][1]
    # Two releases wrote format 1, and the first wrote no `reading`.
    is_first_release = upgraded.pop("reading", 1) == 1
    upgraded["text_options"] = {
        "pools_first_token": True,
        "by_words": is_first_release,
        "spans_inside_words": is_first_release,
    }
    if record["fingerprint"].get("kind") in ("hf", "hf in memory"):
        conventions = FIRST_RELEASE_CONVENTIONS if is_first_release else FORMAT_1_CONVENTIONS
        fingerprint = {key: kept for key, kept in record["fingerprint"].items() if key != "reading"}
        upgraded["fingerprint"] = fingerprint | {
            "window": FORMAT_1_WINDOW,
            "conventions": dict(conventions),
        }
        upgraded["config"]["backbone.window"] = FORMAT_1_WINDOW
    return upgraded


def _has_zeroed_end(tensors: Mapping[str, Any]) -> bool:
    """Format 1 has no checksum, but a copy that broke off leaves zeros that no fit would give.

    A fit can give a whole tensor of zeros, or a column of them for a feature that never varied.
    """
    if not tensors["deviation"].all():
        return True
    name, last = next((n, tensor) for n, tensor in reversed([*tensors.items()]) if tensor.any())
    zeros = last.numel() - 1 - int(last.flatten().nonzero().max())
    if zeros < 16 or not name.startswith("networks.") or last.ndim != 2:
        return False
    rows, width = last.shape
    if rows == 1:
        deviation = tensors["deviation"]
        return len(deviation) == width and bool((deviation[-zeros:] != 1).any())
    if zeros % width == 0 and rows > 2:  # The last classes may have had no example.
        return False
    return bool(last[:, -zeros:].any())
