"""What erasing a label costs a language model."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from backbones.editor import Edit
from backbones.scoring import NO_WORD, token_losses
from datamodules.classes import control_labels, has_target
from datamodules.treebanks.sentences import TaggingDataModule
from datamodules.vectors.examples import NO_TARGET
from lightprobe.interventions.base import Measured
from lightprobe.interventions.bench import Bench, Subject
from lightprobe.interventions.erase import is_still_read
from lightprobe.interventions.fresh_probe import probe_again
from lightprobe.interventions.verdicts import Estimates, Judgement, judge
from probes.erasure import Eraser, fit_erasers

REAL = "erased"
MIN_DRAWS, MAX_DRAWS = 5, 20
"""Of `word_type` labels. Their damages differ severalfold with the labels that the commonest words
happen to get, and the more so the fewer directions are erased."""
WORD_TYPES = {"word_type": 0} | {f"word_type_{draw}": draw for draw in range(1, MAX_DRAWS)}
"""By name, what each draw adds to the seed. Only the first's numbers are stored."""
STORED = (REAL, "control", "word_type")
REPEATED_FORMS = 0.1
"""Where fewer of a table's rows repeat a word or text, `word_type` labels are only a shuffle."""
MAX_CLASSES_SHOWN = 100


def measure_damage(bench: Bench, subjects: Sequence[Subject]) -> list[Measured]:
    by_source: dict[int, dict[str, Eraser]] = {}
    for source in dict.fromkeys(subject.source for subject in subjects):
        sharing = (subject for subject in subjects if subject.source == source)
        names = [name for subject in sharing for name in _names(bench, subject)]
        by_source[source] = _fit(bench, source, list(dict.fromkeys(names)))
    edits = {
        (subject.source, name): _edit(
            subject.layer, by_source[subject.source][name], bench.data.device
        )
        for subject in subjects
        for name in _names(bench, subject)
    }
    passages = bench.passages
    losses = token_losses(bench.editor, passages.texts, [*edits.values()], bench.config.data.seed)
    clean, edited = losses.bits[0], dict(zip(edits, losses.bits[1:], strict=True))
    groups = passages.groups[losses.texts]
    classes = np.where(losses.words == NO_WORD, NO_TARGET, passages.classes[losses.words])
    fresh = {source: probe_again(bench, source, own[REAL]) for source, own in by_source.items()}

    results = []
    for subject in subjects:
        eraser = subject.probe.edits.eraser = by_source[subject.source][REAL].to("cpu")
        bits = {name: edited[subject.source, name] for name in _names(bench, subject)}
        stored = {name: bits[name] for name in STORED if name in bits}
        results.append(
            _summary(groups, clean, bits, fresh[subject.source])
            | {"rank": eraser.rank, "tokens": len(clean)}
            | fresh[subject.source]
            | {"by_class": _by_class(groups, clean, stored, classes, bench.data.classes)}
        )
    return results


def _names(bench: Bench, subject: Subject) -> list[str]:
    """Of the erasers. Erasing any labels of words costs a model some of the words' identity."""
    forms = bench.data.forms("train")
    if (
        isinstance(bench.data, TaggingDataModule)
        or len(set(forms)) < (1 - REPEATED_FORMS) * len(forms)
        or "word_type" in subject.config.controls
    ):
        rank = max(len(bench.data.classes) - 1, len(bench.data.heads))
        return [REAL, "control", *[*WORD_TYPES][: max(MAX_DRAWS // rank, MIN_DRAWS)]]
    return [REAL, "control"]


def _fit(bench: Bench, source: int, names: Sequence[str]) -> dict[str, Eraser]:
    data, (vectors, rows) = bench.data, bench.stored("train", source)
    by_head = [data.real_labels("train", head) for head in range(len(data.heads))]
    kept, forms = has_target(by_head[0]), data.forms("train")

    def labels(name: str) -> np.ndarray:
        control = "word_type" if name in WORD_TYPES else "shuffle"
        seed = data.seed + WORD_TYPES.get(name, 0)
        heads = [
            real if name == REAL else control_labels(control, real, real, forms, seed)
            for real in by_head
        ]
        return (heads[0] if data.classes else np.stack(heads, axis=1))[kept]

    erasers = fit_erasers(vectors, [*map(labels, names)], rows[kept], data.device)
    return dict(zip(names, erasers, strict=True))


def _edit(layer: int, eraser: Eraser, device: torch.device) -> Edit:
    own = eraser.to(device, torch.float32)
    return Edit(layer, lambda states, _: own(states))


def _damages(clean: np.ndarray, bits: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        f"{name}_damage_bits".removeprefix(f"{REAL}_"): own - clean for name, own in bits.items()
    }


def _summary(
    groups: np.ndarray, clean: np.ndarray, bits: Mapping[str, np.ndarray], fresh: Measured
) -> Measured:
    stored = {name: bits[name] for name in STORED if name in bits}
    values = {f"{name}_bits": losses for name, losses in {"clean": clean, **stored}.items()}
    values |= _damages(clean, stored)
    damages = {name: float((bits[name] - clean).mean()) for name in bits if name != REAL}
    worst = max(damages, key=damages.__getitem__)
    found = Estimates(groups, values | {"worst": bits[worst]})
    measured = found.stored({name: name for name in values})
    above = {
        _described(name): found.add_difference(
            measured, f"above_{name}_bits", f"{REAL}_bits", f"{name}_bits"
        )
        for name in stored
        if name != REAL
    }
    if worst not in stored:
        above["the most harmful word_type labels"] = found.difference(f"{REAL}_bits", "worst")[1]
    chance = max(map(abs, damages.values()))
    judged = judge(measured["damage_bits"], measured["intervals"]["damage_bits"], chance, above)
    if judged.verdict == "not used" and is_still_read(fresh):
        judged = Judgement("unclear", "A fresh probe still reads the label, so it was not erased.")
    return measured | {"chance_bits": chance} | judged._asdict()


def _described(control: str) -> str:
    return "word_type labels" if control in WORD_TYPES else "shuffled labels"


def _by_class(
    groups: np.ndarray,
    clean: np.ndarray,
    bits: Mapping[str, np.ndarray],
    classes: np.ndarray,
    names: Sequence[str],
) -> dict[str, Measured]:
    """By the class of the word that a token belongs to, for the commonest classes."""
    counts = np.bincount(classes[classes != NO_TARGET], minlength=len(names))[: len(names)]
    shown = sorted(n for n in np.argsort(-counts, kind="stable")[:MAX_CLASSES_SHOWN] if counts[n])
    damages = _damages(clean, bits)
    values = {
        f"{n} {key}": np.where(classes == n, own, np.nan)
        for n in shown
        for key, own in damages.items()
    }
    found = Estimates(groups, values)
    return {
        names[n]: {"tokens": int(counts[n])} | found.stored({key: f"{n} {key}" for key in damages})
        for n in shown
    }
