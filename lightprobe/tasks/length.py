"""How many characters a token has."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from datamodules.spelling.folds import Fold
from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.tokens import LengthDataModule
from lightprobe.outcome import Baseline
from lightprobe.saved_probe import SavedProbe
from lightprobe.tasks.base import Predictions, real_labels
from lightprobe.tasks.baselines import constant_numbers
from lightprobe.tasks.surface import SurfaceTask
from probes import Levels, Member, RegressionProbe


class LengthTask(SurfaceTask):
    headline = "mse"

    def fold_data(self, lexicon: Lexicon, fold: Fold, options: dict[str, Any]) -> LengthDataModule:
        return LengthDataModule(lexicon, fold, **options)

    def shown_labels(self, surfaces: Sequence[str]) -> list[str]:
        return [f"length {len(surface)}" for surface in surfaces]

    def outputs(self, data: Any) -> int:
        return 1

    def probe(self, members: Sequence[Member], data: Any) -> RegressionProbe:
        lengths = torch.from_numpy(real_labels(data, "train")).float()
        return RegressionProbe(members, Levels.spanning(lengths))

    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]:
        return constant_numbers(real_labels(data, "train"), real_labels(data, split))

    def trivial_loss(self, data: Any, head: int) -> float:
        return self.baselines(data, head, "test")[0].value

    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        values = predictions[""]["value"].tolist()
        for token, value in zip(self.test_tokens(data), values, strict=True):
            yield token | {"gold": len(token["surface"]), "predicted": round(value, 4)}

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> float:
        return float(saved(vectors))
