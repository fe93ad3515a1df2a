"""Where a model's files are, which version they are, and why they cannot be read."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors

from lightprobe.core.errors import UserError
from lightprobe.core.storage import atomic_write, cache_folder, file_digest, value_digest

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
NOT_MODEL_FILES = {".md", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".ot", ".log"}
REMEMBER_DIGESTS_ABOVE_BYTES = 50_000_000


@dataclass
class Checkpoint:
    """A model's folder, or one commit of its repository on the hub."""

    name: str
    requested_revision: str | None = None
    trust_remote_code: bool = False

    @cached_property
    def folder(self) -> Path | None:
        """The local folder, or None for a model on the hub."""
        path = Path(self.name).expanduser()
        if not path.is_dir():
            if path.exists() or self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
                raise UserError(f"backbone.name: {self.name} is not a folder.")
            return None
        if not (path / "config.json").is_file():
            raise UserError(f"backbone.name: the folder {self.name} has no config.json.")
        if self.requested_revision:
            raise UserError(f"backbone.revision is for hub models, and {self.name} is a folder.")
        return path

    @cached_property
    def revision(self) -> str:
        """The hub commit, or a digest of the folder's contents."""
        if self.folder:
            with self.reading("files"):
                digests = {
                    path.name: _remembered_digest(path)
                    for path in self.folder.iterdir()
                    if path.is_file()
                    and path.suffix not in NOT_MODEL_FILES
                    and not path.name.startswith(".")
                }
            return value_digest(digests)
        # The hub cache files each download under its commit, and answers for it when offline.
        with self.reading("config"):
            config = huggingface_hub.hf_hub_download(
                self.name, "config.json", revision=self.requested_revision
            )
        return Path(config).parent.name

    @cached_property
    def config(self) -> Any:
        return self.load(transformers.AutoConfig, "config")

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.load(transformers.AutoTokenizer, "tokenizer")
        # With no vocabulary file, transformers builds a tokenizer of special tokens and a space.
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
            raise UserError(
                f"backbone.name: {self.name} has no vocabulary. Save the tokenizer beside the "
                "model, with tokenizer.save_pretrained."
            )
        return tokenizer

    @cached_property
    def weights(self) -> Path:
        """The file that holds the weights, or the index of their shards."""
        for filename in WEIGHT_FILES:
            if path := self._find(filename):
                return path
        raise UserError(
            f"backbone.name: found no weights for {self.name} (model.safetensors or "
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
        if path := self._find(filename):
            return path
        raise UserError(f"backbone.name: cannot find or download {filename} of {self.name}.")

    def check_local_weights(self) -> None:
        """Refuse a folder that lacks any. On the hub, asking would download them."""
        if self.folder:
            for filename in set(self.shards.values()):
                self.shard(filename)

    def load(self, auto_class: Any, part: str, **options: Any) -> Any:
        """Call `from_pretrained` on exactly this version of the model."""
        if not self.folder:
            options["revision"] = self.revision
        with self.reading(part), quiet_transformers():
            return auto_class.from_pretrained(
                str(self.folder or self.name), trust_remote_code=self.trust_remote_code, **options
            )

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """Turn a failure to read someone else's files into a message for the user."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Damaged files raise anything, even a bare Exception.
            raise UserError(self._explain(error, part)) from error

    def _find(self, filename: str) -> Path | None:
        if self.folder:
            return self.folder / filename if (self.folder / filename).is_file() else None
        with self.reading("weights"):
            try:
                path = huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision)
            except hub_errors.EntryNotFoundError:
                return None
        return Path(path)

    def _explain(self, error: BaseException, part: str) -> str:
        name = self.name
        match error:
            case hub_errors.GatedRepoError():
                return (
                    f"backbone.name: {name} is gated. Accept its terms at "
                    f"https://huggingface.co/{name}, then run `hf auth login`."
                )
            case hub_errors.RevisionNotFoundError():
                return f"backbone.revision: {name} has no revision {self.requested_revision}."
            case hub_errors.RepositoryNotFoundError() | hub_errors.HFValidationError():
                return (
                    f"backbone.name: {name} is neither a folder nor a model on the hub. "
                    "If it is private, run `hf auth login`."
                )
            case hub_errors.LocalEntryNotFoundError() | hub_errors.HfHubHTTPError():
                return (
                    f"backbone.name: {name} is not a folder or in the hub cache, and the hub is "
                    "out of reach or does not serve it. Check the name and the network, or "
                    "download the model elsewhere and set backbone.name to its folder."
                )
            case pickle.UnpicklingError():
                return (
                    f"backbone.name: the weights of {name} are a pickle that is damaged or would "
                    "run code. If you trust it, convert it with from_pretrained(..., "
                    "weights_only=False) and save_pretrained."
                )
        if "trust_remote_code" in str(error):
            return (
                f"backbone.name: {name} needs its own Python code. If you trust that code, set "
                "backbone.trust_remote_code=true."
            )
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"backbone.name: cannot read the {part} of {name}: {cause}"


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


def _remembered_digest(path: Path) -> str:
    """A file's digest. Large files are read again only when the file system says they changed."""
    stat = path.stat()
    if stat.st_size <= REMEMBER_DIGESTS_ABOVE_BYTES:
        return file_digest(path)
    identity = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    note = cache_folder() / "digests" / value_digest(identity)
    if not note.is_file():
        with atomic_write(note) as partial:
            partial.write_text(file_digest(path))
    return note.read_text()
