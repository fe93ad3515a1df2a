"""What `backbone.layer` stands for: one layer by its number, or by name a blend of several."""

from collections.abc import Sequence

from torch import nn

from backbones.base import Backbone
from lightprobe import registry
from lightprobe.config.schema import Config
from probes.parts import Member


class Blend:
    """How a probe's input is made from layers. This one takes a single layer as it is.

    A subclass is given [words, dim, layers]. Its cells get the score that has its name.
    """

    member: type[Member] = Member

    def __init__(self, setting: int | str) -> None:
        self.setting = setting

    def layers(self, backbone: Backbone) -> list[int]:
        return [backbone.resolve_layer(int(self.setting))]

    def name(self, highest: int) -> int | str:
        """In ids and results, where a layer is counted from the embeddings."""
        return self.setting if isinstance(self.setting, str) else highest

    def under(self, network: nn.Module, layers: Sequence[int]) -> nn.Module:
        """The network, on top of whatever turns these layers into one vector."""
        return network


def blend_of(config: Config) -> Blend:
    layer = config.backbone.layer
    kind = registry.load_target(registry.BLENDS[layer]) if isinstance(layer, str) else Blend
    return kind(layer)


def every_layer(backbone: Backbone) -> list[int]:
    """All that have the backbone's site."""
    return [number for number, width in enumerate(backbone.widths) if width]
