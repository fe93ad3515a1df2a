"""From `backbone.*` keys to backbones and their layers."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

from torch import nn

import backbones
from backbones.base import Backbone, Init
from datamodules.vectors.sources import Source
from lightprobe import registry
from lightprobe.building.blends import blend_of
from lightprobe.building.origins import build_backbone
from lightprobe.config.schema import DEFAULTS, Config
from lightprobe.core.errors import UserError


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
        return Recipe(self.kind, tuple((k, changes.get(k, x)) for k, x in self.options))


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
    return Recipe(settings.kind, tuple((name, getattr(settings, name)) for name in entry.options))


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

    def layers(self, config: Config, twin: str | None = None) -> list[Layer]:
        """The layer that a cell probes or those that it blends, or the same of a random twin."""
        recipe = recipe_of(config, twin)
        if registry.task_entry(config.task).reads_embeddings(config.data.level):
            return [Layer(recipe, 0)]
        return [Layer(recipe, number) for number in blend_of(config).layers(self[recipe])]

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
