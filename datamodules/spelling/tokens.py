"""DataModules over one fold of a lexicon: length, characters and letters."""

import hashlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Unpack

import numpy as np

from backbones.text import Text
from datamodules.base import BatchOptions, DataOptions, ProbeDataModule
from datamodules.spelling.lexicon import Lexicon
from datamodules.splitting import Fold
from datamodules.vectors.examples import NO_TARGET, Examples
from lightprobe_core.errors import UserError

DEFAULT_LETTER_COUNT = 26


class FoldOptions(BatchOptions, total=False):
    sample_seed: int


class FoldDataModule(ProbeDataModule):
    """One fold of a lexicon. The other options are those of `ProbeDataModule`.

    Where a task samples its dev and test items, `sample_seed` picks them.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        fold: Fold,
        *,
        batch_size: int = 256,
        sample_seed: int = 0,
        **options: Unpack[DataOptions],
    ) -> None:
        super().__init__(batch_size=batch_size, **options)
        self.sample_seed = sample_seed
        self.lexicon = lexicon
        self.fold = fold
        self.sources = lexicon.sources
        self.surfaces = {
            split: [lexicon.surfaces[row] for row in rows] for split, rows in fold.items()
        }
        self.counts.update({f"{split}_words": len(rows) for split, rows in fold.items()})

    @abstractmethod
    def labelled_rows(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By split: rows of the lexicon, [examples] or [examples, 2], and [subtasks, examples]."""

    def texts(self) -> dict[str, list[Text]]:
        return self.lexicon.texts

    def build(self) -> dict[str, Examples]:
        self.source_counts = self.lexicon.source_counts
        self.fit_statistics(self.lexicon.matrices, self.fold["train"])
        vectors = self.vectors_of(self.lexicon.matrices)
        return {
            split: Examples(vectors, rows, labels, np.ones(len(rows), dtype=np.int64))
            for split, (rows, labels) in self.labelled_rows().items()
        }

    def forms(self, split: str) -> list[str]:
        return self.surfaces.get(split, [])

    def gold(self, split: str) -> str:
        """Answers follow from spellings, so only which items are asked about can differ."""
        examples = self.splits[split]
        asked = examples.labels[: len(self.subtasks)] != NO_TARGET
        return hashlib.sha256(examples.rows.tobytes() + asked.tobytes()).hexdigest()

    def keep_answerable(
        self, subtasks: Sequence[str], labels: dict[str, np.ndarray], what: str
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Set `subtasks` to those that have a target in every split, and count the others."""
        answerable = np.all([(part != NO_TARGET).any(axis=1) for part in labels.values()], axis=0)
        if not answerable.any():
            raise UserError(f"There are too few words to train and test any of the {what}.")
        self.subtasks = [
            subtask for subtask, keep in zip(subtasks, answerable, strict=True) if keep
        ]
        self.counts += Counter({f"skipped_{what}": len(subtasks) - len(self.subtasks)})
        return {split: (self.fold[split], part[answerable]) for split, part in labels.items()}


class LengthDataModule(FoldDataModule):
    """Labels each token of a lexicon with its number of characters."""

    def labelled_rows(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {
            split: (self.fold[split], np.array([[len(surface) for surface in surfaces]]))
            for split, surfaces in self.surfaces.items()
        }


class CharacterDataModule(FoldDataModule):
    """The character at each position: `1`, `2`, ... from the start, `-1`, ... from the end.

    A surface that is too short has no target. `classes` defaults to the training characters.
    A character that is no class takes its lower case's, if that is one, as in uncased models.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        fold: Fold,
        *,
        positions: int = 10,
        classes: Sequence[str] | None = None,
        **options: Unpack[FoldOptions],
    ) -> None:
        super().__init__(lexicon, fold, **options)
        self.positions = [sign * n for sign in (1, -1) for n in range(1, positions + 1)]
        self.has_given_classes = bool(classes)
        self.classes = classes or sorted(set("".join(self.surfaces["train"])))

    def labelled_rows(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        ids = {character: index for index, character in enumerate(self.classes)}
        labels = {}
        for split, surfaces in self.surfaces.items():
            labels[split] = np.full((len(self.positions), len(surfaces)), NO_TARGET)
            for row, position in zip(labels[split], self.positions, strict=True):
                for word, surface in enumerate(surfaces):
                    if len(surface) < abs(position):
                        continue
                    character = surface[position - 1 if position > 0 else position]
                    if character not in ids:
                        character = character.lower()
                        cause = "lowered_characters" if character in ids else "unseen_labels"
                        self.counts[f"{split}_{cause}"] += 1
                    row[word] = ids.get(character, len(ids))
        return self.keep_answerable([str(n) for n in self.positions], labels, "positions")


class PresenceDataModule(FoldDataModule):
    """Labels each token by whether each letter occurs in it, case ignored.

    Every split is balanced for every letter. `letters` defaults to the 26 that occur in the most
    words of the lexicon.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        fold: Fold,
        *,
        letters: str | None = None,
        **options: Unpack[FoldOptions],
    ) -> None:
        super().__init__(lexicon, fold, **options)
        if letters is None:
            seen = Counter[str]()
            for surface in lexicon.surfaces:
                seen.update(filter(str.isalpha, sorted(set(surface.lower()))))
            letters = "".join(sorted(dict(seen.most_common(DEFAULT_LETTER_COUNT))))
        self.letters = list(dict.fromkeys(letters.lower()))

    def labelled_rows(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        random = np.random.default_rng(self.sample_seed)
        labels = {}
        for split, surfaces in self.surfaces.items():
            lowered = [surface.lower() for surface in surfaces]
            labels[split] = np.full((len(self.letters), len(surfaces)), NO_TARGET)
            for row, letter in zip(labels[split], self.letters, strict=True):
                present = np.array([letter in surface for surface in lowered])
                size = min(present.sum(), (~present).sum())
                for answer in (0, 1):
                    row[random.choice(np.flatnonzero(present == answer), size, False)] = answer
        return self.keep_answerable(self.letters, labels, "letters")
