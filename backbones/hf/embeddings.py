"""Reading a model's input embeddings without the rest of its weights."""

from collections.abc import Collection
from itertools import chain
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from backbones.hf.architectures import Architecture
from backbones.hf.checkpoint import Checkpoint
from backbones.hf.trained import load_trained
from lightprobe.core.errors import UserError


def read_embeddings(checkpoint: Checkpoint) -> list[Tensor]:
    """The trained values of `Architecture.input_embeddings`, each [rows, dim], as stored."""
    model = _skeleton(checkpoint)
    weights = Architecture(checkpoint.config).input_embeddings(model)
    names = [_names_of(model, weight) for weight in weights]
    modules = {name.split(".")[-2] for name in chain(*names)}
    if checkpoint.adapter and checkpoint.adapter.touches(modules):
        return _adapted_embeddings(checkpoint)
    tables = []
    for weight, own in zip(weights, names, strict=True):
        with checkpoint.reading("weights"):
            table = _read(checkpoint, model, own)
        if table is None or table.shape != weight.shape:
            raise UserError(
                f"backbone.name: the weights of {checkpoint.name} have no {own[0]} of the shape "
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


@torch.no_grad()
def _adapted_embeddings(checkpoint: Checkpoint) -> list[Tensor]:
    """What the adapted layer gives for every id, which only the loaded model can tell."""
    architecture = Architecture(checkpoint.config)
    if architecture.quirks.character_tables:
        raise UserError("backbone.adapter: an adapter of character embeddings cannot be kept.")
    model = load_trained(checkpoint, architecture, head=False, dtype=torch.float32)
    layer = architecture.encoder(model).eval().get_input_embeddings()
    # Gemma's and XGLM's layers scale their rows on the way out.
    scale = next((own.embed_scale for own in layer.modules() if hasattr(own, "embed_scale")), 1)
    return [layer(torch.arange(len(layer.weight))) / scale]


def _skeleton(checkpoint: Checkpoint) -> Any:
    """The model's names and shapes, with no memory behind them."""
    auto_class = Architecture(checkpoint.config).auto_class(head=True)
    with torch.device("meta"):
        return checkpoint.build(auto_class)


def _names_of(model: Any, weight: Tensor) -> list[str]:
    """A tied weight is saved under any one of its names."""
    return [name for name, tied in model.named_parameters(remove_duplicate=False) if tied is weight]


def _read(checkpoint: Checkpoint, model: Any, names: list[str]) -> Tensor | None:
    path, key = checkpoint.weights, None
    if checkpoint.shards:
        if not (key := _stored_key(model, names, checkpoint.shards)):
            return None
        path = checkpoint.shard(checkpoint.shards[key])
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            key = key or _stored_key(model, names, file.keys())
            return file.get_tensor(key) if key else None
    weights = torch.load(path, map_location="cpu", weights_only=True)
    return weights.get(key or _stored_key(model, names, weights))


def _stored_key(model: Any, names: list[str], stored: Collection[str]) -> str | None:
    """The key that loading would put into the first of `names` that it can fill."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    # Multimodal models are stored under the names that their parts once had.
    rules = [own for own in get_model_conversion_mapping(model) if isinstance(own, WeightRenaming)]
    keys = {rename_source_key(key, rules, [])[0]: key for key in stored}
    keys |= {key: key for key in stored}
    prefix = f"{model.base_model_prefix}."
    spellings = (own for name in names for own in (name, name.removeprefix(prefix), prefix + name))
    return next((keys[spelling] for spelling in spellings if spelling in keys), None)
