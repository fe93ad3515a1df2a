"""Whether a token contains each letter (Kaushal and Mahowald 2022)."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from datamodules.spelling.folds import Fold
from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.tokens import PresenceDataModule
from lightprobe.outcome import Baseline
from lightprobe.saved_probe import SavedProbe
from lightprobe.tasks.base import Predictions
from lightprobe.tasks.baselines import constant_answers
from lightprobe.tasks.surface import SurfaceTask
from probes import BinaryProbe, Member


class PresenceTask(SurfaceTask):
    headline = "f1_macro"
    default_hidden = 256

    def fold_data(
        self, lexicon: Lexicon, fold: Fold, options: dict[str, Any]
    ) -> PresenceDataModule:
        return PresenceDataModule(lexicon, fold, letters=self.config.data.letters, **options)

    def outputs(self, data: Any) -> int:
        return 1

    def probe(self, members: Sequence[Member], data: Any) -> BinaryProbe:
        return BinaryProbe(members)

    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]:
        return constant_answers(0.5)  # Every split is balanced for every letter.

    def trivial_loss(self, data: Any, head: int) -> float:
        return 1

    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        answers = {letter: (own["logit"] > 0).tolist() for letter, own in predictions.items()}
        for index, token in enumerate(self.test_tokens(data)):
            yield token | {
                "gold": [letter for letter in answers if letter in token["surface"].lower()],
                "predicted": [letter for letter in answers if answers[letter][index]],
            }

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> list[str]:
        return [letter for letter in saved.heads if saved(vectors, letter) > 0]
