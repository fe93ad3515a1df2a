"""Erase the label from a layer, and see how much worse the model predicts text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightprobe.interventions.base import Intervention, Measured, in_bits

if TYPE_CHECKING:
    from lightprobe.interventions.bench import Subject

CONCLUSIONS = {
    "used": "Used: the model's predictions depend on what was erased.",
    "unclear": "Unclear.",
    "not used": "Not used, as far as the model's loss shows.",
}
LEFT_AFTER_ERASING = 0.02
"""Of accuracy or R2, above a constant's."""


def is_still_read(measured: Mapping[str, Any]) -> bool:
    """Whether a fresh probe finds the label in the erased vectors."""
    return measured.get("fresh_score", 0) > measured.get("fresh_constant", 0) + LEFT_AFTER_ERASING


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

    def measure(self, subjects: Sequence[Subject]) -> list[Measured]:
        from lightprobe.interventions.damage import measure_damage

        return measure_damage(self.bench, subjects)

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
