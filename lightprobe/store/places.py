"""Where in a model a cell's probe reads, in words."""

from collections.abc import Mapping
from typing import Any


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
