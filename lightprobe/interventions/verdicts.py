"""Whether an edit shows that the model uses a label, and by which rule."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Interval = Sequence[float]

TIMES_CHANCE = 2
"""The controls are a few draws, and an interval covers only the test texts. Hence this margin."""
MIN_BITS = 0.001
"""A smaller effect is none."""


class Judgement(NamedTuple):
    verdict: Literal["used", "not used", "unclear", "reversed"]
    reason: str
    """A sentence that gives the rule which decided."""


def judge(
    effect: float, interval: Interval, chance: float, above: Mapping[str, Interval]
) -> Judgement:
    """All in bits. `above` has, by each control's description, the paired interval over it."""
    low, high = interval
    bar = max(TIMES_CHANCE * chance, MIN_BITS)
    origin = "twice chance" if bar > MIN_BITS else "the least that counts"
    clear = f"{bar:.3g} bits ({origin})"
    if low <= 0 and high > bar:
        reason = f"The interval holds both no effect and a clear one, of over {clear}."
        return Judgement("unclear", reason)
    if effect > bar:
        for control, (least, _) in above.items():
            if least <= 0:
                reason = f"The paired interval does not put the effect above that of {control}."
                return Judgement("unclear", reason)
        reason = f"The effect is over {clear}, and its paired interval lies above every control."
        return Judgement("used", reason)
    if high > bar:
        reason = f"The effect is at most {clear}, but its interval does not rule out more."
        return Judgement("unclear", reason)
    if effect > max(chance, MIN_BITS):
        return Judgement("unclear", f"The effect is above chance, but at most {clear}.")
    size = "chance" if effect <= chance else f"{MIN_BITS} bits"
    reason = f"The effect is at most {size}, and its interval rules out one of over {clear}."
    return Judgement("not used", reason)


def judge_either_way(
    effect: float, interval: Interval, chance: float, above: Mapping[str, Interval]
) -> Judgement:
    """For an edit with a direction, where a clear effect against it is an effect too."""
    towards = judge(effect, interval, chance, above)
    below = {control: (-high, -low) for control, (low, high) in above.items()}
    against = judge(-effect, (-interval[1], -interval[0]), chance, below)
    if against.verdict == "not used" or (effect >= 0 and towards.verdict != "not used"):
        return towards
    reason = f"Counted against the direction, {against.reason[0].lower()}{against.reason[1:]}"
    return Judgement("reversed" if against.verdict == "used" else "unclear", reason)
