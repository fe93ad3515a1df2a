"""Building a frozen model: trained, or its seeded random twin."""

import copy
from typing import Any

import torch

from backbones.base import Init
from backbones.hf.architectures import Architecture
from backbones.hf.checkpoint import Checkpoint, quiet_transformers
from backbones.hf.cpu_kernels import use_fast_cpu_kernels
from backbones.hf.embeddings import read_embeddings
from lightprobe.core.errors import UserError


def load_model(
    checkpoint: Checkpoint,
    *,
    head: bool,
    init: Init,
    seed: int,
    dtype: torch.dtype,
    device: torch.device,
    device_map: str | None,
) -> Any:
    """The model with its language-model head, or else only the part that encodes text."""
    architecture = Architecture(checkpoint.config)
    auto_class = architecture.auto_class(head)
    # transformers draws from the global generator, even for a trained model's unused pooler.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if init == "pretrained":
            model, missing = _load_trained(checkpoint, auto_class, dtype, device_map)
        else:
            model, missing = _build_random(checkpoint, auto_class, dtype), set()
    used = model if head else architecture.encoder(model)
    _refuse_missing(checkpoint, model, used, missing)
    model.eval().requires_grad_(False)
    if architecture.quirks.ignores_dtype:
        model.to(dtype)
    architecture.forget_past(used)
    if init == "random_above_embeddings":
        tables = zip(architecture.input_embeddings(model), read_embeddings(checkpoint), strict=True)
        for weight, trained in tables:
            weight.copy_(trained)
    if device_map is None:
        _move(used, device)
    elif init != "pretrained":
        _spread(model, device_map)
    return used


def _load_trained(
    checkpoint: Checkpoint, auto_class: Any, dtype: torch.dtype, device_map: str | None
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that the checkpoint could not fill."""
    for filename in sorted(set(checkpoint.shards.values())):
        checkpoint.shard(filename)  # Download here, where progress bars are not hidden.
    model, report = checkpoint.load(
        auto_class,
        "weights",
        dtype=dtype,
        device_map=device_map,
        use_safetensors=".safetensors" in checkpoint.weights.suffixes,
        weights_only=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _build_random(checkpoint: Checkpoint, auto_class: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(checkpoint.config)  # Models write to their config.
    with checkpoint.reading("config"), quiet_transformers():
        return auto_class.from_config(
            config, dtype=dtype, trust_remote_code=checkpoint.trust_remote_code
        )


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


def _move(model: Any, device: torch.device) -> None:
    try:
        model.to(device)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The model does not fit on the GPU. Try backbone.dtype=bfloat16, "
            "backbone.device_map=auto or trainer.accelerator=cpu."
        ) from error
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
    accelerate.dispatch_model(model, places)
