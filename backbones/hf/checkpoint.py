"""A model's config, tokenizer and weights, all of one version, and its adapter if it has one."""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from backbones.hf import hub_kernels
from backbones.hf.adapters import Adapter
from backbones.hf.repository import ADAPTER_CONFIG, MODEL_CONFIG, Repository
from lightprobe_core.errors import UserError

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass
class Checkpoint(Repository):
    """A model's folder, or one commit of its repository on the hub."""

    trust_remote_code: bool = False
    adapter: Adapter | None = None

    @property
    def holds_its_adapter(self) -> bool:
        """Whether the adapter lies beside the weights, in one folder or repository."""
        return self.adapter is not None and self.adapter.name == self.name

    @cached_property
    def config(self) -> Any:
        config = self.load(transformers.AutoConfig, "config")
        if self.adapter and self.adapter.embedding_rows:
            config.get_text_config().vocab_size = self.adapter.embedding_rows
        return config

    @cached_property
    def tokenizer(self) -> Any:
        # An adapter that was saved with a tokenizer may have added tokens or a chat template.
        owner = self.adapter if self.adapter and self.adapter.has_tokenizer else self
        options = {} if owner is self else {"config": self.config}
        tokenizer = self._load_from(owner, transformers.AutoTokenizer, "tokenizer", **options)
        # With no vocabulary file, transformers builds a tokenizer of special tokens and a space.
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
            raise UserError(
                f"{owner.key}: {owner.name} has no vocabulary. Save the tokenizer beside the "
                "model, with tokenizer.save_pretrained."
            )
        return tokenizer

    @cached_property
    def weights(self) -> Path:
        """The file that holds the weights, or the index of their shards."""
        for filename in WEIGHT_FILES:
            if path := self.find(filename):
                return path
        raise UserError(
            f"{self.key}: found no weights for {self.name} (model.safetensors or "
            "pytorch_model.bin, whole or in shards)."
            + ("" if self.folder else " If you are offline, they are not in the hub cache.")
        )

    @cached_property
    def shards(self) -> dict[str, str]:
        """The name of the file that holds each weight; empty if there is just one file."""
        if self.weights.suffix != ".json":
            return {}
        with self.reading("weights"):
            return json.loads(self.weights.read_bytes())["weight_map"]

    def shard(self, filename: str) -> Path:
        """One shard of the weights, downloaded if need be."""
        if path := self.find(filename):
            return path
        raise UserError(f"{self.key}: cannot find or download {filename} of {self.name}.")

    def check_local_weights(self) -> None:
        """Refuse a folder that lacks any. On the hub, asking would download them."""
        if self.folder:
            for filename in set(self.shards.values()):
                self.shard(filename)

    def load(self, auto_class: Any, part: str, **options: Any) -> Any:
        """Call `from_pretrained` on exactly this version of the model."""
        return self._load_from(self, auto_class, part, **options)

    def load_weights(self, auto_class: Any, **options: Any) -> Any:
        """As `load`, but without an adapter that lies beside the weights."""
        if not self.trust_remote_code:
            options |= hub_kernels.options_to_load(options.get("config", self.config))
        for filename in sorted(set(self.shards.values())):
            self.shard(filename)  # Download here, where progress bars are not hidden.
        with self._constructing():
            if self.holds_its_adapter:
                return self._load_without_adapter(auto_class, **options)
            return self.load(auto_class, "weights", **options)

    def _load_without_adapter(self, auto_class: Any, **options: Any) -> Any:
        # transformers applies it, or a part or none of it, by the class and by what is installed.
        with tempfile.TemporaryDirectory() as folder:
            for path in self.weights.parent.iterdir():
                if path.name != ADAPTER_CONFIG:
                    Path(folder, path.name).symlink_to(path.resolve())
            with self.reading("weights"), quiet_transformers():
                return auto_class.from_pretrained(
                    folder, trust_remote_code=self.trust_remote_code, **options
                )

    def build(self, auto_class: Any, **options: Any) -> Any:
        """Call `from_config`, with exactly this version of any code that comes with the model."""
        config = copy.deepcopy(self.config)  # Models write to their config.
        custom_class = (getattr(config, "auto_map", None) or {}).get(auto_class.__name__)
        if not self.trust_remote_code:
            options |= hub_kernels.options_to_build(config)
        with self.reading("config"), quiet_transformers(), self._constructing():
            # `--` points into another repository, which our commit says nothing about.
            if custom_class and "--" not in custom_class and self.trust_remote_code:
                config.name_or_path = str(self.folder or self._download_code(custom_class))
            return auto_class.from_config(
                config, trust_remote_code=self.trust_remote_code, **options
            )

    def without_weights(self, auto_class: Any) -> Any:
        """The model's names and shapes, with no memory behind them."""
        with torch.device("meta"):
            return self.build(auto_class)

    def _constructing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.trust_remote_code else hub_kernels.constructors_fetch_nothing()

    def _download_code(self, custom_class: str) -> Path:
        """A folder with this commit's code. Given a hub id, `from_config` takes the main branch."""
        from transformers.dynamic_module_utils import get_cached_module_file

        filename = f"{custom_class.partition('.')[0]}.py"
        get_cached_module_file(self.name, filename, revision=self.revision)  # With its imports.
        return self.shard(filename).parent

    def _load_from(self, files: Repository, auto_class: Any, part: str, **options: Any) -> Any:
        if not files.local_files:
            options["revision"] = files.revision
        with files.reading(part), quiet_transformers():
            return auto_class.from_pretrained(
                str(files.local_files or files.name),
                trust_remote_code=self.trust_remote_code,
                **options,
            )


def open_checkpoint(
    name: str, revision: str | None, trust_remote_code: bool, adapter: str | None
) -> Checkpoint:
    """`name` is a model, a model with an adapter beside it, or an adapter that names its model."""
    named = Checkpoint(name, revision, trust_remote_code=trust_remote_code)
    if not named.find(ADAPTER_CONFIG):
        if named.folder and not named.find(MODEL_CONFIG):
            raise UserError(f"backbone.name: the folder {name} has no {MODEL_CONFIG}.")
        named.adapter = None if adapter is None else Adapter(adapter, key="backbone.adapter")
        return named
    if adapter is not None:
        raise UserError(f"backbone.adapter: {name} holds an adapter already. Name its base model.")
    named_adapter = Adapter(name, revision)
    if named.find(MODEL_CONFIG) and any(map(named.find, WEIGHT_FILES)):
        named.adapter = named_adapter
        return named
    base, base_revision = named_adapter.base_model
    key = f"backbone.name (the base model of {name})"
    found = Checkpoint(base, base_revision, key, trust_remote_code, named_adapter)
    try:
        _ = found.revision
    except UserError as error:
        raise UserError(
            f"{error} To use another copy of it, name that as backbone.name and {name} as "
            "backbone.adapter."
        ) from error
    if found.find(ADAPTER_CONFIG):
        raise UserError(f"{key}: {base} holds an adapter too. Merge that into its weights first.")
    return found


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide load reports and their bars. What matters in them is checked and raised instead."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
