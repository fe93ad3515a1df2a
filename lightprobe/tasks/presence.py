"""Whether a token contains each letter (Kaushal and Mahowald 2022)."""

from collections.abc import Iterator

from torch import Tensor

from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.tokens import FoldOptions, PresenceDataModule
from datamodules.splitting import Fold
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.outcome import Record, rounded
from lightprobe.targets.yes_or_no import YesOrNo
from lightprobe.tasks.base import Predictions
from lightprobe.tasks.surface import SurfaceTask


class PresenceTask(SurfaceTask[PresenceDataModule]):
    probe_target = YesOrNo("f1_macro")
    default_hidden = 256

    def fold_data(self, lexicon: Lexicon, fold: Fold, options: FoldOptions) -> PresenceDataModule:
        return PresenceDataModule(lexicon, fold, letters=self.config.data.letters, **options)

    def records_of(
        self, data: PresenceDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        answers = {letter: (own["logit"] > 0).tolist() for letter, own in predictions.items()}
        chances = {letter: rounded(own["logit"].sigmoid()) for letter, own in predictions.items()}
        for index, (line, surface) in enumerate(self.test_tokens(data)):
            yield line | {
                "gold": [letter for letter in answers if letter in surface.lower()],
                "predicted": [letter for letter in answers if answers[letter][index]],
                "probabilities": {letter: own[index] for letter, own in chances.items()},
            }

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> list[str]:
        return [letter for letter in saved.heads if saved(vectors, letter) > 0]
