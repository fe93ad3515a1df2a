"""Where a model's or an adapter's files are, their version, and why they cannot be read."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from backbones.errors import cause_of
from lightprobe_core.errors import UserError
from lightprobe_core.storage import atomic_write, cache_folder, file_digest, stamp, value_digest

MODEL_CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
NOT_MODEL_FILES = {".md", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".ot", ".log"}
WEIGHT_SUFFIXES = {".safetensors", ".bin"}
REMEMBER_DIGESTS_ABOVE_BYTES = 50_000_000


@dataclass
class Repository:
    """A folder, or one commit of a repository on the hub."""

    name: str
    requested_revision: str | None = None
    key: str = "backbone.name"
    """What messages call the setting that named it."""

    @cached_property
    def folder(self) -> Path | None:
        """The local folder, or None for a repository on the hub."""
        path = Path(self.name).expanduser()
        if not path.is_dir():
            if path.exists() or self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
                raise UserError(f"{self.key}: {self.name} is not a folder.")
            return None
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
            try:
                return self._any_config(self.requested_revision).parent.name
            except (hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError) as error:
                self._blame_the_revision(error)
                raise

    @cached_property
    def local_files(self) -> Path | None:
        """The folder, or the hub cache's copy if it has the weights and the hub does not answer.

        The hub would be asked for each file that a model lacks, for 23 seconds at a time.
        """
        if self.folder:
            return self.folder
        config = huggingface_hub.try_to_load_from_cache(
            self.name, MODEL_CONFIG, revision=self.revision
        )
        files = Path(config).parent.iterdir() if isinstance(config, str) else ()
        if weights := next((path for path in files if path.suffix in WEIGHT_SUFFIXES), None):
            url = huggingface_hub.hf_hub_url(self.name, MODEL_CONFIG, revision=self.revision)
            try:
                huggingface_hub.get_hf_file_metadata(url)
            except Exception:  # Those of the network belong to whichever client the hub uses.
                return weights.parent
        return None

    def find(self, filename: str) -> Path | None:
        """One of its files, downloaded if need be."""
        if folder := self.local_files:
            return folder / filename if (folder / filename).is_file() else None
        with self.reading(filename):
            try:
                path = huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision)
            except hub_errors.EntryNotFoundError:
                return None
        return Path(path)

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """Turn a failure to read someone else's files into a message for the user."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Damaged files raise anything, even a bare Exception.
            raise UserError(self._explain(error, part)) from error

    def _any_config(self, revision: str | None) -> Path:
        try:
            path = huggingface_hub.hf_hub_download(self.name, MODEL_CONFIG, revision=revision)
        except hub_errors.EntryNotFoundError as error:
            # Asking a hub that is out of reach again would double the wait.
            answered = isinstance(error, hub_errors.HfHubHTTPError)
            path = huggingface_hub.hf_hub_download(
                self.name, ADAPTER_CONFIG, revision=revision, local_files_only=not answered
            )
        return Path(path)

    def _blame_the_revision(self, error: Exception) -> None:
        """A mirror, or the cache when offline, does not say which of the two it lacks."""
        if not self.requested_revision or isinstance(error, hub_errors.RevisionNotFoundError):
            return
        try:
            self._any_config(None)
        except (hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError):
            return
        raise UserError(
            f"backbone.revision: found the main branch of {self.name}, but not the revision "
            f"{self.requested_revision}. It does not exist, or it is not in the hub cache and the "
            "hub is out of reach or does not serve it."
        ) from error

    def _explain(self, error: BaseException, part: str) -> str:
        name, key = self.name, self.key
        match error:
            case hub_errors.GatedRepoError():
                return (
                    f"{key}: {name} is gated. Accept its terms at "
                    f"https://huggingface.co/{name}, then run `hf auth login`."
                )
            case hub_errors.RevisionNotFoundError():
                return f"backbone.revision: {name} has no revision {self.requested_revision}."
            case hub_errors.RepositoryNotFoundError() | hub_errors.HFValidationError():
                return (
                    f"{key}: {name} is neither a folder nor a model on the hub. "
                    "If it is private, run `hf auth login`."
                )
            case hub_errors.LocalEntryNotFoundError() | hub_errors.HfHubHTTPError():
                return (
                    f"{key}: {name} is not a folder or in the hub cache, and the hub is "
                    "out of reach or does not serve it. Check the name and the network, or "
                    f"download the model elsewhere and set {key} to its folder."
                )
            case pickle.UnpicklingError():
                return (
                    f"{key}: the weights of {name} are a pickle that is damaged or would "
                    "run code. If you trust it, convert it with from_pretrained(..., "
                    "weights_only=False) and save_pretrained."
                )
        if "trust_remote_code" in str(error):
            return (
                f"{key}: {name} needs its own Python code. If you trust that code, set "
                "backbone.trust_remote_code=true."
            )
        return f"{key}: cannot read the {part} of {name}: {cause_of(error)}"


def _remembered_digest(path: Path) -> str:
    """A file's digest. Large files are read again only when the file system says they changed."""
    stat = path.stat()
    if stat.st_size <= REMEMBER_DIGESTS_ABOVE_BYTES:
        return file_digest(path)
    identity = [str(path.resolve()), *stamp(stat)]
    note = cache_folder() / "digests" / value_digest(identity)
    with suppress(OSError):
        return note.read_text()
    digest = file_digest(path)
    with suppress(OSError), atomic_write(note) as partial:  # The cache may be read-only.
        partial.write_text(digest)
    return digest
