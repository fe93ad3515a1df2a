"""How many characters a token has."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.tokens import FoldOptions, LengthDataModule
from datamodules.splitting import Fold
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.outcome import Record
from lightprobe.targets.quantities import Quantities
from lightprobe.tasks.base import Predictions
from lightprobe.tasks.surface import SurfaceTask


class LengthTask(SurfaceTask[LengthDataModule]):
    probe_target = Quantities()

    def fold_data(self, lexicon: Lexicon, fold: Fold, options: FoldOptions) -> LengthDataModule:
        return LengthDataModule(lexicon, fold, **options)

    def shown_labels(self, surfaces: Sequence[str]) -> list[str]:
        return [f"length {len(surface)}" for surface in surfaces]

    def records_of(
        self, data: LengthDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        values = predictions[""]["value"].tolist()
        for (line, surface), value in zip(self.test_tokens(data), values, strict=True):
            yield line | {"gold": len(surface), "predicted": round(value, 4)}

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> float:
        return float(saved(vectors))
