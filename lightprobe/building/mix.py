"""A learned, weighted sum of all the layers."""

from collections.abc import Sequence

from torch import nn

from backbones.base import Backbone
from lightprobe.building.blends import Blend, every_layer
from lightprobe.core.errors import UserError
from probes.networks.mixing import MixingMember, ScalarMix


class Mix(Blend):
    member = MixingMember

    def layers(self, backbone: Backbone) -> list[int]:
        layers = every_layer(backbone)
        widths = [backbone.widths[number] for number in layers]
        if len(layers) < 2 or len(set(widths)) > 1:
            raise UserError(
                f"backbone.layer=mix needs two or more layers of one width. Those of "
                f"{backbone.name} have: {', '.join(map(str, widths))}."
            )
        return layers

    def under(self, network: nn.Module, layers: Sequence[int]) -> nn.Module:
        return nn.Sequential(ScalarMix(layers), network) if layers else network
