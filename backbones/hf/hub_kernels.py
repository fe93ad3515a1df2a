"""Keeping transformers from downloading kernels, which are code that it runs without asking.

It does so to speed up a loaded model, for an attention that a config names, for some quantised
weights, and in the constructors of a few architectures.
"""

import copy
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from lightprobe_core.errors import UserError
from lightprobe_core.process import variables_set

BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "experts_implementation": (None, "auto", "eager", "batched_mm", "grouped_mm"),
}
"""Any other may come from the hub, as flash attention does where it is not installed."""
DEQUANTISABLE = ("fp8", "mxfp8", "mxfp4", "metal")
NEEDING_KERNELS = ("eetq", "nvfp4")
FETCHED_BY_CONSTRUCTORS = ("rwkv", "yoso", "mra")


def options_to_build(config: Any) -> dict[str, Any]:
    """Arguments that put transformers' defaults where a config names kernels from the hub."""
    return {
        option: None
        for option, built_in in BUILT_IN.items()
        if any(getattr(part, f"_{option}", None) not in built_in for part in _parts(config))
    }


def options_to_load(config: Any) -> dict[str, Any]:
    """As `options_to_build`. Weights that would need the hub's kernels are also dequantised."""
    options, config = options_to_build(config), copy.deepcopy(config)
    for part in _parts(config):
        method = (getattr(part, "quantization_config", None) or {}).get("quant_method")
        if method in DEQUANTISABLE:
            part.quantization_config["dequantize"] = True
            options["config"] = config
        elif method in NEEDING_KERNELS:
            raise UserError(
                f"backbone.name: the {method} weights of {config.name_or_path} run only with "
                "kernels that transformers downloads from the hub. If you trust that code, set "
                "backbone.trust_remote_code=true."
            )
    return options


def constructors_fetch_nothing() -> AbstractContextManager[None]:
    """`kernels` looks for theirs at a path that holds none, and they then do without."""
    paths = [f"kernels-community/{kind}={os.devnull}" for kind in FETCHED_BY_CONSTRUCTORS]
    users = os.environ.get("LOCAL_KERNELS")  # A later entry wins.
    return variables_set({"LOCAL_KERNELS": ":".join([*paths, users] if users else paths)})


def set_to_evaluate(model: nn.Module) -> None:
    """In place of `eval`, in which a model that the user loaded fetches kernels for its device."""
    for module in model.modules():
        module.training = False


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from _parts(part)
