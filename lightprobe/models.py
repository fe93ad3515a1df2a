"""From `backbone.*` keys to backbones and their layers."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import nn

import backbones
from backbones.base import Backbone, BackboneFiles, Init
from backbones.batching import DEFAULT_TOKENS
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.plugins import check_imports
from lightprobe.config.rules import ignored_keys
from lightprobe.config.schema import DEFAULTS, MIX, Config, flatten
from lightprobe_core.errors import UserError
from lightprobe_core.storage import Stamp, stamp


@dataclass
class WatchedFiles(BackboneFiles):
    """A backbone takes its fingerprint early and its weights late, and hours may lie between."""

    make: Callable[..., Backbone]
    options: Mapping[str, object]
    stamps: dict[Path, Stamp]
    code: str | None = None

    def check(self, fingerprint: Mapping[str, Any]) -> None:
        check_imports(self.code)
        if (stamps := _stamps(self.options.values())) == self.stamps:
            return
        # Only the backbone knows which of these files matter.
        with suppress(UserError, OSError):
            if self.make(**self.options).fingerprint == fingerprint:
                self.stamps = stamps
                return
        raise UserError(
            f"The model has changed since this study began: {self.options.get('name')}."
        )


def build_backbone(kind: str, options: Mapping[str, object]) -> Backbone:
    entry = registry.backbone_entry(kind)
    files = WatchedFiles(
        registry.load_target(entry), options, _stamps(options.values()), entry.code
    )
    backbone = files.make(**options)
    vars(backbone)["built_from"] = files  # A plugin's dataclass may be frozen.
    return backbone


def _stamps(values: Iterable[object]) -> dict[Path, Stamp]:
    """Of the files in each folder that a value names, or beside each file, as a vocabulary is."""
    stamps: dict[Path, Stamp] = {}
    for value in (value for value in values if value and isinstance(value, str)):
        files = []
        with suppress(OSError, RuntimeError, ValueError):  # Most values are no paths.
            if (path := Path(value).expanduser()).exists():
                files = list((path if path.is_dir() else path.parent).iterdir())
        for file in files:
            with suppress(OSError):
                stamps |= {file: stamp(file.stat())} if file.is_file() else {}
    return stamps


def layers_of(config: Config, backbone: Backbone) -> list[int]:
    """The layer that a cell probes, or all those that it mixes."""
    if (layer := config.backbone.layer) != MIX:
        return [backbone.resolve_layer(int(layer))]
    layers = every_layer(backbone)
    widths = [backbone.widths[number] for number in layers]
    if len(layers) < 2 or len(set(widths)) > 1:
        raise UserError(
            f"backbone.layer=mix needs two or more layers of one width. Those of "
            f"{backbone.name} have: {', '.join(map(str, widths))}."
        )
    return layers


def layer_name(config: Config, highest: int) -> int | str:
    """In ids and results, where a layer is counted from the embeddings."""
    return MIX if config.backbone.layer == MIX else highest


def every_layer(backbone: Backbone) -> list[int]:
    """All that have the backbone's site."""
    return [number for number, width in enumerate(backbone.widths) if width]


class Recipe(NamedTuple):
    """A backbone's kind and arguments, which can be hashed and sent to a worker."""

    kind: str
    options: tuple[tuple[str, object], ...]

    @property
    def head(self) -> int | None:
        return cast(int | None, dict(self.options).get("head"))

    @property
    def all_heads(self) -> "Recipe":
        """That of the backbone which is extracted."""
        return self._with(head=None)

    @property
    def residual(self) -> "Recipe":
        return self._with(head=None, site=DEFAULTS["backbone.site"])

    def _with(self, **changes: object) -> "Recipe":
        return Recipe(self.kind, tuple((key, changes.get(key, old)) for key, old in self.options))


class Layer(NamedTuple):
    """A `Source`, by its backbone's recipe."""

    recipe: Recipe
    number: int


def recipe_of(config: Config, twin: str | None = None) -> Recipe:
    """Of a cell's backbone, or of a random twin of it."""
    settings = config.backbone
    entry, init = registry.backbone_entry(settings.kind), cast(Init, twin or settings.init)
    if init != "pretrained" and "init" not in entry.options:
        raise UserError(f"backbone.kind={settings.kind} takes no init, so it has no {init} twin.")
    seed = config.seed if settings.init_seed is None else settings.init_seed
    settings = replace(settings, init=init, init_seed=0 if init == "pretrained" else seed)
    if settings.dtype == "auto" and not _takes_checkpoints_dtype(config):
        settings = replace(settings, dtype="float32")
    if settings.max_tokens == "auto" and settings.kind != "hf":
        settings = replace(settings, max_tokens=DEFAULT_TOKENS)
    return Recipe(settings.kind, tuple((name, getattr(settings, name)) for name in entry.options))


def _takes_checkpoints_dtype(config: Config) -> bool:
    """Whether a Hugging Face model will run on a GPU. This host's say nothing of a cluster's."""
    accelerator = config.trainer.accelerator
    if accelerator == "auto":
        is_local = not (config.cluster.address or config.cluster.slurm)
        accelerator = "gpu" if is_local and torch.cuda.is_available() else "cpu"
    only_embeds = registry.task_entry(config.task).reads_embeddings(config.data.level)
    return config.backbone.kind == "hf" and accelerator != "cpu" and not only_embeds


class Loaded(NamedTuple):
    """A model of transformers that the user holds in memory."""

    model: nn.Module
    tokenizer: object


class Backbones(dict[Recipe, Backbone]):
    """Builds each distinct backbone once, so that its layers and heads share one pass."""

    def __init__(self, loaded: Loaded | None = None) -> None:
        super().__init__()
        self.loaded = loaded

    def __missing__(self, recipe: Recipe) -> Backbone:
        if recipe.head is not None:
            heads = (whole := self[recipe.all_heads]).split_into_heads()
            if recipe.head >= len(heads):
                raise UserError(f"backbone.head: {whole.name} has heads 0 to {len(heads) - 1}.")
            return self.setdefault(recipe, heads[recipe.head])
        if self.loaded:
            found = backbones.LoadedBackbone(*self.loaded, **dict[str, Any](recipe.options))
            return self.setdefault(recipe, found)
        return self.setdefault(recipe, build_backbone(recipe.kind, dict(recipe.options)))

    def with_dtype(self, config: Config) -> Config:
        """With `backbone.dtype=auto` decided once, for a cell's id, its result and its workers."""
        if config.backbone.dtype != "auto" or "backbone.dtype" in ignored_keys(flatten(config)):
            return config
        dtype: Any = "float32"
        if _takes_checkpoints_dtype(config):
            dtype = cast("backbones.HuggingFaceBackbone", self[recipe_of(config)]).resolved_dtype
        return replace(config, backbone=replace(config.backbone, dtype=dtype))

    def layers(self, config: Config, twin: str | None = None) -> list[Layer]:
        """The layer that a cell probes or those that it mixes, or the same of a random twin."""
        recipe = recipe_of(config, twin)
        if registry.task_entry(config.task).reads_embeddings(config.data.level):
            return [Layer(recipe, 0)]
        return [Layer(recipe, number) for number in layers_of(config, self[recipe])]

    def layer(self, config: Config, twin: str | None = None) -> Layer:
        """The highest of `layers`."""
        return self.layers(config, twin)[-1]

    def width(self, layer: Layer) -> int:
        return self[layer.recipe].widths[layer.number]

    def source(self, layer: Layer) -> Source:
        return Source(self[layer.recipe], layer.number)


def source_of(config: Config, loaded: Loaded | None = None) -> Source:
    built = Backbones(loaded)
    return built.source(built.layer(config))
