"""Which stored results were made by a method that has since been corrected."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

METHOD = 2
"""Stored with each result. Raise it with each correction that changes the numbers of a config."""


class Correction(NamedTuple):
    method: int
    touches: Callable[[Mapping[str, Any]], bool]
    description: str


def _is_sound_classifier(results: Mapping[str, Any]) -> bool:
    config, metrics = results["config"], results["metrics"]
    is_softmax = (
        bool(results["training"]) and "accuracy" in metrics and "f1_positive" not in metrics
    )
    # Characters that are scored against the model's own vectors have no bias of their own.
    has_bias = config["task"] != "character" or any("are learned" in x for x in results["notes"])
    return config["protocol"] == "sound" and is_softmax and has_bias


def _is_sound_table(results: Mapping[str, Any]) -> bool:
    return results["config"]["protocol"] == "sound" and "test_examples" in results["counts"]


def _may_hold_markers(results: Mapping[str, Any]) -> bool:
    """A stored result does not say what its texts held."""
    return results["config"]["backbone"]["kind"] == "hf" and "test_examples" in results["counts"]


def _may_be_misread_model(results: Mapping[str, Any]) -> bool:
    """A stored result does not say which architecture its model had."""
    return results["config"]["backbone"]["kind"] == "hf"


def _has_plugins(results: Mapping[str, Any]) -> bool:
    return bool(results["provenance"].get("plugins"))


CORRECTIONS = (
    Correction(2, _has_plugins, "an edit to a module that a plugin imports is noticed"),
    Correction(2, _may_hold_markers, "any chats in a table are read as the model's own tokens"),
    Correction(2, _is_sound_classifier, "a classifier's bias starts at the class frequencies"),
    Correction(2, _is_sound_table, "a table's splits are stratified, and its intervals wider"),
    Correction(2, _may_be_misread_model, "this model's layers, tokens or adapter are read rightly"),
)


def corrections_since(results: Mapping[str, Any]) -> list[str]:
    """What would be done differently today. Empty for a result that is current."""
    method = results["provenance"].get("method", 1)
    return [own.description for own in CORRECTIONS if own.method > method and own.touches(results)]


def describe_older(*cells: Mapping[str, Any]) -> str:
    """A sentence for the reader, or nothing if all are current."""
    older = [own for cell in cells if (own := corrections_since(cell))]
    if not older:
        return ""
    which = f"{len(older):,} of {len(cells):,} cells are" if len(cells) > 1 else "This result is"
    changes = "; ".join(dict.fromkeys(change for own in older for change in own))
    return (
        f"{which} from an older method. Today, {changes}. To run them again, add rerun_older=true."
    )
