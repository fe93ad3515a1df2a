"""How far steering moves a language model between two answers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from backbones.editor import Edit
from backbones.scoring import answer_bits
from lightprobe.interventions.base import Measured
from lightprobe.interventions.bench import Bench, Subject
from lightprobe.interventions.verdicts import Estimates, judge_either_way

LEADING = 1.0
"""The strength that a result leads with. It is measured even if `steer.strengths` lacks it."""
KEYS = ("effect_bits", "control_bits", "flipped", "control_flipped")


def measure_shift(bench: Bench, subjects: Sequence[Subject]) -> list[Measured]:
    config, data = bench.config, bench.data
    strengths = list(dict.fromkeys([LEADING, *config.steer.strengths]))
    labels = data.real_labels("test")
    towards = 1 - 2 * labels  # A row of the first class moves towards the second, and so on.
    edits = [edit for own in subjects for edit in _edits(bench, own, strengths, towards)]
    answers = [config.steer.answers[name] for name in data.classes]
    bits = answer_bits(
        bench.editor, bench.passages.prompts, answers, edits, config.backbone.pooling
    )
    odds = bits[..., 1] - bits[..., 0]
    gap = None
    if len(np.unique(labels)) == 2:
        gap = float(odds[0, labels == 1].mean() - odds[0, labels == 0].mean())
    clean, edited = odds[0] * towards, odds[1:] * towards
    return [
        _summary(bench, clean, own, strengths) | {"clean_gap_bits": gap, "rows": len(labels)}
        for own in np.split(edited, len(subjects))
    ]


def _edits(
    bench: Bench, subject: Subject, strengths: Sequence[float], towards: np.ndarray
) -> list[Edit]:
    """At each strength the probe's step and the control's; then a random step for each row."""
    device, step = bench.data.device, subject.probe.steering_step.cpu()
    drawn = np.random.default_rng(subject.config.seed).normal(size=(1 + len(towards), len(step)))
    random = normalize(torch.from_numpy(drawn).float(), dim=1) * step.norm()
    signs = torch.from_numpy(towards[:, None]).to(device)

    def edit(steps: Tensor, strength: float) -> Edit:
        steps = steps.to(device).expand(len(signs), -1)

        def change(states: Tensor, rows: Tensor) -> Tensor:
            rows = rows.to(device)
            return states + (strength * signs[rows] * steps[rows]).to(states.device)

        return Edit(subject.layer, change)

    paired = [edit(own, strength) for strength in strengths for own in (step, random[0])]
    return [*paired, edit(random[1:], LEADING)]


def _summary(
    bench: Bench, clean: np.ndarray, edited: np.ndarray, strengths: Sequence[float]
) -> Measured:
    """`clean` [rows] and `edited` [edits, rows] are log2 odds of the other class's answer."""
    values: dict[str, np.ndarray] = {}
    for strength, pair in zip(strengths, edited[:-1].reshape(len(strengths), 2, -1), strict=True):
        found = [*(pair - clean), *np.where(clean < 0, pair > 0, np.nan)]
        values |= {f"{strength} {key}": own for key, own in zip(KEYS, found, strict=True)}
    groups = bench.data.splits["test"].groups
    estimates = Estimates(np.arange(len(clean)) if groups is None else groups, values)

    def at(strength: float) -> Measured:
        row = estimates.stored({key: f"{strength} {key}" for key in KEYS})
        compared = f"{strength} effect_bits", f"{strength} control_bits"
        estimates.add_difference(row, "above_control_bits", *compared)
        return row

    # With a direction of its own for each row, one pass bounds the spread over all directions.
    chance = float(np.sqrt(np.square(edited[-1] - clean).mean()))
    leading = at(LEADING)
    intervals = leading["intervals"]
    above = {"a random direction": intervals["above_control_bits"]}
    judged = judge_either_way(leading["effect_bits"], intervals["effect_bits"], chance, above)
    strengths = sorted(bench.config.steer.strengths)
    rows = [{"strength": strength} | at(strength) for strength in strengths]
    return leading | {"chance_bits": chance} | judged._asdict() | {"strengths": rows}
