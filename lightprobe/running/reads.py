"""What one cell reads: its data, and the layers of its backbone and of any twins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.models import Layer
from lightprobe.running.inputs import Inputs, Reading
from lightprobe_core.errors import UserError


@dataclass(frozen=True)
class Reads:
    """All that one cell reads. The mappings are by twin, None being the cell's own backbone."""

    config: Config
    data: Reading
    probed: Mapping[str | None, Sequence[Layer]]
    """One, or those of a blend."""
    embeddings: Mapping[str | None, Layer]
    width: int

    @property
    def layers(self) -> list[Layer]:
        return [*chain(*self.probed.values()), *self.embeddings.values()]

    @property
    def stored(self) -> list[Layer]:
        """As the cache keeps them, with all of a layer's heads together."""
        return [Layer(recipe.all_heads, number) for recipe, number in self.layers]


def reads_of(config: Config, inputs: Inputs) -> Reads:
    backbones = inputs.backbones
    probed = {twin: backbones.layers(config, twin) for twin in (None, *registry.twins_of(config))}
    needy = [name for name, s in registry.scores_of(config.scores).items() if s.needs_embeddings]
    embeddings = {twin: Layer(own[0].recipe.residual, 0) for twin, own in probed.items() if needy}
    width = backbones.width(probed[None][0])
    if needy and backbones.width(embeddings[None]) != width:
        raise UserError(f"scores: {needy[0]} needs layer 0 to be as wide as what is probed.")
    return Reads(config, inputs.reading(config), probed, embeddings, width)
