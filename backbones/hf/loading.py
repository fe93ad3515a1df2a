"""Loading a frozen model, trained or random, or only its input embeddings.

Weights that transformers would fill in at random are refused.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from backbones.base import Init
from backbones.batching import MEMORY_ADVICE
from backbones.devices import is_gpu_failure
from backbones.errors import cause_of
from backbones.hf.architectures import Architecture
from backbones.hf.checkpoint import Checkpoint, quiet_transformers
from backbones.hf.cpu_kernels import use_fast_cpu_kernels
from backbones.hf.states import StateReader
from backbones.hf.trials import check_architecture
from lightprobe_core.errors import UserError

DOES_NOT_FIT = (
    "backbone.device_map: the model does not fit in the free memory, and cannot run with the rest "
    "of it offloaded. Try backbone.dtype=bfloat16, or a machine with more memory."
)

Places = str | dict[str, torch.device] | None
"""A `device_map` of transformers."""


@contextmanager
def _gpu_failures_named() -> Iterator[None]:
    """They would otherwise pass for a fault in the checkpoint."""
    try:
        yield
    except (UserError, RuntimeError) as error:
        cause = error.__cause__ if isinstance(error, UserError) else error
        if isinstance(cause, torch.OutOfMemoryError):
            raise UserError(f"The model does not fit on the GPU. {MEMORY_ADVICE}") from cause
        if cause is not None and is_gpu_failure(cause):
            raise UserError(f"The GPU failed: {cause_of(cause)}") from cause
        raise


@_gpu_failures_named()
def load_model(
    checkpoint: Checkpoint,
    architecture: Architecture,
    *,
    lm_head: bool,
    init: Init,
    seed: int,
    dtype: torch.dtype,
    device: torch.device,
    device_map: str | None,
) -> Any:
    """The model with its language-model head, or else only the part that encodes text.

    A trained one has only the blocks of `architecture`, which may be cut.
    """
    # A random model is built in main memory, so that it is the same on any device. An adapter is
    # added before a device map is applied.
    places_itself = init == "pretrained" and not (checkpoint.adapter and device_map)
    # transformers draws from the global generator, even for a trained model's unused pooler.
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if init == "pretrained":
            places = (device_map or {"": device}) if places_itself else None
            model = _load_trained(checkpoint, architecture, lm_head, dtype, places)
        else:
            model = checkpoint.build(architecture.auto_class(lm_head), dtype=dtype)
    used = model if lm_head else architecture.encoder(model)
    model.eval().requires_grad_(False)
    if architecture.quirks.ignores_dtype:
        model.to(dtype)
    architecture.prepare(used)
    if init == "random_above_embeddings":
        tables = zip(architecture.input_embeddings(model), read_embeddings(checkpoint), strict=True)
        for weight, trained in tables:
            weight.copy_(trained)
    if device_map and not places_itself:
        _dispatch(model, device_map)
    elif not places_itself:
        used.to(device)
    if device_map is None and device.type == "cpu":
        use_fast_cpu_kernels(used)
    _check_runs(architecture.encoder(model), architecture)
    return used


def _load_trained(
    checkpoint: Checkpoint,
    architecture: Architecture,
    lm_head: bool,
    dtype: torch.dtype,
    places: Places = None,
) -> Any:
    """The whole model, with its adapter. Without `lm_head`, only its encoder is fit for use."""
    auto_class, adapter = architecture.auto_class(lm_head), checkpoint.adapter
    if adapter:
        adapter.check()
        # Its keys are paths in the class that it was trained on.
        whole = architecture.image_text_class if adapter.touches({"language_model"}) else None
        auto_class = whole or architecture.auto_class(lm_head=True)
    elif architecture.is_quantised and architecture.was_saved_with_head:
        # So are those in its list of the modules that were left unquantised.
        auto_class = architecture.image_text_class or architecture.auto_class(lm_head=True)
    is_cut = architecture.config is not checkpoint.config
    options = {"config": architecture.config} if is_cut else {}
    model, missing = _load_with_report(checkpoint, auto_class, places, dtype=dtype, **options)
    used = model if lm_head else architecture.encoder(model)
    _refuse_missing(checkpoint, model, used, missing)
    if adapter:
        with quiet_transformers():
            adapter.apply(model, used)
    return model


def _load_with_report(
    checkpoint: Checkpoint, auto_class: Any, places: Places, **options: Any
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that the checkpoint could not fill."""
    try:
        model, report = checkpoint.load_weights(
            auto_class,
            device_map=places,
            use_kernels=False,  # On a GPU it would download code from the hub, and run it.
            use_safetensors=".safetensors" in checkpoint.weights.suffixes,
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    except UserError as error:
        if isinstance(places, str) and "offload" in str(error.__cause__):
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


def _dispatch(model: Any, device_map: str) -> None:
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


def _check_runs(encoder: Any, architecture: Architecture) -> None:
    """Offloaded weights are fetched for each pass, which not every model can work with."""
    is_offloaded = any(weight.is_meta for weight in encoder.parameters())
    if is_offloaded and (encoder.device.type == "meta" or architecture.quirks.edits_weights):
        raise UserError(DOES_NOT_FIT)
    try:
        check_architecture(StateReader(encoder, architecture))
    except UserError as error:
        if is_offloaded and error.__cause__:
            raise UserError(DOES_NOT_FIT) from error
        raise


def read_embeddings(checkpoint: Checkpoint) -> list[Tensor]:
    """The trained values of `Architecture.input_embeddings`, each [rows, dim], as stored."""
    architecture = Architecture(checkpoint.config)
    model = checkpoint.without_weights(architecture.auto_class(lm_head=True))
    weights = architecture.input_embeddings(model)
    names = [_names_of(model, weight) for weight in weights]
    modules = {name.split(".")[-2] for name in chain(*names)}
    if checkpoint.adapter and checkpoint.adapter.touches(modules):
        return _adapted_embeddings(checkpoint)
    tables = []
    for weight, aliases in zip(weights, names, strict=True):
        with checkpoint.reading("weights"):
            table = _read_tensor(checkpoint, model, aliases)
        if table is None or table.shape != weight.shape:
            raise UserError(
                f"backbone.name: the weights of {checkpoint.name} have no {aliases[0]} of the "
                f"shape {list(weight.shape)} that its config describes."
            )
        tables.append(table)
    return tables


def draw_embeddings(checkpoint: Checkpoint, seed: int) -> Tensor:
    """[rows, dim]: an untrained token table, at the scale that the model starts from."""
    architecture = Architecture(checkpoint.config)
    model = checkpoint.without_weights(architecture.auto_class(lm_head=True))
    [weight] = architecture.input_embeddings(model)
    generator = torch.Generator().manual_seed(seed)
    return torch.empty(weight.shape).normal_(std=architecture.embedding_std, generator=generator)


@torch.no_grad()
def _adapted_embeddings(checkpoint: Checkpoint) -> list[Tensor]:
    """What the adapted layer gives for every id, which only the loaded model can tell."""
    architecture = Architecture(checkpoint.config)
    if architecture.quirks.character_tables:
        raise UserError("backbone.adapter: an adapter of character embeddings cannot be kept.")
    model = _load_trained(checkpoint, architecture, lm_head=False, dtype=torch.float32)
    layer = architecture.encoder(model).eval().get_input_embeddings()
    # Gemma's and XGLM's layers scale their rows on the way out.
    scale = next((part.embed_scale for part in layer.modules() if hasattr(part, "embed_scale")), 1)
    return [layer(torch.arange(len(layer.weight))) / scale]


def _names_of(model: Any, weight: Tensor) -> list[str]:
    """A tied weight is saved under any one of its names."""
    return [name for name, tied in model.named_parameters(remove_duplicate=False) if tied is weight]


def _read_tensor(checkpoint: Checkpoint, model: Any, names: list[str]) -> Tensor | None:
    path, key = checkpoint.weights, None
    if checkpoint.shards:
        if not (key := _stored_key(model, names, checkpoint.shards)):
            return None
        path = checkpoint.shard(checkpoint.shards[key])
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            key = key or _stored_key(model, names, file.keys())
            return file.get_tensor(key) if key else None
    weights = torch.load(path, map_location="cpu", weights_only=True)
    return weights.get(key or _stored_key(model, names, weights))


def _stored_key(model: Any, names: list[str], stored: Collection[str]) -> str | None:
    """The key that loading would put into the first of `names` that it can fill."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    # Multimodal models are stored under the names that their parts once had.
    conversions = get_model_conversion_mapping(model)
    rules = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
    keys = {rename_source_key(key, rules, [])[0]: key for key in stored}
    keys |= {key: key for key in stored}
    prefix = f"{model.base_model_prefix}."
    spellings = (key for name in names for key in (name, name.removeprefix(prefix), prefix + name))
    return next((keys[spelling] for spelling in spellings if spelling in keys), None)
