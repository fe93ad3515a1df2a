"""A model that the user already holds in memory, as a backbone."""

import copy
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from types import MethodType
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from backbones.base import Init, TokenTable
from backbones.hf.architectures import Architecture
from backbones.hf.backbone import HuggingFaceBackbone
from backbones.hf.checkpoint import Checkpoint
from backbones.hf.cpu_kernels import use_fast_cpu_kernels
from backbones.hf.hub_kernels import set_to_evaluate
from backbones.hf.identity import run_trial, same_trial
from backbones.hf.states import StateReader
from backbones.hf.token_table import build_token_table
from backbones.hf.trials import check_architecture
from lightprobe_core.errors import UserError
from lightprobe_core.storage import value_digest

CHECKSUM_CHUNK = 2**24
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


class LoadedBackbone(HuggingFaceBackbone):
    """A model of transformers that you hold in memory, with its tokenizer.

    It runs on its own device, with its hooks and adapters, and nothing in it is changed. The
    options are those of `HuggingFaceBackbone`.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, **options: Any) -> None:
        self.model = transformers_model(model)
        if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise UserError("A model in memory needs its tokenizer: pass tokenizer= as well.")
        super().__init__(options.pop("name", name_of(self.model)), **options)
        for key in ("revision", "device_map", "adapter"):
            if getattr(self, key, None):
                raise UserError(f"backbone.{key} has no effect on a model in memory. Remove it.")
        self._checkpoint = Checkpoint(self.name, trust_remote_code=self.trust_remote_code)
        # A fast tokenizer keeps the padding and truncation of its last call, so ours is a copy.
        self._checkpoint.tokenizer = copy.deepcopy(tokenizer)
        self._checkpoint.config = copy.deepcopy(self.model.config)
        if type(self.model).__module__.startswith("transformers_modules"):
            # A random model is built by the code that this one runs, not by the hub's latest.
            self._checkpoint.folder = Path(inspect.getfile(type(self.model))).parent

    @classmethod
    def like(cls, backbone: HuggingFaceBackbone, device: torch.device, **options: Any) -> Any:
        """The model that `backbone` names, fingerprinted as if the user had loaded it."""
        model = backbone._model(device, lm_head=False)  # noqa: SLF001
        return cls(model, backbone.token_reader.tokenizer, **options)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """`trial` tells what the weights do not: a hook, or an adapter that is switched off."""
        if self.head is not None:
            return self._all_heads.fingerprint | self._rare_options
        identity = {
            "kind": "hf in memory",
            "weights": self._weights_digest,
            "tokenizer": self._tokenizer_digest,
        }
        identity |= {key: getattr(self, key) for key in ("init", "pooling", "start_token")}
        identity["dtype"] = self.resolved_dtype
        seed = None if self.init == "pretrained" else self.init_seed
        return identity | {"init_seed": seed, "trial": self._trained_trial()} | self._rare_options

    @property
    def resolved_dtype(self) -> str:
        """Its config may still give the one that it was loaded in."""
        return str(self.model.dtype).removeprefix("torch.") if self.dtype == "auto" else self.dtype

    @property
    def identity(self) -> dict[str, Any]:
        return self._all_heads.measured_identity

    def refresh(self, hooks: bool = True) -> None:
        """Look at the model again, which may have trained further or got a hook.

        Without `hooks`, its identity keeps the last trial, which saves a forward pass.
        """
        stale = ["fingerprint", "measured_identity", "token_table_identity"]
        for backbone in (self, self._all_heads):
            for name in [*stale, "_trial"] if hooks else stale:
                vars(backbone).pop(name, None)
        self._models.clear()

    def with_options(self, **options: Any) -> Self:
        present = {field.name: getattr(self, field.name) for field in fields(self)}
        return type(self)(self.model, self._checkpoint.tokenizer, **present | options)

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        trials = stored.get("trial", ()), self.fingerprint["trial"]
        is_close = same_trial(*trials, is_float32=self.resolved_dtype == "float32")
        return [key for key in super().differences(stored) if key != "trial" or not is_close]

    def token_table(self) -> TokenTable:
        if self.init == "random" or not self.has_token_table:
            return super().token_table()
        [embeddings] = self._architecture.input_embeddings(self.model)
        return build_token_table(self._checkpoint.tokenizer, embeddings.detach().cpu())

    def _needed_for(self, layers: Sequence[int], device: torch.device) -> Architecture:
        return self._architecture

    def _load(self, device: torch.device, lm_head: bool, init: Init, needed: Architecture) -> Any:
        if init == "pretrained":
            return self._working_copy(lm_head)
        random_model = super()._load(device, lm_head, "random", needed)
        if init == "random_above_embeddings":
            tables = map(self._architecture.input_embeddings, (random_model, self.model))
            for weight, trained in zip(*tables, strict=True):
                weight.copy_(trained.detach())
        return random_model

    def _working_copy(self, lm_head: bool) -> Any:
        if lm_head and self.model.get_output_embeddings() is None:
            raise UserError(
                f"This needs the language-model head, and a {type(self.model).__name__} has none. "
                "Load the model with AutoModelForCausalLM or AutoModelForMaskedLM."
            )
        model = copy_sharing_weights(self.model)
        used = model if lm_head else self._architecture.encoder(model)
        self._architecture.prepare(used)
        is_plain = not any("forward" in vars(module) for module in used.modules())
        if is_plain and all(weight.is_cpu for weight in used.parameters()):
            use_fast_cpu_kernels(used)
        return used

    @property
    def _weights_digest(self) -> str:
        """Of the part that reads text, so that the same model has the same under any head."""
        return _digest_of_weights(self._architecture.encoder(self.model))

    @cached_property
    def _tokenizer_digest(self) -> str:
        tokenizer, frame = self._checkpoint.tokenizer, self.token_reader.frame
        backend = self.token_reader.plain.backend
        rules = json.loads(backend.to_str()) if backend else type(tokenizer).__name__
        return value_digest([rules, tokenizer.chat_template, frame.prefix, frame.suffix])

    @property
    def _token_table_dtype(self) -> torch.dtype:
        return torch.float32 if self.init == "random" else self.model.dtype

    def _trained_trial(self) -> list[float]:
        """Of the user's model, even if this backbone is its random twin."""
        model = self._working_copy(lm_head=False)
        check_architecture(StateReader(model, self._architecture))
        return run_trial(model, self._architecture)


def transformers_model(model: Any) -> Any:
    """The model inside any wrapper, such as PEFT's or that of `torch.compile`."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = next((part for part in modules if isinstance(part, transformers.PreTrainedModel)), None)
    if found is None:
        raise UserError(
            f"model must be a model of transformers, not a {type(model).__name__}. For one on "
            "disk or on the hub, set backbone.name."
        )
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise UserError("model: an adapter that adds tokens of its own is not supported.")
    return found


def name_of(model: Any) -> str:
    return model.name_or_path or type(model).__name__


def copy_sharing_weights(model: nn.Module) -> Any:
    """A copy for evaluation that takes no memory. Its modes, settings and hooks are ours."""
    copied = copy.deepcopy(model, dict(_not_copied(model)))
    set_to_evaluate(copied)
    return copied


def _not_copied(model: nn.Module) -> Iterator[tuple[int, object]]:
    """By id, what stands for it in a copy: weights, and whatever the user has hung on a module."""
    copied = (nn.Module, transformers.PreTrainedConfig, dict, set, list, partial, MethodType)
    for module in model.modules():
        values = vars(module).values()
        for value in chain(values, *(held.values() for held in values if isinstance(held, dict))):
            if type(value) is nn.Parameter:
                yield id(value), nn.Parameter(value.detach(), requires_grad=False)
            elif not (isinstance(value, copied) and _belongs(value, module)):
                yield id(value), value


def _belongs(value: object, module: nn.Module) -> bool:
    """A callable does if it is the module's `forward`, as accelerate's and a kernel's are."""
    if isinstance(value, MethodType):
        return value.__self__ is module and value is vars(module).get("forward")
    return not isinstance(value, partial) or value is vars(module).get("forward")


def _digest_of_weights(model: nn.Module) -> str:
    """A pooler is left out: it is not read, and a model with a head may have none."""
    return value_digest(
        {
            name: _checksum(tensor)
            for name, tensor in model.state_dict().items()
            if torch.is_tensor(tensor) and not tensor.is_meta and "pooler" not in name
        }
    )


def _checksum(tensor: Tensor) -> list[int]:
    """Fletcher's sums of its bits, which are the same on any device, and take no copy off it."""
    bits = tensor.detach().reshape(-1).view(_INTEGERS[tensor.element_size()])
    sums = (
        chunk.cumsum(0, dtype=torch.int64) for chunk in bits.split(CHECKSUM_CHUNK) if len(chunk)
    )
    return [*tensor.shape, *(int(total) for run in sums for total in (run[-1], run.sum()))]
