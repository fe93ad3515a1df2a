"""Which character stands at each position of a token, counted from either end."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backbones.base import Backbone
from datamodules.spelling.folds import Fold
from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.tokens import CharacterDataModule
from lightprobe.config.schema import Config
from lightprobe.outcome import Baseline
from lightprobe.saved_probe import SavedProbe
from lightprobe.tasks.base import Predictions
from lightprobe.tasks.baselines import majority
from lightprobe.tasks.surface import SurfaceTask
from probes import ClassifierProbe, Member
from probes.networks.layers import fixed_readout

MIN_COVERAGE = 0.9
"""Below this share of the lexicon's characters, a model's own vectors are too few to score with."""
LEARNED = (
    "The model has no vectors for the characters of these words, so the class vectors are learned."
)


class CharacterTask(SurfaceTask):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._vectors: dict[int, dict[str, Tensor]] = {}
        self._readouts: dict[int, nn.Linear] = {}

    def fold_data(
        self, lexicon: Lexicon, fold: Fold, options: dict[str, Any]
    ) -> CharacterDataModule:
        known = self._character_vectors(lexicon.sources[0].backbone)
        text = "".join(lexicon.surfaces)
        covered = sum(c in known or c.lower() in known for c in text) >= MIN_COVERAGE * len(text)
        if not covered and LEARNED not in self.notes:
            self.notes.append(LEARNED)
        positions, classes = self.config.data.positions, sorted(known) if covered else None
        return CharacterDataModule(lexicon, fold, positions=positions, classes=classes, **options)

    def readout(self, data: Any, source: int) -> nn.Linear | None:
        if LEARNED in self.notes:
            return None
        backbone = data.sources[source].backbone
        if id(backbone) not in self._readouts:
            known = self._character_vectors(backbone)
            vectors = torch.stack([known[character] for character in data.classes])
            if self.config.data.standardise:  # T5's embeddings are 400 times as long as BERT's.
                vectors = vectors / vectors.norm(dim=1).mean()
            self._readouts[id(backbone)] = fixed_readout(vectors)
        return self._readouts[id(backbone)]

    def outputs(self, data: Any) -> int:
        return len(data.classes)

    def probe(self, members: Sequence[Member], data: Any) -> ClassifierProbe:
        return ClassifierProbe(members)

    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]:
        return [majority(data, split, head)]

    def trivial_loss(self, data: Any, head: int) -> float:
        return math.log2(len(data.classes))

    def head_groups(self, heads: Sequence[str]) -> dict[str, list[str]]:
        return {
            "forward": [head for head in heads if int(head) > 0],
            "backward": [head for head in heads if int(head) < 0],
        }

    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        guesses = {head: own["label"].tolist() for head, own in predictions.items()}
        for index, token in enumerate(self.test_tokens(data)):
            asked = [head for head in guesses if abs(int(head)) <= len(token["surface"])]
            yield token | {
                "gold": {h: token["surface"][int(h) - (int(h) > 0)] for h in asked},
                "predicted": {h: data.classes[guesses[h][index]] for h in asked},
            }

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> dict[str, str]:
        return {head: saved.classes[saved(vectors, head).argmax()] for head in saved.heads}

    def _character_vectors(self, backbone: Backbone) -> dict[str, Tensor]:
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
