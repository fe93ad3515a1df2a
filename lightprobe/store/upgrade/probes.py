"""Probes that earlier releases saved, in today's format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightprobe.store.upgrade.results import upgrade_settings
from lightprobe_core.errors import FormatError

# Format 1 read at most this many tokens at once, and 512 where a model declared no limit.
FORMAT_1_WINDOW = 4096
FORMAT_1_CONVENTIONS = {
    "fallback_context": 512,
    "layers_as_listed": False,
    "objective_as_listed": False,
    "opens_with_bos": False,
    "applies_inner_adapter": True,
}
FIRST_RELEASE_CONVENTIONS = FORMAT_1_CONVENTIONS | {
    "layers_as_listed": True,
    "objective_as_listed": True,
    "opens_with_bos": True,
    "applies_inner_adapter": False,
}


def upgrade_probe(
    path: Path, record: Mapping[str, Any], tensors: Mapping[str, Any], version: int
) -> dict[str, Any]:
    """A saved probe's record, with the options that read a text as its own release did.

    `tensors` are in the order of the file.
    """
    upgraded = dict(record, config=upgrade_settings(record["config"], version))
    if version > 1:
        return upgraded
    if _has_zeroed_end(tensors):
        raise FormatError(
            f"{path} is damaged: it ends in zeros where its weights should be. Copy it again from "
            "where it came, or train the probe again."
        )
    if len(record["classes"]) == 2:  # The second was positive, whether it was named or not.
        upgraded["config"]["data.positive_class"] = record["classes"][1]
    # Two releases wrote format 1, and the first wrote no `reading`.
    is_first_release = upgraded.pop("reading", 1) == 1
    upgraded["text_options"] = {
        "pools_first_token": True,
        "by_words": is_first_release,
        "spans_inside_words": is_first_release,
    }
    if record["fingerprint"].get("kind") in ("hf", "hf in memory"):
        conventions = FIRST_RELEASE_CONVENTIONS if is_first_release else FORMAT_1_CONVENTIONS
        fingerprint = {key: kept for key, kept in record["fingerprint"].items() if key != "reading"}
        upgraded["fingerprint"] = fingerprint | {
            "window": FORMAT_1_WINDOW,
            "conventions": dict(conventions),
        }
        upgraded["config"]["backbone.window"] = FORMAT_1_WINDOW
    return upgraded


def _has_zeroed_end(tensors: Mapping[str, Any]) -> bool:
    """Format 1 has no checksum, but a copy that broke off leaves zeros that no fit would give.

    A fit can give a whole tensor of zeros, or a column of them for a feature that never varied.
    """
    if not tensors["deviation"].all():
        return True
    name, last = next((n, tensor) for n, tensor in reversed([*tensors.items()]) if tensor.any())
    zeros = last.numel() - 1 - int(last.flatten().nonzero().max())
    if zeros < 16 or not name.startswith("networks.") or last.ndim != 2:
        return False
    rows, width = last.shape
    if rows == 1:
        deviation = tensors["deviation"]
        return len(deviation) == width and bool((deviation[-zeros:] != 1).any())
    if zeros % width == 0 and rows > 2:  # The last classes may have had no example.
        return False
    return bool(last[:, -zeros:].any())
