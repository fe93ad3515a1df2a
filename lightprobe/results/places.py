"""Where in a model a cell's probe reads, in words."""

from collections.abc import Mapping
from typing import Any

from lightprobe.config.schema import MIX


def describe_place(results: Mapping[str, Any]) -> str:
    """Such as "layer 3", "layer 3, head 7" or "a mix of layers, site mlp"."""
    layer, backbone = results["provenance"]["layer"], results["config"]["backbone"]
    place = "a mix of layers" if layer == MIX else f"layer {layer}"
    site, head = backbone.get("site", "residual"), backbone.get("head")
    if head is not None:
        return f"{place}, head {head}"
    return place if site == "residual" else f"{place}, site {site}"
