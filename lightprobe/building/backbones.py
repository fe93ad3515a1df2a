"""From `backbone.*` keys to backbones and their layers."""

from dataclasses import replace
from typing import Any

from backbones.base import Backbone
from datamodules.vectors.sources import Source
from lightprobe import registry
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError


class Backbones:
    """Builds each distinct backbone once, so that its layers share one pass."""

    def __init__(self) -> None:
        self._built: dict[tuple[Any, ...], Backbone] = {}

    def backbone(self, config: Config, twin: str | None = None) -> Backbone:
        settings = config.backbone
        entry = registry.backbone_entry(settings.kind)
        init: Any = twin or settings.init
        if init != "pretrained" and "init" not in entry.options:
            raise UserError(
                f"backbone.kind={settings.kind} takes no init, so it has no {init} twin."
            )
        seed = config.seed if settings.init_seed is None else settings.init_seed
        settings = replace(settings, init=init, init_seed=0 if init == "pretrained" else seed)
        options = {name: getattr(settings, name) for name in entry.options}
        key = (settings.kind, *options.values())
        if key not in self._built:
            self._built[key] = registry.load_target(entry)(**options)
        return self._built[key]

    def source(self, config: Config, twin: str | None = None) -> Source:
        """The layer that a cell probes, or the same layer of a random twin."""
        backbone = self.backbone(config, twin)
        if registry.task_entry(config.task).reads_embeddings(config.data.level):
            return Source(backbone, 0)
        return Source(backbone, backbone.resolve_layer(config.backbone.layer))

    def sources(self, config: Config) -> list[Source]:
        """Everything that a cell reads: its layer, its twins', and layer 0 for `conditional`."""
        sources = [self.source(config, twin) for twin in (None, *registry.twins_of(config))]
        if "conditional" in config.scores:
            sources += [Source(backbone, 0) for backbone, _ in sources]
        return sources


def source_key(source: Source) -> tuple[int, int]:
    """A backbone need not be hashable, and `Backbones` makes equal ones the same object."""
    return id(source.backbone), source.layer
