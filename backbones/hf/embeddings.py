"""Reading a model's input embeddings without the rest of its weights."""

from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from backbones.hf.architectures import Architecture
from backbones.hf.checkpoint import Checkpoint, quiet_transformers
from lightprobe.core.errors import UserError


def read_embeddings(checkpoint: Checkpoint) -> list[Tensor]:
    """The trained values of `Architecture.input_embeddings`, each [rows, dim], as stored."""
    model = _skeleton(checkpoint)
    tables = []
    for weight in Architecture(checkpoint.config).input_embeddings(model):
        keys = _possible_keys(model, weight)
        with checkpoint.reading("weights"):
            table = _read_first(checkpoint, keys)
        if table is None or table.shape != weight.shape:
            raise UserError(
                f"backbone.name: the weights of {checkpoint.name} have no {keys[0]} of the shape "
                f"{list(weight.shape)} that its config describes."
            )
        tables.append(table)
    return tables


def draw_embeddings(checkpoint: Checkpoint, seed: int) -> Tensor:
    """[rows, dim]: an untrained token table, at the scale that the model starts from."""
    architecture = Architecture(checkpoint.config)
    [weight] = architecture.input_embeddings(_skeleton(checkpoint))
    generator = torch.Generator().manual_seed(seed)
    return torch.empty(weight.shape).normal_(std=architecture.embedding_std, generator=generator)


def _skeleton(checkpoint: Checkpoint) -> Any:
    """The model's names and shapes, with no memory behind them."""
    auto_class = Architecture(checkpoint.config).auto_class(head=True)
    with checkpoint.reading("config"), quiet_transformers(), torch.device("meta"):
        return auto_class.from_config(
            checkpoint.config, trust_remote_code=checkpoint.trust_remote_code
        )


def _possible_keys(model: Any, weight: Tensor) -> list[str]:
    """A tied weight is saved under any one of its names, with or without the model's prefix."""
    prefix = f"{model.base_model_prefix}."
    names = [
        name for name, tied in model.named_parameters(remove_duplicate=False) if tied is weight
    ]
    return [key for name in names for key in (name, name.removeprefix(prefix), prefix + name)]


def _read_first(checkpoint: Checkpoint, keys: list[str]) -> Tensor | None:
    path = checkpoint.weights
    if checkpoint.shards:
        filenames = [checkpoint.shards[key] for key in keys if key in checkpoint.shards]
        if not filenames:
            return None
        path = checkpoint.shard(filenames[0])
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            stored = set(file.keys())
            return next((file.get_tensor(key) for key in keys if key in stored), None)
    weights = torch.load(path, map_location="cpu", weights_only=True)
    return next((weights[key] for key in keys if key in weights), None)
