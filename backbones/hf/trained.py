"""Loading trained weights, and refusing any that would be filled in at random."""

from typing import Any

import torch

from backbones.hf.architectures import Architecture
from backbones.hf.checkpoint import Checkpoint, quiet_transformers
from lightprobe.core.errors import UserError

DOES_NOT_FIT = (
    "backbone.device_map: the model does not fit in the free memory, and cannot run with the rest "
    "of it offloaded. Try backbone.dtype=bfloat16, or a machine with more memory."
)


def load_trained(
    checkpoint: Checkpoint,
    architecture: Architecture,
    head: bool,
    dtype: torch.dtype,
    device_map: str | None = None,
) -> Any:
    """The whole model, with its adapter. Without `head`, only its encoder is fit for use."""
    auto_class, adapter = architecture.auto_class(head), checkpoint.adapter
    if adapter:
        adapter.check()
        # Its keys are paths in the class that it was trained on.
        whole = architecture.image_text_class if adapter.touches({"language_model"}) else None
        auto_class = whole or architecture.auto_class(head=True)
    model, missing = _load(checkpoint, auto_class, dtype, device_map)
    used = model if head else architecture.encoder(model)
    _refuse_missing(checkpoint, model, used, missing)
    if adapter:
        with quiet_transformers():
            adapter.apply(model, used)
    return model


def _load(
    checkpoint: Checkpoint, auto_class: Any, dtype: torch.dtype, device_map: str | None
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that the checkpoint could not fill."""
    try:
        model, report = checkpoint.load_weights(
            auto_class,
            dtype=dtype,
            device_map=device_map,
            use_safetensors=".safetensors" in checkpoint.weights.suffixes,
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except UserError as error:
        if device_map and "offload" in str(error.__cause__):
            raise UserError(DOES_NOT_FIT) from error
        raise
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _refuse_missing(checkpoint: Checkpoint, model: Any, used: Any, missing: set[str]) -> None:
    """transformers fills gaps with random numbers, which would pass for trained weights."""
    needed = {id(weight) for weight in used.parameters()}
    gaps = [
        name
        for name, weight in model.named_parameters()
        if name in missing and id(weight) in needed and "pooler" not in name
    ]
    if gaps:
        raise UserError(
            f"backbone.name: {len(gaps)} weights of {checkpoint.name} are missing from its "
            f"checkpoint or have the wrong shape, such as {gaps[0]}."
        )
