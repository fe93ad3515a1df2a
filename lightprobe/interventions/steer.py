"""Move a text along the probe's direction, and see whether the model's answer follows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backbones.editor import Edit, Editor
from backbones.scoring import answer_bits
from datamodules.base import ProbeDataModule
from lightprobe.interventions.base import Intervention, Measured, ProbedLayer
from lightprobe.interventions.replies import random_steps
from lightprobe.interventions.verdicts import Means, as_json, in_bits, judge_either_way
from lightprobe.tasks.base import TrainedTask
from lightprobe_core.errors import UserError

LEADING = 1.0
"""The strength that a result leads with. It is measured even if `steer.strengths` lacks it."""
KEYS = ("effect_bits", "control_bits", "flipped", "control_flipped")
"""What is measured at each strength."""
CONCLUSIONS = {
    "used": "Used: the model's answer follows the probe's direction.",
    "unclear": "Unclear.",
    "not used": "Not used, as far as these answers show.",
    "reversed": "Reversed: the answer moves against the direction. Are steer.answers swapped?",
}


class Steer(Intervention):
    description = (
        "We moved the tokens that a probe read along its direction, towards the other class, by "
        "multiples of the distance between the class means, and measured the change in the log "
        "odds of the two classes' answers. The control was a random direction of the same length."
    )
    effect, control = "effect_bits", "control_bits"
    unit = "answer's shift (bits)"
    doing, control_label = "steering", "a random direction"

    def __init__(
        self, task: TrainedTask[ProbeDataModule], data: ProbeDataModule, editor: Editor
    ) -> None:
        super().__init__(task, data, editor)
        config = task.config
        if len(data.subtasks) > 1 and data.classes:
            raise UserError("interventions: steer needs one direction. Name one data.label_column.")
        if len(data.classes) != 2:
            found = f"{len(data.classes):,} classes" if data.classes else "quantities"
            raise UserError(f"interventions: steer needs two classes, and the labels are {found}.")
        if not config.steer.answers:
            return
        if set(config.steer.answers) != set(data.classes):
            raise UserError(
                f"steer.answers is for the classes {list(config.steer.answers)}, and the table's "
                f"are {list(data.classes)}."
            )
        if self.passages.has_chats and not config.data.generation_prompt:
            raise UserError(
                "interventions: steer needs each chat to end where the model's answer begins. Set "
                "data.generation_prompt=true."
            )
        text = self.passages.texts[0]
        first, second = (
            editor.answer_ids(answer, text) for answer in config.steer.answers.values()
        )
        if first == second:
            raise UserError(f"steer.answers: {editor.name} reads the two answers as the same.")

    def measure(self, cells: Sequence[ProbedLayer]) -> list[Measured]:
        config = self.task.config
        if not config.steer.answers:  # Replies come later, once a layer has been chosen.
            return [{} for _ in cells]
        strengths = list(dict.fromkeys([LEADING, *config.steer.strengths]))
        labels = self.data.real_labels("test")
        towards = 1 - 2 * labels  # A row of the first class moves towards the second, and so on.
        edits = [edit for cell in cells for edit in self._edits(cell, strengths, towards)]
        answers = [config.steer.answers[name] for name in self.data.classes]
        bits = answer_bits(
            self.editor, self.passages.prompts, answers, edits, config.backbone.pooling
        )
        odds = bits[..., 1] - bits[..., 0]
        gap = None
        if len(np.unique(labels)) == 2:
            gap = float(odds[0, labels == 1].mean() - odds[0, labels == 0].mean())
        clean = odds[0] * towards
        return [
            self._summary(clean, edited, strengths) | {"clean_gap_bits": gap, "rows": len(labels)}
            for edited in np.split(odds[1:] * towards, len(cells))
        ]

    @classmethod
    def finding(cls, measured: Mapping[str, Any]) -> str:
        text = (
            f"Steering at strength 1 shifts the answer by {in_bits(measured, cls.effect)}, and a "
            f"random direction by {in_bits(measured, cls.control)}."
        )
        if measured["flipped"] is not None:
            text += (
                f" Of the answers that were right, it flips {measured['flipped']:.0%}, and the "
                f"random direction {measured['control_flipped']:.0%}."
            )
        text += f" Chance, over many random directions, is {measured['chance_bits']:.3g} bits."
        return f"{text} {CONCLUSIONS[measured['verdict']]} {measured['reason']}"

    def _edits(
        self, cell: ProbedLayer, strengths: Sequence[float], towards: np.ndarray
    ) -> list[Edit]:
        """At each strength the probe's step and the control's; then a random step for each row."""
        device, step = self.data.device, cell.probe.steering_step.cpu()
        random = random_steps(step, cell.config.seed, 1 + len(towards))
        signs = torch.from_numpy(towards[:, None]).to(device)

        def edit(steps: Tensor, strength: float) -> Edit:
            steps = steps.to(device).expand(len(signs), -1)

            def change(states: Tensor, rows: Tensor) -> Tensor:
                rows = rows.to(device)
                return states + (strength * signs[rows] * steps[rows]).to(states.device)

            return Edit(cell.layer, change)

        paired = [edit(steps, strength) for strength in strengths for steps in (step, random[0])]
        return [*paired, edit(random[1:], LEADING)]

    def _summary(
        self, clean: np.ndarray, edited: np.ndarray, strengths: Sequence[float]
    ) -> Measured:
        """`clean` [rows] and `edited` [edits, rows] are log2 odds of the other class's answer."""
        values = {}
        for strength, pair in zip(
            strengths, edited[:-1].reshape(len(strengths), 2, -1), strict=True
        ):
            shifts, flips = pair - clean, np.where(clean < 0, pair > 0, np.nan)
            for key, by_row in zip(KEYS, [*shifts, *flips], strict=True):
                values[strength, key] = by_row
        groups = self.data.splits["test"].groups
        means = Means(np.arange(len(clean)) if groups is None else groups, values)

        def at(strength: float) -> Measured:
            estimates = {key: means.get((strength, key)) for key in KEYS}
            margin = means.difference((strength, self.effect), (strength, self.control))
            return as_json(estimates | {"above_control_bits": margin})

        # With a direction of its own for each row, one pass bounds the spread over all directions.
        chance = float(np.sqrt(np.square(edited[-1] - clean).mean()))
        leading = at(LEADING)
        above = {"a random direction": leading["intervals"]["above_control_bits"]}
        judged = judge_either_way(*means[LEADING, self.effect], chance, above)
        asked = sorted(self.task.config.steer.strengths)
        rows = [{"strength": strength} | at(strength) for strength in asked]
        return leading | {"chance_bits": chance} | judged._asdict() | {"strengths": rows}
