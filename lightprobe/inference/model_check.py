"""Finding a saved probe's model, and checking that it is the one that the probe was trained on.

A Hugging Face model is known by the identity of its weights. Any other backbone is known by its
fingerprint, and so is the model of a probe that stored no identity.
"""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import backbones
from backbones.base import Backbone
from backbones.devices import choose_device
from backbones.hf.architectures import Architecture, Conventions
from backbones.hf.chat_template import PinnedTemplate
from backbones.hf.identity import describe_weights, identity_differences, same_weights
from lightprobe.inference.probe_file import Model
from lightprobe.models import build_backbone
from lightprobe_core.errors import UserError

READING_OPTIONS = ("init", "init_seed", "pooling", "start_token", "site", "head", "window")
"""Those of a Hugging Face backbone that the probe decides, whichever model it is given."""
ADVICE = (
    "To use it all the same, as for a quantised copy, pass allow_other_weights=True to load_probe, "
    "or --allow-other-weights to predict."
)


@dataclass
class ModelFinder:
    """Gives a probe its backbone, and keeps that with its weights from one call to the next."""

    trained: Model
    reads_token_table: bool
    chosen: Any
    """If not None, it takes the place of the stored name: another name, or a model in memory."""
    tokenizer: Any
    allow_other_weights: bool
    _backbone: Backbone | None = field(default=None, init=False)
    _given: tuple[Backbone, Backbone] | None = field(default=None, init=False)
    """The last one that a caller passed, and the same with the probe's options."""

    def backbone(self, given: Backbone | None) -> Backbone:
        if given is None:
            found = self._backbone = self._backbone or self._find()
        else:
            if self._given is None or self._given[0] is not given:
                self._given = given, self._as_trained(given)
            found = self._given[1]
        if isinstance(found, backbones.LoadedBackbone):
            found.refresh(hooks=self._was_in_memory)  # It may have trained further.
        self._check(found)
        return found

    def check_chat_template(self, backbone: Backbone) -> None:
        """For a probe that stored none. Only a chat is read differently under another template."""
        if "chat_template" in self._differences(backbone) and not self.allow_other_weights:
            raise UserError(
                f"This probe was trained on {self.trained.name}, and {backbone.name} has another "
                f"chat template, so it would read a chat differently. {ADVICE}"
            )

    def _check(self, backbone: Backbone) -> None:
        if self.allow_other_weights:
            return
        changed = [key for key in self._differences(backbone) if key != "chat_template"]
        if changed == ["trial"]:
            warnings.warn(
                "The model has the weights that this probe was trained on, but computes something "
                "else. Has its config changed? Is a hook on it now, or was there one then?",
                stacklevel=2,
            )
        elif changed:
            adapter = " with an adapter" if "adapter" in self.trained.fingerprint else ""
            raise UserError(
                f"This probe was trained on {self.trained.name}{adapter}, and {backbone.name} "
                f"differs from that in: {', '.join(changed)}. {ADVICE}"
            )

    def _differences(self, backbone: Backbone) -> list[str]:
        trained = self.trained
        if trained.kind != "hf" or not isinstance(backbone, backbones.HuggingFaceBackbone):
            return backbone.differences(trained.fingerprint)
        if trained.identity:
            table = self.reads_token_table
            found = backbone.token_table_identity if table else backbone.measured_identity
            return identity_differences(trained.identity, found)
        if isinstance(backbone, backbones.LoadedBackbone) and not self._was_in_memory:
            return _differences_by_name(backbone.model, trained, backbone.name == trained.name)
        return [key for key in backbone.differences(trained.fingerprint) if key != "dtype"]

    @property
    def _was_in_memory(self) -> bool:
        return "trial" in self.trained.fingerprint

    @property
    def _template(self) -> dict[str, PinnedTemplate]:
        """The option by which a backbone reads chats as the probe learned them."""
        stored = (self.trained.identity or {}).get("template")
        return {"chat_template": PinnedTemplate(**stored)} if stored and stored["source"] else {}

    def _find(self) -> Backbone:
        trained, chosen = self.trained, self.chosen
        if not isinstance(chosen, str | None):
            if trained.kind != "hf":
                raise UserError(f"This probe was trained on {trained.name}, not on this model.")
            keys = ("dtype", "max_tokens", "trust_remote_code", *READING_OPTIONS)
            options = {key: trained.options[key] for key in keys} | self._template
            return self._as_trained(backbones.LoadedBackbone(chosen, self.tokenizer, **options))
        if trained.options.get("trust_remote_code"):
            raise UserError("This probe's model runs its own code. Pass the backbone yourself.")
        if chosen is None:
            return self._by_stored_name()
        # A name stands for the whole model, which may hold the adapter or have it merged in.
        whole = self._built(name=chosen, revision=None, adapter=None)
        if trained.options.get("adapter") and self._differences(whole):
            whole.release()
            with suppress(UserError):
                adapted = self._built(name=chosen, revision=None)
                return whole if self._differences(adapted) else adapted
        return whole

    def _by_stored_name(self) -> Backbone:
        name = self.trained.name
        try:
            found = self._built()
            changed = {*self._differences(found)} - {"chat_template"}
        except UserError as error:
            if not self._was_in_memory:
                raise UserError(
                    f"This probe's model, {name}, does not load. If it has moved, give its place "
                    f"as --model to predict, or as model= to load_probe. The cause: {error}"
                ) from None
        else:
            if not (self._was_in_memory and changed) or self.allow_other_weights:
                return found
        raise UserError(
            f"This probe was trained on a model in memory, which {name} does not load as it was. "
            "Pass it: load_probe(folder, model=model, tokenizer=tokenizer), or give a folder "
            "that it was saved to as model= or --model."
        )

    def _built(self, **changes: Any) -> Backbone:
        options = {key: changes.get(key, value) for key, value in self.trained.options.items()}
        options |= self._template
        if not self._was_in_memory or self.trained.identity:
            return self._as_trained(build_backbone(self.trained.kind, options))
        # Its fingerprint can only be compared with that of another model in memory.
        named = replace(backbones.HuggingFaceBackbone(**options), init="pretrained")
        return self._as_trained(backbones.LoadedBackbone.like(named, choose_device(), **options))

    def _as_trained(self, backbone: Backbone) -> Backbone:
        """The model with the probe's own way of reading, whichever it came with."""
        if self.trained.kind != "hf" or not isinstance(backbone, backbones.HuggingFaceBackbone):
            return backbone
        wanted = {key: self.trained.options[key] for key in READING_OPTIONS}
        wanted["conventions"] = Conventions(**self.trained.fingerprint.get("conventions", {}))
        pinned = self._template.get("chat_template")
        if pinned and pinned != backbone.token_reader.template.pinned:
            wanted["chat_template"] = pinned
        if all(getattr(backbone, key) == value for key, value in wanted.items()):
            return backbone
        return backbone.with_options(**wanted)


def warn_of_other_weights(model: Any, trained: Model) -> None:
    """Editing a relative of the probe's model is an experiment that a user may well intend."""
    if trained.identity:
        weights = describe_weights(Architecture(model.config).encoder(model))
        changed = [] if same_weights(trained.identity["weights"], weights) else ["weights"]
    else:
        is_named_alike = Path(model.name_or_path).name == Path(trained.name).name
        changed = _differences_by_name(model, trained, is_named_alike)
    if changed:
        warnings.warn(
            f"This probe was trained on {trained.name}, and is editing a model that differs from "
            f"that in: {', '.join(changed)}. Its directions may mean nothing there.",
            stacklevel=4,
        )


def _differences_by_name(model: Any, trained: Model, has_its_name: bool) -> list[str]:
    """With no identity, all that can be asked of a model in memory is its name and its adapter."""
    had_adapter = "adapter" in trained.fingerprint
    is_known = "trial" not in trained.fingerprint
    names_adapter = had_adapter and not trained.options.get("adapter")
    differs = {
        "name": not (has_its_name or names_adapter),
        "adapter": is_known and bool(getattr(model, "peft_config", None)) != had_adapter,
    }
    return [key for key, does in differs.items() if does]
