"""The user's own labels, classes or numbers, with one vector for each."""

from collections.abc import Iterator
from typing import TypeVar

from torch import Tensor

from datamodules.tables.datamodule import ItemDataModule
from lightprobe.config import registry
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.outcome import Record, rounded
from lightprobe.targets.base import Target
from lightprobe.targets.classes import Classes
from lightprobe.targets.quantities import Quantities
from lightprobe.tasks.base import Predictions, TrainedTask
from lightprobe_core.errors import UserError

Items = TypeVar("Items", bound=ItemDataModule)


class LabelTask(TrainedTask[Items]):
    probe_target: Target[Items] = Classes()
    scores_words = False

    def use_numbers(self, several: bool = False) -> None:
        # Squared errors in different units have no meaningful mean.
        self.probe_target = Quantities("r2" if several else "mse", scaled=True)
        for name, score in registry.scores_of(self.config.scores).items():
            if score.needs_classes:
                raise UserError(f"scores: {name} needs classes, and the labels are numbers.")

    def records_of(self, data: Items, split: str, predictions: Predictions) -> Iterator[Record]:
        if data.classes:
            own = predictions[""]
            for row, (gold, label) in enumerate(
                zip(data.names[split], own["label"].tolist(), strict=True)
            ):
                line: Record = {"gold": gold, "predicted": data.classes[label]}
                [line["probability"]] = rounded(own["probability"][row, None])
                if "probabilities" in own:
                    line["probabilities"] = dict(
                        zip(data.classes, rounded(own["probabilities"][row]), strict=True)
                    )
                yield line
            return
        values = zip(*(own["value"].tolist() for own in predictions.values()), strict=True)
        for gold, predicted in zip(data.names[split], values, strict=True):
            if isinstance(gold, tuple):
                yield {
                    "gold": dict(zip(data.heads, gold, strict=True)),
                    "predicted": dict(zip(data.heads, predicted, strict=True)),
                }
            else:
                yield {"gold": gold, "predicted": predicted[0]}

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> object:
        if saved.classes:
            return cls.probe_target.decode(saved(vectors), saved.classes)[0]
        values = {head: float(saved(vectors, head)) for head in saved.heads}
        return values.get("", values)
