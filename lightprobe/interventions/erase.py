"""Erase the label from a layer, and see how much worse the model predicts text.

Erasing anything costs a model something, so erasers of control labels give the damage of chance. A
fresh linear probe on the erased vectors shows whether the label is really gone.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from backbones.editor import Edit
from backbones.scoring import NO_WORD, token_losses
from datamodules.classes import control_labels, has_target
from datamodules.splitting import SPLITS
from datamodules.treebanks.sentences import TaggingDataModule
from datamodules.vectors.examples import NO_TARGET
from datamodules.vectors.matrix import Matrix
from lightprobe.fitting.fit import Fitter, Probe
from lightprobe.interventions.base import Intervention, Measured, ProbedLayer
from lightprobe.interventions.verdicts import Judgement, Means, as_json, in_bits, judge
from probes import ExactFit, Member, feed_forward
from probes.erasure import ROWS_AT_ONCE, Eraser, fit_erasers

REAL, SHUFFLED = "erased", "control"
"""Erasers go by the names that begin their keys in a result."""
MIN_DRAWS, MAX_DRAWS = 5, 20
"""Of `word_type` labels. Their damages differ severalfold with the labels that the commonest words
happen to get, and the more so the fewer directions are erased."""
WORD_TYPES = {"word_type": 0} | {f"word_type_{draw}": draw for draw in range(1, MAX_DRAWS)}
"""By name, what each draw adds to the seed. Only the first's numbers are stored."""
STORED = (REAL, SHUFFLED, "word_type")
REPEATED_FORMS = 0.1
"""Where fewer of a table's rows repeat a word or text, `word_type` labels are only a shuffle."""
MAX_CLASSES_SHOWN = 100
FRESH_PENALTY = 1e-3
"""Weak enough to find what is left. A search would take the strongest, and so prove nothing."""
LEFT_AFTER_ERASING = 0.02
"""Of accuracy or R2, above a constant's."""
CONCLUSIONS = {
    "used": "Used: the model's predictions depend on what was erased.",
    "unclear": "Unclear.",
    "not used": "Not used, as far as the model's loss shows.",
}


class FreshScores(TypedDict, total=False):
    """A new probe's test accuracy or R2 on erased vectors, beside the best constant's.

    Over several quantities they are means. A constant quantity has no R2, and then this is empty.
    """

    fresh_metric: str
    fresh_score: float
    fresh_constant: float


class Erase(Intervention):
    description = (
        "We erased the label from the probed layer with LEACE (Belrose et al. 2023), fitted to the "
        "training vectors, and measured the language model's loss on the test texts. The control "
        "was an eraser fitted to shuffled labels and, for labels of words, erasers fitted to "
        "arbitrary labels of word types."
    )
    effect, control = "damage_bits", "control_damage_bits"
    unit = "added loss (bits/token)"
    doing, control_label = "erasing", "an eraser of shuffled labels"

    def measure(self, cells: Sequence[ProbedLayer]) -> list[Measured]:
        erasers: dict[int, dict[str, Eraser]] = {}
        for source in dict.fromkeys(cell.source for cell in cells):
            names = [name for cell in cells if cell.source == source for name in self._names(cell)]
            erasers[source] = self._fit_erasers(source, list(dict.fromkeys(names)))
        edits = {
            (cell.source, name): self._edit(cell.layer, erasers[cell.source][name])
            for cell in cells
            for name in self._names(cell)
        }
        passages, seed = self.passages, self.task.config.data.seed
        losses = token_losses(self.editor, passages.texts, [*edits.values()], seed)
        clean, edited = losses.bits[0], dict(zip(edits, losses.bits[1:], strict=True))
        groups = passages.groups[losses.texts]
        classes = np.where(losses.words == NO_WORD, NO_TARGET, passages.classes[losses.words])
        fresh = {source: self._probe_again(source, erasers[source][REAL]) for source in erasers}

        results = []
        for cell in cells:
            eraser = cell.probe.edits.eraser = erasers[cell.source][REAL].to("cpu")
            bits = {name: edited[cell.source, name] for name in self._names(cell)}
            results.append(
                {
                    **_summary(groups, clean, bits, fresh[cell.source]),
                    "rank": eraser.rank,
                    "tokens": len(clean),
                    **fresh[cell.source],
                    "by_class": _by_class(
                        groups, _damages(clean, bits), classes, self.data.classes
                    ),
                }
            )
        return results

    @classmethod
    def finding(cls, measured: Mapping[str, Any]) -> str:
        text = (
            f"Erasing the label adds {in_bits(measured, cls.effect)} to the model's loss of "
            f"{measured['clean_bits']:.2f} bits per token, and erasing shuffled labels adds "
            f"{in_bits(measured, cls.control)}."
        )
        if "word_type_bits" in measured:
            text += f" Erasing word_type labels adds {in_bits(measured, 'word_type_damage_bits')}."
        text += f" Chance, the most that any control does, is {measured['chance_bits']:.3g} bits."
        if "fresh_score" in measured:
            text += (
                f" A fresh linear probe then gets {measured['fresh_metric']} "
                f"{measured['fresh_score']:z.3f}, and a constant {measured['fresh_constant']:z.3f}."
            )
        return f"{text} {CONCLUSIONS[measured['verdict']]} {measured['reason']}"

    def _names(self, cell: ProbedLayer) -> list[str]:
        """Of the erasers. Erasing any labels of words costs a model some of the words' identity."""
        forms = self.data.forms("train")
        if (
            isinstance(self.data, TaggingDataModule)
            or len(set(forms)) < (1 - REPEATED_FORMS) * len(forms)
            or "word_type" in cell.config.controls
        ):
            rank = max(len(self.data.classes) - 1, len(self.data.subtasks))
            draws = max(MAX_DRAWS // rank, MIN_DRAWS)
            return [REAL, SHUFFLED, *list(WORD_TYPES)[:draws]]
        return [REAL, SHUFFLED]

    def _fit_erasers(self, source: int, names: Sequence[str]) -> dict[str, Eraser]:
        data = self.data
        vectors, rows = self._raw_vectors("train", source)
        by_subtask = [data.real_labels("train", subtask) for subtask in range(len(data.subtasks))]
        labelled, forms = has_target(by_subtask[0]), data.forms("train")

        def labels(name: str) -> np.ndarray:
            control = "word_type" if name in WORD_TYPES else "shuffle"
            seed = data.seed + WORD_TYPES.get(name, 0)
            columns = [
                real if name == REAL else control_labels(control, real, real, forms, seed)
                for real in by_subtask
            ]
            is_one_class = data.classes and len(columns) == 1
            return (columns[0] if is_one_class else np.stack(columns, 1).astype(float))[labelled]

        erasers = fit_erasers(vectors, [*map(labels, names)], rows[labelled], data.device)
        return dict(zip(names, erasers, strict=True))

    def _edit(self, layer: int, eraser: Eraser) -> Edit:
        erase = eraser.to(self.data.device, torch.float32)
        return Edit(layer, lambda states, _: erase(states))

    def _probe_again(self, source: int, eraser: Eraser) -> FreshScores:
        data = self.data.with_vectors(
            {split: self._erased(split, source, eraser) for split in SPLITS}
        )
        metric, constant = ("accuracy", "majority") if data.classes else ("r2", "best_constant")
        scores, constants = [], []
        for subtask in range(len(data.subtasks)):
            target = self.task.probe_target.of_subtask(subtask)
            fitter, readout = Fitter(self.task, target, data), target.readout(data, 0)
            network = feed_forward([data.dim, target.outputs(data)])
            member = Member(nn.Sequential(network, readout) if readout else network, labels=subtask)
            bank = fitter.bank([member])
            fitter.trainer("fresh probe", [ExactFit([FRESH_PENALTY])]).fit(bank, datamodule=data)
            [outcome] = fitter.test(bank, [Probe(source=0, subtask=subtask)])
            if metric in outcome.metrics:
                scores.append(outcome.metrics[metric])
                constants += [value for name, _, value in outcome.baselines if name == constant]
        if not scores:
            return {}
        return FreshScores(
            fresh_metric=metric, fresh_score=fmean(scores), fresh_constant=fmean(constants)
        )

    def _erased(self, split: str, source: int, eraser: Eraser) -> Tensor:
        """[items, dim]. They keep their old scale, so that rounding is not blown up."""
        statistics = self.data.statistics
        scale = statistics.deviation[source].cpu() if statistics else 1
        vectors, rows = self._raw_vectors(split, source)
        erase, erased = eraser.to(vectors.device), torch.empty(len(rows), vectors.shape[1])
        for part, chunk in zip(erased.split(ROWS_AT_ONCE), rows.split(ROWS_AT_ONCE), strict=True):
            part.copy_((erase(vectors[chunk].double()) - erase.mean).cpu() / scale)
        return erased

    def _raw_vectors(self, split: str, source: int) -> tuple[Matrix, Tensor]:
        """The vectors [rows, dim] as the model gave them, and the row of each label [items]."""
        examples = self.data.splits[split]
        return examples.vectors.matrices[source], torch.from_numpy(examples.labelled_rows.copy())


def is_still_read(measured: Mapping[str, Any]) -> bool:
    """Whether a fresh probe finds the label in the erased vectors."""
    return measured.get("fresh_score", 0) > measured.get("fresh_constant", 0) + LEFT_AFTER_ERASING


def _summary(
    groups: np.ndarray, clean: np.ndarray, bits: Mapping[str, np.ndarray], fresh: FreshScores
) -> Measured:
    """All are [tokens]. `clean` is the loss with no edit, and `bits` that under each eraser."""
    stored = [name for name in STORED if name in bits]
    values = {"clean_bits": clean} | {f"{name}_bits": bits[name] for name in stored}
    values |= _damages(clean, bits)
    by_control = {name: float((bits[name] - clean).mean()) for name in bits if name != REAL}
    worst = max(by_control, key=by_control.__getitem__)
    means = Means(groups, values | {"worst": bits[worst]})

    estimates = {key: means[key] for key in values}
    above = {}
    for name, described in {SHUFFLED: "shuffled labels", "word_type": "word_type labels"}.items():
        if name in stored:
            margin = means.difference(f"{REAL}_bits", f"{name}_bits")
            estimates[f"above_{name}_bits"], above[described] = margin, margin.interval
    if worst not in stored:
        margin = means.difference(f"{REAL}_bits", "worst")
        above["the most harmful word_type labels"] = margin.interval

    chance = max(map(abs, by_control.values()))
    judged = judge(*estimates["damage_bits"], chance, above)
    if judged.verdict == "not used" and is_still_read(fresh):
        judged = Judgement("unclear", "A fresh probe still reads the label, so it was not erased.")
    return as_json(estimates) | {"chance_bits": chance} | judged._asdict()


def _damages(clean: np.ndarray, bits: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """[tokens]: what each stored eraser adds to the loss, under its key in a result."""
    return {
        "damage_bits" if name == REAL else f"{name}_damage_bits": bits[name] - clean
        for name in STORED
        if name in bits
    }


def _by_class(
    groups: np.ndarray, damages: Mapping[str, np.ndarray], classes: np.ndarray, names: Sequence[str]
) -> dict[str, Measured]:
    """By the class of the word that a token belongs to, for the commonest classes."""
    counts = np.bincount(classes[classes != NO_TARGET], minlength=len(names))[: len(names)]
    commonest = np.argsort(-counts, kind="stable")[:MAX_CLASSES_SHOWN]
    shown = sorted(label for label in commonest if counts[label])
    values = {
        (label, key): np.where(classes == label, damage, np.nan)
        for label in shown
        for key, damage in damages.items()
    }
    means = Means(groups, values)
    return {
        names[label]: {"tokens": int(counts[label])}
        | as_json({key: means.get((label, key)) for key in damages})
        for label in shown
    }
