"""What erasing a label costs a language model."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from backbones.editor import Edit
from backbones.scoring import NO_WORD, token_losses
from datamodules.control_labels import control_labels, has_target
from datamodules.vectors.examples import NO_TARGET
from lightprobe.interventions.base import Measured, verdict_of
from lightprobe.interventions.bench import Bench, Subject
from lightprobe.interventions.estimates import Estimates
from lightprobe.interventions.fresh_probe import probe_again
from probes.erasure import Eraser, fit_erasers

REAL = "erased"
CONTROLS = {"control": "shuffle", "word_type": "word_type"}
"""By the name of its numbers, the labels that a control's eraser is fitted to."""
MAX_CLASSES_SHOWN = 100


def measure_damage(bench: Bench, subjects: Sequence[Subject]) -> list[Measured]:
    by_source: dict[int, dict[str, Eraser]] = {}
    for source in dict.fromkeys(subject.source for subject in subjects):
        names = [name for own in subjects if own.source == source for name in _names(own)]
        by_source[source] = _fit(bench, source, list(dict.fromkeys(names)))
    edits = {
        (own.source, name): _edit(own.layer, by_source[own.source][name], bench.data.device)
        for own in subjects
        for name in _names(own)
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
        bits = {name: edited[subject.source, name] for name in _names(subject)}
        results.append(
            _summary(groups, clean, bits)
            | {"rank": eraser.rank, "tokens": len(clean)}
            | fresh[subject.source]
            | {"by_class": _by_class(groups, clean, bits, classes, bench.data.classes)}
        )
    return results


def _names(subject: Subject) -> list[str]:
    return [REAL, "control", *["word_type"] * ("word_type" in subject.config.controls)]


def _fit(bench: Bench, source: int, names: Sequence[str]) -> dict[str, Eraser]:
    data, (vectors, rows) = bench.data, bench.stored("train", source)
    by_head = [data.real_labels("train", head) for head in range(len(data.heads))]
    kept, forms = has_target(by_head[0]), data.forms("train")

    def labels(name: str) -> np.ndarray:
        own = [
            real if name == REAL else control_labels(CONTROLS[name], real, real, forms, data.seed)
            for real in by_head
        ]
        return (own[0] if data.classes else np.stack(own, axis=1))[kept]

    erasers = fit_erasers(vectors, [*map(labels, names)], rows[kept], data.device)
    return dict(zip(names, erasers, strict=True))


def _edit(layer: int, eraser: Eraser, device: torch.device) -> Edit:
    own = eraser.to(device, torch.float32)
    return Edit(layer, lambda states, _: own(states))


def _damages(clean: np.ndarray, bits: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        f"{name}_damage_bits".removeprefix(f"{REAL}_"): own - clean for name, own in bits.items()
    }


def _summary(groups: np.ndarray, clean: np.ndarray, bits: Mapping[str, np.ndarray]) -> Measured:
    values = {f"{name}_bits": own for name, own in {"clean": clean, **bits}.items()}
    values |= _damages(clean, bits)
    found = Estimates(groups, values)
    measured = found.stored({name: name for name in values})
    above = [
        found.add_difference(measured, f"above_{name}_bits", f"{REAL}_bits", f"{name}_bits")
        for name in bits
        if name != REAL
    ]
    verdict = verdict_of(measured["damage_bits"], measured["control_damage_bits"], above)
    # Any labels of word types cost a model some of the words' identity.
    if measured.get("above_word_type_bits", 1) <= 0:
        verdict = "not used"
    return measured | {"verdict": verdict}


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
