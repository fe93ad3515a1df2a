"""Which character stands at each position of a token, counted from either end."""

from collections.abc import Iterator

from torch import Tensor

from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.tokens import CharacterDataModule, FoldOptions
from datamodules.splitting import Fold
from lightprobe.config.schema import Config
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.outcome import Record, rounded
from lightprobe.targets.characters import Characters
from lightprobe.tasks.base import Predictions
from lightprobe.tasks.surface import SurfaceTask

MIN_COVERAGE = 0.9
"""Below this share of the lexicon's characters, a model's own vectors are too few to score with."""
LEARNED = (
    "The model has no vectors for the characters of these words, so the class vectors are learned."
)


class CharacterTask(SurfaceTask[CharacterDataModule]):
    probe_target: Characters = Characters()

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.probe_target = Characters()  # It keeps this run's vectors.

    def fold_data(self, lexicon: Lexicon, fold: Fold, options: FoldOptions) -> CharacterDataModule:
        known = self.probe_target.vectors(lexicon.sources[0].backbone)
        text = "".join(lexicon.surfaces)
        covered = sum(c in known or c.lower() in known for c in text) >= MIN_COVERAGE * len(text)
        if not covered and LEARNED not in self.notes:
            self.notes.append(LEARNED)
        positions, classes = self.config.data.positions, sorted(known) if covered else None
        return CharacterDataModule(lexicon, fold, positions=positions, classes=classes, **options)

    def records_of(
        self, data: CharacterDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        guesses = {head: own["label"].tolist() for head, own in predictions.items()}
        sure = {head: rounded(own["probability"]) for head, own in predictions.items()}
        for index, (line, surface) in enumerate(self.test_tokens(data)):
            asked = [head for head in guesses if abs(int(head)) <= len(surface)]
            yield line | {
                "gold": {h: surface[int(h) - (int(h) > 0)] for h in asked},
                "predicted": {h: data.classes[guesses[h][index]] for h in asked},
                "probability": {h: sure[h][index] for h in asked},
            }

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> dict[str, str]:
        return {head: saved.classes[saved(vectors, head).argmax()] for head in saved.heads}
