"""Building a frozen model: trained, or its seeded random twin."""

from typing import Any

import torch

from backbones.base import Init
from backbones.batching import MEMORY_ADVICE
from backbones.hf.architectures import Architecture
from backbones.hf.checkpoint import Checkpoint
from backbones.hf.cpu_kernels import use_fast_cpu_kernels
from backbones.hf.embeddings import read_embeddings
from backbones.hf.states import StateReader
from backbones.hf.trained import DOES_NOT_FIT, load_trained
from backbones.hf.trials import check_reading
from lightprobe.core.errors import UserError


def load_model(
    checkpoint: Checkpoint,
    architecture: Architecture,
    *,
    head: bool,
    init: Init,
    seed: int,
    dtype: torch.dtype,
    device: torch.device,
    device_map: str | None,
) -> Any:
    """The model with its language-model head, or else only the part that encodes text."""
    # An adapter is added in main memory, as a twin is built there.
    places_itself = init == "pretrained" and not checkpoint.adapter
    # transformers draws from the global generator, even for a trained model's unused pooler.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if init == "pretrained":
            places = device_map if places_itself else None
            model = load_trained(checkpoint, architecture, head, dtype, places)
        else:
            model = checkpoint.build(architecture.auto_class(head), dtype=dtype)
    used = model if head else architecture.encoder(model)
    model.eval().requires_grad_(False)
    if architecture.quirks.ignores_dtype:
        model.to(dtype)
    architecture.prepare(used)
    if init == "random_above_embeddings":
        tables = zip(architecture.input_embeddings(model), read_embeddings(checkpoint), strict=True)
        for weight, trained in tables:
            weight.copy_(trained)
    if device_map is None:
        _move(used, device)
    elif not places_itself:
        _spread(model, device_map)
    _try_out(architecture.encoder(model), architecture)
    return used


def _try_out(encoder: Any, architecture: Architecture) -> None:
    """Offloaded weights are fetched for each pass, which not every model can work with."""
    is_offloaded = any(weight.is_meta for weight in encoder.parameters())
    if is_offloaded and (encoder.device.type == "meta" or architecture.quirks.edits_weights):
        raise UserError(DOES_NOT_FIT)
    try:
        check_reading(StateReader(encoder, architecture))
    except UserError as error:
        if is_offloaded and error.__cause__:
            raise UserError(DOES_NOT_FIT) from error
        raise


def _move(model: Any, device: torch.device) -> None:
    try:
        model.to(device)
    except torch.OutOfMemoryError as error:
        raise UserError(f"The model does not fit on the GPU. {MEMORY_ADVICE}") from error
    if device.type == "cpu":
        use_fast_cpu_kernels(model)


def _spread(model: Any, device_map: str) -> None:
    """Place a model that was built in memory as `from_pretrained` would have placed it."""
    import accelerate  # Slow to import, and rarely needed.

    blocks = list(model._no_split_modules or [])  # noqa: SLF001
    memory = None
    if device_map != "sequential":
        memory = accelerate.utils.get_balanced_memory(
            model, no_split_module_classes=blocks, low_zero=device_map == "balanced_low_0"
        )
    places = accelerate.infer_auto_device_map(model, memory, no_split_module_classes=blocks)
    if "disk" in places.values():
        raise UserError(DOES_NOT_FIT)
    accelerate.dispatch_model(model, places)
