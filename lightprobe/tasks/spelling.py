"""What a token's vector holds of its spelling: length, letters, substrings and characters.

The tasks follow Hiraoka and Okazaki (2024), and `presence` Kaushal and Mahowald (2022). All read a
lexicon, of a model's tokens or of a word list, which is cut into folds.
"""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from backbones.base import Backbone
from backbones.text import Text
from datamodules.base import ProbeDataModule
from datamodules.formats.word_lists import WordList, load_word_list
from datamodules.spelling.lexicon import Lexicon, make_folds, require_encoder, sample_texts
from datamodules.spelling.substrings import SubstringDataModule
from datamodules.spelling.tokens import (
    CharacterDataModule,
    FoldDataModule,
    FoldOptions,
    LengthDataModule,
    PresenceDataModule,
)
from datamodules.splitting import BALANCED, TUNING, Fold
from datamodules.vectors.examples import NO_TARGET
from datamodules.vectors.sources import Source
from lightprobe.config.data_keys import DataConfig
from lightprobe.config.schema import Config
from lightprobe.outcome import Baseline, Leak, Point, Record, rounded
from lightprobe.tasks.base import Predictions, Preview, TrainedTask
from lightprobe.tasks.targets import Classes, Quantities, Target
from probes import BinaryProbe, Member, ProbeBank
from probes.networks.layers import fixed_readout

PAPER_WIDTH = 2096
"""Of the MLP in Hiraoka and Okazaki (2024)."""
MIN_COVERAGE = 0.9
"""Below this share of the lexicon's characters, a model's own vectors are too few to score with."""
NO_CHARACTER_VECTORS = (
    "The model has no vectors for the characters of these words, so the class vectors are learned."
)
FoldData = TypeVar("FoldData", bound=FoldDataModule)


class SpellingTask(TrainedTask[FoldData]):
    """What the four tasks share. Each makes the DataModule of a fold, and writes its records."""

    has_folds = True
    default_hidden = PAPER_WIDTH

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.word_list = None
        if config.data.level == "word":
            self.word_list, self.files = read_word_list(config.data)

    @abstractmethod
    def fold_data(self, lexicon: Lexicon, fold: Fold, options: FoldOptions) -> FoldData: ...

    def prepare(self, sources: Sequence[Source]) -> Mapping[str, Sequence[Text]]:
        backbone, data = sources[0].backbone, self.config.data
        if self.word_list is None:
            if not backbone.has_token_table:
                Backbone.token_table(backbone)  # Raises the refusal.
            return {}
        require_encoder(backbone)
        texts = sample_texts(self.word_list, data.limit, data.seed)
        self._cut([text.string for text in texts])  # Refuses too few words for the folds.
        return {"list": texts}

    def preview(self, sources: Sequence[Source]) -> Preview:
        """Of the first fold."""
        data, listed = self.config.data, self.prepare(sources)
        if self.word_list is None:
            lexicon = Lexicon.of_subwords(sources, limit=data.limit, seed=data.seed)
        else:
            words = [text.string for text in listed["list"]]
            skipped = self.word_list.counts
            lexicon = Lexicon(words, words, list(sources), lambda: ([], [skipped]))
        first = self.fold_data(lexicon, self._cut(lexicon.surfaces)[0], self.data_options(()))
        first.labelled_rows()  # Refuses too few words, and counts what is left out.
        texts = {
            split: [Text.from_words([surface]) for surface in surfaces]
            for split, surfaces in first.surfaces.items()
        }
        labels = self.shown_labels(first.surfaces["train"])
        tokens = None if self.word_list else [lexicon.tokens[row] for row in first.fold["train"]]
        counts = lexicon.source_counts[0] + first.counts
        return Preview(
            texts, ([label] for label in labels), Counter(labels), counts, tokens, ignores_case=True
        )

    def shown_labels(self, surfaces: Sequence[str]) -> list[str]:
        """For `lightprobe check`. Empty if a word has no one label."""
        return []

    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[FoldData]:
        data = self.config.data
        if self.word_list is None:
            lexicon = Lexicon.of_subwords(sources, limit=data.limit, seed=data.seed)
        else:
            lexicon = Lexicon.of_words(
                self.word_list,
                sources,
                limit=data.limit,
                seed=data.seed,
                max_unknown=data.max_unknown,
                accelerator=self.config.trainer.accelerator,
            )
        for fold in self._cut(lexicon.surfaces)[: data.run_folds]:
            yield self.fold_data(lexicon, fold, self.data_options(controls))

    def data_options(self, controls: Sequence[str]) -> FoldOptions:
        return {**super().data_options(controls), "sample_seed": self.config.data.seed}

    def leaks(self, data: FoldData) -> dict[str, Leak]:
        known = {surface.casefold() for surface in data.surfaces["train"]}
        test = data.surfaces["test"]
        return {"test": Leak(sum(surface.casefold() in known for surface in test) / len(test))}

    def test_tokens(self, data: FoldData) -> Iterator[tuple[Record, str]]:
        """How each line of the predictions begins, and its surface."""
        for row, surface in zip(data.fold["test"], data.surfaces["test"], strict=True):
            yield {"token": data.lexicon.tokens[row], "surface": surface}, surface

    def _cut(self, surfaces: Sequence[str]) -> list[Fold]:
        data = self.config.data
        return make_folds(surfaces, data.folds, grouped=data.group_folds, seed=data.seed)


class LengthTask(SpellingTask[LengthDataModule]):
    """How many characters a token has."""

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


class YesOrNo(Target[ProbeDataModule]):
    """A question with two answers, on which training is balanced."""

    answer = "yes_or_no"

    def __init__(self, headline: str) -> None:
        self.headline = headline

    def outputs(self, data: ProbeDataModule) -> int:
        return 1

    def probe(self, members: Sequence[Member], data: ProbeDataModule) -> BinaryProbe:
        return BinaryProbe(members)

    def baselines(self, data: ProbeDataModule, subtask: int, split: str) -> list[Baseline]:
        labels, sampled = data.real_labels(split, subtask), data.splits[split].weights
        weights = np.where(labels, labels != NO_TARGET, 1 if sampled is None else sampled)
        yes = float(np.average(labels, weights=weights))
        no = 1 - yes
        return [
            Baseline("always_yes", "f1_positive", 2 * yes / (1 + yes)),
            Baseline("chance", "average_precision", yes),
            Baseline("always_no", "f1_weighted", no * 2 * no / (1 + no)),
            Baseline("coin", "f1_macro", yes / (2 * yes + 1) + no / (2 * no + 1)),
            Baseline("majority", "accuracy", max(yes, no)),
            Baseline("chance_auroc", "auroc", 0.5),
        ]

    def trivial_loss(self, data: ProbeDataModule, subtask: int) -> float:
        return 1


class PresenceTask(SpellingTask[PresenceDataModule]):
    """Whether a token contains each letter. Each letter is a subtask."""

    probe_target = YesOrNo("f1_macro")
    default_hidden = 256

    def fold_data(self, lexicon: Lexicon, fold: Fold, options: FoldOptions) -> PresenceDataModule:
        return PresenceDataModule(lexicon, fold, letters=self.config.data.letters, **options)

    def records_of(
        self, data: PresenceDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        logits = {letter: predicted["logit"] for letter, predicted in predictions.items()}
        answers = {letter: (logit > 0).tolist() for letter, logit in logits.items()}
        probabilities = {letter: rounded(logit.sigmoid()) for letter, logit in logits.items()}
        for index, (line, surface) in enumerate(self.test_tokens(data)):
            yield line | {
                "gold": [letter for letter in answers if letter in surface.lower()],
                "predicted": [letter for letter in answers if answers[letter][index]],
                "probabilities": {letter: probabilities[letter][index] for letter in probabilities},
            }


class RareYes(YesOrNo):
    """Its test is not balanced, so one half is the wrong threshold, and dev gives a better."""

    def calibrate(self, bank: ProbeBank, data: ProbeDataModule, config: Config) -> dict[int, Point]:
        if not (TUNING in data.splits and isinstance(bank, BinaryProbe)):
            return {}
        bank.tune_thresholds(data.evaluation[TUNING])
        return {
            member: {"tuned_threshold": threshold} for member, threshold in bank.thresholds.items()
        }

    def misleading_on(self, split: str) -> Sequence[str]:
        return ["f1_tuned"] if split == BALANCED else []

    def baselines(self, data: ProbeDataModule, subtask: int, split: str) -> list[Baseline]:
        always_yes, *others = super().baselines(data, subtask, split)
        return [always_yes, *others, always_yes._replace(metric="f1_tuned")]


class SubstringTask(SpellingTask[SubstringDataModule]):
    """Whether one token lies inside another."""

    probe_target = RareYes("f1_positive")

    def fold_data(self, lexicon: Lexicon, fold: Fold, options: FoldOptions) -> SubstringDataModule:
        data = self.config.data
        return SubstringDataModule(
            lexicon,
            fold,
            negatives=data.negatives,
            max_train_pairs=data.max_train_pairs,
            max_test_pairs=data.max_test_pairs,
            **options,
        )

    def records_of(
        self, data: SubstringDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        """A line for each word, since there are millions of pairs."""
        test, said_yes = data.splits["test"], predictions[""]["logit"].numpy() > 0
        assert test.groups is not None
        assert test.weights is not None
        positive, words = data.real_labels("test") == 1, len(data.fold["test"])
        parts: list[dict[str, list[str]]] = [{"found": [], "missed": []} for _ in range(words)]
        for pair in np.flatnonzero(positive):
            part = data.lexicon.tokens[test.rows[pair, 1]]
            parts[test.groups[pair]]["found" if said_yes[pair] else "missed"].append(part)
        alarms = np.bincount(test.groups, test.weights * (said_yes & ~positive), words).tolist()
        for (line, _), substrings, count in zip(self.test_tokens(data), parts, alarms, strict=True):
            yield {**line, **substrings, "false_alarms": round(count)}


class Characters(Classes[CharacterDataModule]):
    """Characters as classes, scored against the model's own vectors for them where it has some."""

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
            self._vectors[id(backbone)] = {
                character: table.vectors[rows[character]].mean(0) for character in rows
            }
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

    def subtask_groups(self, subtasks: Sequence[str]) -> dict[str, list[str]]:
        return {
            "forward": [position for position in subtasks if int(position) > 0],
            "backward": [position for position in subtasks if int(position) < 0],
        }


class CharacterTask(SpellingTask[CharacterDataModule]):
    """Which character stands at a position, counted from either end. Each position is a subtask."""

    probe_target: Characters = Characters()

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.probe_target = Characters()  # It keeps this run's vectors.

    def fold_data(self, lexicon: Lexicon, fold: Fold, options: FoldOptions) -> CharacterDataModule:
        known = self.probe_target.vectors(lexicon.sources[0].backbone)
        text = "".join(lexicon.surfaces)
        covered = sum(c in known or c.lower() in known for c in text) >= MIN_COVERAGE * len(text)
        if not covered and NO_CHARACTER_VECTORS not in self.notes:
            self.notes.append(NO_CHARACTER_VECTORS)
        positions, classes = self.config.data.positions, sorted(known) if covered else None
        return CharacterDataModule(lexicon, fold, positions=positions, classes=classes, **options)

    def records_of(
        self, data: CharacterDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        labels, probabilities = {}, {}
        for position, predicted in predictions.items():
            labels[position] = predicted["label"].tolist()
            probabilities[position] = rounded(predicted["probability"])
        for index, (line, surface) in enumerate(self.test_tokens(data)):
            asked = [position for position in labels if abs(int(position)) <= len(surface)]
            yield line | {
                "gold": {position: _character_at(surface, int(position)) for position in asked},
                "predicted": {
                    position: data.classes[labels[position][index]] for position in asked
                },
                "probability": {position: probabilities[position][index] for position in asked},
            }


def read_word_list(data: DataConfig) -> tuple[WordList, dict[str, str]]:
    """The list that the config names, and its file's digest."""
    words = load_word_list(data.name or "wiktionary", path=data.words, encoding=data.encoding)
    return words, {words.path.name: words.digest}


def _character_at(surface: str, position: int) -> str:
    """Positions count from 1 at the start, and from -1 at the end."""
    return surface[position - 1 if position > 0 else position]
