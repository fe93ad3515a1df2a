"""What a model's lead over its random twin means, in one sentence."""

from collections.abc import Mapping
from typing import Any

from lightprobe.store.definitions import Definitions
from lightprobe.views.warnings.evidence import Evidence


def describe_twin(results: Mapping[str, Any], defined: Definitions) -> str:
    """Empty unless the gap is clear, since a warning then says that it is not."""
    twin, headline = results["controls"].get("random", {}), defined.metric(results["headline"])
    gap = twin.get("difference")
    if results["config"]["backbone"]["init"] != "pretrained" or not gap:
        return ""
    if not Evidence(results, "test", results, headline).is_clearly_better(gap["interval"], than=0):
        return ""
    ours, theirs = results["metrics"], twin["metrics"]
    text = (
        f"Pretraining helps: the probe's {headline.name} is {ours[headline.name]:.3f} on the model "
        f"and {theirs[headline.name]:.3f} on its random twin (the same network, untrained)"
    )
    if "online_bits" in ours:
        link = "and" if ours["online_bits"] < theirs["online_bits"] else "but"
        text += (
            f", {link} learning the labels costs {ours['online_bits']:,.0f} bits against "
            f"{theirs['online_bits']:,.0f}"
        )
    return f"{text}."
