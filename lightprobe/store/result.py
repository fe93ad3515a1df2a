"""A cell's result, as a typed record."""

import json
from collections.abc import Mapping
from typing import Any

from lightprobe.config.schema import STUDY_KEYS
from lightprobe.store.identity import dotted_config
from lightprobe.views.text import effect_columns


def is_blend(layer: object) -> bool:
    """A result has its layer's number, or the name of its blend of layers."""
    return isinstance(layer, str)


def describe_layer(layer: object) -> str:
    return f"a {layer} of layers" if is_blend(layer) else f"layer {layer}"


def describe_place(results: Mapping[str, Any]) -> str:
    """Such as "layer 3", "layer 3, head 7" or "a mix of layers, site mlp"."""
    layer, backbone = results["provenance"]["layer"], results["config"]["backbone"]
    place = describe_layer(layer)
    site, head = backbone["site"], backbone["head"]
    if head is not None:
        return f"{place}, head {head}"
    return place if site == "residual" else f"{place}, site {site}"


def flat_config(results: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, as it was given."""
    return dotted_config(results["config"])


def config_columns(results: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key. `backbone.layer` is counted from the embeddings, however it was given."""
    flat = flat_config(results)
    # A blend of layers brings a score of its own name, which is no further setting.
    flat["scores"] = [name for name in flat["scores"] if name != flat["backbone.layer"]]
    flat["backbone.layer"] = results["provenance"]["layer"]
    flat["steer.answers"] = json.dumps(flat["steer.answers"], ensure_ascii=False)
    return {
        name: " ".join(map(str, value)) if isinstance(value, list) else value
        for name, value in flat.items()
        if name not in STUDY_KEYS
    }


def score_columns(results: Mapping[str, Any]) -> dict[str, Any]:
    row = dict(results["metrics"])
    for name, (low, high) in results["intervals"].items():
        row |= {f"{name}_low": low, f"{name}_high": high}
    row |= {f"{name}_fold_sd": value for name, value in results["spread"].items()}
    row |= {f"{name}_is_lower_bound": True for name in results["lower_bounds"]}
    row |= {f"baseline.{name}": value for name, value in results["baselines"].items()}
    for group, prefix in (("controls", "control."), ("other_tests", "")):
        for name, own in results[group].items():
            row |= {f"{prefix}{name}.{metric}": x for metric, x in own["metrics"].items()}
    row |= effect_columns(results)
    row["layer"] = results["provenance"]["layer"]
    training = results["training"]
    row |= {key: training.get(key) for key in ("dev_loss", "epochs")}
    return row | {key: training[key] for key in ("penalty",) if key in training}
