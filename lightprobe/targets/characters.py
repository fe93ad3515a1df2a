"""Characters as classes, scored against the model's own vectors for them where it has some."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from backbones.base import Backbone
from datamodules import CharacterDataModule
from lightprobe.targets.classes import Classes
from probes.networks.layers import fixed_readout


class Characters(Classes[CharacterDataModule]):
    def __init__(self) -> None:
        self._vectors: dict[int, dict[str, Tensor]] = {}
        self._readouts: dict[int, nn.Linear] = {}

    def vectors(self, backbone: Backbone) -> dict[str, Tensor]:
        """The mean embedding of each character's tokens, such as `s` and `##s`."""
        if id(backbone) not in self._vectors:
            rows = defaultdict(list)
            if backbone.has_token_table:
                table = backbone.token_table()
                for row, surface in enumerate(table.surfaces):
                    if len(surface) == 1:
                        rows[surface].append(row)
            self._vectors[id(backbone)] = {c: table.vectors[own].mean(0) for c, own in rows.items()}
        return self._vectors[id(backbone)]

    def readout(self, data: CharacterDataModule, source: int) -> nn.Linear | None:
        if not data.has_given_classes:
            return None
        backbone = data.sources[source].backbone
        if id(backbone) not in self._readouts:
            known = self.vectors(backbone)
            vectors = torch.stack([known[character] for character in data.classes])
            if data.standardise:  # T5's embeddings are 400 times as long as BERT's.
                vectors = vectors / vectors.norm(dim=1).mean()
            self._readouts[id(backbone)] = fixed_readout(vectors)
        return self._readouts[id(backbone)]

    def head_groups(self, heads: Sequence[str]) -> dict[str, list[str]]:
        return {
            "forward": [head for head in heads if int(head) > 0],
            "backward": [head for head in heads if int(head) < 0],
        }
