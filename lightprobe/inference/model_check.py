"""Finding a saved probe's model, and checking that it is the one that the probe was trained on."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import backbones
from backbones.base import Backbone
from backbones.devices import choose_device
from backbones.hf.architectures import Conventions
from backbones.hf.in_memory import transformers_model
from lightprobe.config.schema import Config
from lightprobe.models import Loaded, recipe_of, source_of
from lightprobe_core.errors import UserError


@dataclass
class TrainedOn:
    """Finds a probe's backbone, and keeps it with its weights from one call to the next."""

    config: Config
    fingerprint: Mapping[str, Any]
    _built: Backbone | None = None
    _given: tuple[Backbone, Backbone] | None = None
    """The last one that a caller passed, and the same with the probe's options."""

    def backbone(self, given: Backbone | None, loaded: Loaded | None) -> Backbone:
        """The one that is `given`, or one over a `loaded` model, or the one that is named."""
        config, fingerprint = self.config, self.fingerprint
        if given is not None:
            may_change = isinstance(given, backbones.LoadedBackbone)
            if self._given is None or self._given[0] is not given or may_change:
                self._given = given, as_trained(given, config, fingerprint)
            return checked(self._given[1], config, fingerprint)
        if loaded:
            self._built = backbone_over(loaded, config, fingerprint, self._built)
            return self._built
        self._built = self._built or backbone_by_name(config, fingerprint)
        return checked(self._built, config, fingerprint)


def backbone_by_name(config: Config, fingerprint: Mapping[str, Any]) -> Backbone:
    if config.backbone.trust_remote_code:
        raise UserError("This probe's model runs its own code. Pass the backbone yourself.")
    if not was_in_memory(fingerprint):
        return as_trained(source_of(config).backbone, config, fingerprint)
    options: dict[str, Any] = dict(recipe_of(config).options)
    try:
        stored = replace(backbones.HuggingFaceBackbone(**options), init="pretrained")
        found = backbones.LoadedBackbone.like(stored, choose_device(), **options)
        found = as_trained(found, config, fingerprint)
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
        backbone = as_trained(source_of(config, loaded).backbone, config, fingerprint)
        return checked(backbone, config, fingerprint)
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
    return as_trained(found, config, fingerprint)


def as_trained(backbone: Backbone, config: Config, fingerprint: Mapping[str, Any]) -> Backbone:
    """The model with the probe's own window and conventions, whichever it came with."""
    if not isinstance(backbone, backbones.HuggingFaceBackbone):
        return backbone
    window, conventions = config.backbone.window, Conventions(**fingerprint.get("conventions", {}))
    if (backbone.window, backbone.conventions) == (window, conventions):
        return backbone
    return backbone.with_options(window=window, conventions=conventions)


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
