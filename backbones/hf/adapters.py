"""PEFT adapters, such as LoRA's: reading their files, and adding them to a model."""

import importlib.util
import json
import re
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from backbones.hf.architectures import TOKEN_TABLES
from backbones.hf.repository import ADAPTER_CONFIG, Repository
from lightprobe_core.errors import UserError

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
KINDS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "LN_TUNING", "TRAINABLE_TOKENS")
"""These live wholly in the model's layers. Others add tokens, or need peft to run each pass."""
UNSUPPORTED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")
PREFIX = "base_model.model."
HARMLESS = re.compile(r"pooler|\.ranknum\.|\.(modules_to_save|original_module)\.weight$")
"""A pooler is not read, AdaLoRA's rank is a constant, and a resized table is saved three times."""
TOKEN_TABLE = re.compile(rf"\.({'|'.join(TOKEN_TABLES)})(\.token_adapter)?(\.base_layer)?\.weight$")


class Adapter(Repository):
    """What peft's `save_pretrained` wrote."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        if not (path := self.find(ADAPTER_CONFIG)):
            raise UserError(f"{self.key}: {self.name} has no {ADAPTER_CONFIG}.")
        with self.reading(ADAPTER_CONFIG):
            return dict(json.loads(path.read_bytes()))

    @property
    def base_model(self) -> tuple[str, str | None]:
        """The name and revision of the model that it was trained on."""
        if not (name := self.settings.get("base_model_name_or_path")):
            raise UserError(
                f"{self.key}: the adapter {self.name} does not name its model. Give the model as "
                "backbone.name, and this as backbone.adapter."
            )
        return str(name), self.settings.get("revision")

    @property
    def has_tokenizer(self) -> bool:
        return self.find("tokenizer_config.json") is not None

    @property
    def embedding_rows(self) -> int | None:
        """The size of its vocabulary, if it holds a whole token table, as after adding tokens."""
        tables = (shape for key, shape in self._shapes.items() if TOKEN_TABLE.search(key))
        return next((shape[0] for shape in tables), None)

    def touches(self, modules: set[str]) -> bool:
        """Whether it has anything for modules of these names, wherever they lie."""
        return any(modules.intersection(key.split(".")) for key in self._shapes)

    def check(self) -> None:
        """Refuse one that could not be applied, before any weights are loaded."""
        if (kind := self.settings.get("peft_type")) not in KINDS:
            raise UserError(
                f"{self.key}: {self.name} is an adapter of the kind {kind}, and lightprobe reads "
                f"only {', '.join(KINDS)}."
            )
        if option := next(filter(self.settings.get, UNSUPPORTED), None):
            raise UserError(f"{self.key}: {self.name} uses {option}, which is not supported.")
        if importlib.util.find_spec("peft") is None:
            raise UserError(
                f"{self.key}: {self.name} holds an adapter, which needs peft: "
                "pip install 'lightprobe[peft]'"
            )

    def apply(self, model: Any, used: nn.Module) -> None:
        """Add it to `model` in place. All that it holds for the part `used` must fit.

        It is not merged, which would round it away in half precision and leak it into tied weights.
        """
        import peft

        rows = self.embedding_rows
        if rows and rows != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(rows, mean_resizing=False)
        # It may have been trained with or without a head.
        tops = {key.removeprefix(PREFIX).partition(".")[0] for key in self._shapes}
        root = model if tops & dict(model.named_children()).keys() else model.base_model
        with self.reading("adapter"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="peft")  # Advice on training and merging.
            config = peft.PeftConfig.from_pretrained(str(self._weights.parent))
            config.task_type, config.inference_mode = None, True
            self._forget_other_heads(config, root)
            adapted = peft.PeftModel(root, config)
            report = peft.set_peft_model_state_dict(adapted, self._load())
        self._refuse_misfits(adapted, used, report)

    def _forget_other_heads(self, config: Any, root: nn.Module) -> None:
        """A classifier's adapter saves its head, which the language model has no place for."""
        paths = [name for name, _ in root.named_modules()]
        saved = getattr(config, "modules_to_save", None) or []
        if saved:
            config.modules_to_save = [
                name for name in saved if any(path.endswith(name) for path in paths)
            ]

    def _refuse_misfits(self, adapted: Any, used: nn.Module, report: Any) -> None:
        """peft would leave the gaps at their starting values, and drop the rest."""
        needed, missing = set(map(id, used.parameters())), set(report.missing_keys)
        gaps = [
            name
            for name, weight in adapted.named_parameters()
            if name in missing and id(weight) in needed and "default" in name.split(".")
        ]
        parts = tuple(f"{PREFIX}{name}." for name, _ in adapted.get_base_model().named_children())
        strays = [key for key in report.unexpected_keys if key.startswith(parts)]
        if misfits := [key for key in gaps + strays if not HARMLESS.search(key)]:
            raise UserError(
                f"{self.key}: the adapter {self.name} does not fit this model. {len(misfits)} of "
                f"its weights are missing or have no place, such as "
                f"{misfits[0].removeprefix(PREFIX)}."
            )

    @cached_property
    def _weights(self) -> Path:
        if self.settings and (path := next(filter(None, map(self.find, WEIGHT_FILES)), None)):
            return path
        raise UserError(f"{self.key}: {self.name} has no {' or '.join(WEIGHT_FILES)}.")

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        with self.reading("adapter"):
            if self._weights.suffix != ".safetensors":
                return {key: list(weight.shape) for key, weight in self._load().items()}
            with safe_open(self._weights, "pt") as file:
                return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118

    def _load(self) -> dict[str, Tensor]:
        if self._weights.suffix == ".safetensors":
            return load_file(self._weights)
        return torch.load(self._weights, map_location="cpu", weights_only=True)
