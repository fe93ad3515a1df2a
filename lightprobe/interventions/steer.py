"""Move a text along the probe's direction, and see whether the model's answer follows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.interventions.base import Intervention, Measured, in_bits
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightprobe.interventions.bench import Subject

EXAMPLE = '{singular: " is", plural: " are"}'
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
    keys = ("steer.answers", "steer.strengths")
    effect, control = "effect_bits", "control_bits"
    unit = "answer's shift (bits)"
    doing, control_label = "steering", "a random direction"

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        answers, strengths = config.steer.answers, config.steer.strengths
        if not registry.task_entry(config.task).labels_rows:
            raise UserError(
                "interventions: steer needs texts that an answer can follow, as task=label reads "
                f"them. With task={config.task}, use erase."
            )
        if config.probe.kind != "linear":
            raise UserError(
                f"interventions: steer needs a direction, and probe.kind={config.probe.kind} has "
                "none. Set probe.kind=linear."
            )
        if len(answers) != 2 or len({*filter(None, answers.values())}) != 2:
            raise UserError(
                "steer.answers must give each of two classes a continuation of its own, such as "
                f"{EXAMPLE}."
            )
        if not strengths or not all(map(math.isfinite, strengths)):
            raise UserError(f"steer.strengths must be one or more finite numbers, not {strengths}.")

    def check_data(self) -> None:
        config, data, editor = self.bench.config, self.bench.data, self.bench.editor
        if len(data.classes) != 2:
            found = f"{len(data.classes):,} classes" if data.classes else "quantities"
            raise UserError(f"interventions: steer needs two classes, and the labels are {found}.")
        if set(config.steer.answers) != set(data.classes):
            raise UserError(
                f"steer.answers is for the classes {list(config.steer.answers)}, and the table's "
                f"are {list(data.classes)}."
            )
        if self.bench.passages.has_chats and not config.data.generation_prompt:
            raise UserError(
                "interventions: steer needs each chat to end where the model's answer begins. Set "
                "data.generation_prompt=true."
            )
        text = self.bench.passages.texts[0]
        first, second = (editor.answer_ids(own, text) for own in config.steer.answers.values())
        if first == second:
            raise UserError(f"steer.answers: {editor.name} reads the two answers as the same.")

    def measure(self, subjects: Sequence[Subject]) -> list[Measured]:
        from lightprobe.interventions.shift import measure_shift

        return measure_shift(self.bench, subjects)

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
