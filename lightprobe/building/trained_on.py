"""Finding again the backbone that a saved probe was trained on."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import backbones
from backbones.base import Backbone
from backbones.devices import choose_device
from backbones.hf.loaded import transformers_model
from lightprobe.building.backbones import Loaded, recipe_of, source_of
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError


def backbone_by_name(config: Config, fingerprint: Mapping[str, Any]) -> Backbone:
    if config.backbone.trust_remote_code:
        raise UserError("This probe's model runs its own code. Pass the backbone yourself.")
    if not was_in_memory(fingerprint):
        return source_of(config).backbone
    options: dict[str, Any] = dict(recipe_of(config).options)
    try:
        stored = replace(backbones.HuggingFaceBackbone(**options), init="pretrained")
        found = backbones.LoadedBackbone.like(stored, choose_device(), **options)
        if not found.differences(fingerprint):
            return found
    except UserError:
        pass
    raise UserError(
        f"This probe was trained on a model in memory, which {config.backbone.name} does not load "
        "as it was. Pass it: load_probe(folder, model=model, tokenizer=tokenizer)."
    )


def backbone_over(
    loaded: Loaded, config: Config, fingerprint: Mapping[str, Any], earlier: Backbone | None = None
) -> Backbone:
    """A model in memory has no revision, so one that stands for a named model is taken by name.

    What an `earlier` call gave keeps its copy of the tokenizer, and sees the model as it is now.
    """
    if isinstance(earlier, backbones.LoadedBackbone) and earlier.model in loaded.model.modules():
        earlier.refresh()
        return checked(earlier, config, fingerprint) if was_in_memory(fingerprint) else earlier
    if was_in_memory(fingerprint):
        return checked(source_of(config, loaded).backbone, config, fingerprint)
    options = dict(recipe_of(config).options) | dict.fromkeys(["revision", "device_map", "adapter"])
    given: dict[str, Any] = {k: x for k, x in options.items() if x is not None and k != "name"}
    found = backbones.LoadedBackbone(*loaded, **given) if config.backbone.kind == "hf" else None
    adapted = "adapter" in fingerprint
    names_adapter = adapted and not config.backbone.adapter
    if (
        found is None
        or not (found.name == config.backbone.name or names_adapter)
        or bool(getattr(found.model, "peft_config", None)) != adapted
    ):
        raise UserError(
            f"This probe was trained on {config.backbone.name} {'with' if adapted else 'without'} "
            "an adapter, not on this model."
        )
    return found


def as_trained(backbone: Backbone, reading: int) -> Backbone:
    """The model as it was read when the probe was trained."""
    earlier = backbone.as_read_by(reading)
    if earlier is not backbone:
        warnings.warn(
            f"This probe was trained when {backbone.name} was misread, and it still reads it so. "
            f"Today, {'; '.join(backbone.corrections)}. Train the probe again to have that.",
            stacklevel=2,
        )
    return earlier


def checked(backbone: Backbone, config: Config, fingerprint: Mapping[str, Any]) -> Backbone:
    changed = backbone.differences(fingerprint)
    if changed == ["trial"]:
        warnings.warn(
            "The model has the weights that this probe was trained on, but computes something "
            "else. Is a hook or an adapter on it now, or was there one then?",
            stacklevel=2,
        )
    elif changed:
        raise UserError(
            f"This probe was trained on {config.backbone.name}, and {backbone.name} "
            f"differs from that in: {', '.join(changed)}."
        )
    return backbone


def warn_of_adapter(model: Any, fingerprint: Mapping[str, Any]) -> None:
    """The fingerprint of a model that was in memory does not say whether it had one."""
    had, has = "adapter" in fingerprint, hasattr(transformers_model(model), "peft_config")
    if had != has and not was_in_memory(fingerprint):
        warnings.warn(
            f"This probe was trained {'with' if had else 'without'} an adapter, and is editing a "
            f"model {'with' if has else 'without'} one. Its directions may mean nothing there.",
            stacklevel=3,
        )


def was_in_memory(fingerprint: Mapping[str, Any]) -> bool:
    return "trial" in fingerprint
