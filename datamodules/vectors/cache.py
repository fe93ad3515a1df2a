"""Extract once: one flat, memory-mapped matrix per backbone, list of texts and layer."""

import errno
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from backbones.base import Backbone, Encoded
from backbones.text import Text
from datamodules.vectors.cache_entries import vectors_folder
from lightprobe_core.errors import UserError
from lightprobe_core.progress import progress_bars
from lightprobe_core.storage import atomic_write, value_digest

# Part of every key: raise it when a change to any backbone changes its vectors.
CACHE_VERSION = 2


@dataclass(frozen=True)
class CachedVectors:
    matrices: dict[int, Tensor]
    """For each layer, [words, dim] in float32: the words of all the texts, in order."""
    counts: Counter[str]


def cached_vectors(
    backbone: Backbone,
    texts: Sequence[Text],
    layers: Sequence[int],
    device: torch.device,
    label: str = "",
) -> CachedVectors:
    """Map the layers' vectors from the cache, after extracting any that it lacks in one pass."""
    folder, fingerprint = entry_folder(backbone, texts), backbone.fingerprint
    offsets = np.cumsum([0, *(len(text.words) for text in texts)])
    shapes = {layer: (int(offsets[-1]), backbone.widths[layer]) for layer in sorted(set(layers))}
    # Files arrive whole, so reading needs no lock, which a read-only disk could not give.
    with suppress(FileNotFoundError):  # It is being pruned.
        if not _missing_in(folder, shapes):
            return _mapped(folder, shapes)
    with _locked(folder):
        if missing := {layer: shapes[layer] for layer in _missing_in(folder, shapes)}:
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
            _extract(backbone, texts, offsets, missing, device, folder, label, fingerprint)
        return _mapped(folder, shapes)


def entry_folder(backbone: Backbone, texts: Sequence[Text]) -> Path:
    """Where these vectors are kept. The name covers everything that could change them."""
    content = [
        text.tokens or ((text.string, text.spans) if backbone.reads_running_text else text.words)
        for text in texts
    ]
    key = value_digest([CACHE_VERSION, type(backbone).__name__, backbone.fingerprint, content])
    if code := backbone.built_from.code:
        key = value_digest([key, code])
    return vectors_folder() / key[:32]


def missing_layers(backbone: Backbone, texts: Sequence[Text], layers: Iterable[int]) -> list[int]:
    """Those that the cache does not hold for these texts."""
    words = count_words(texts)
    shapes = {layer: (words, backbone.widths[layer]) for layer in layers}
    return _missing_in(entry_folder(backbone, texts), shapes)


def count_words(texts: Sequence[Text]) -> int:
    return sum(len(text.words) for text in texts)


def cut_into_parts(texts: Sequence[Text], parts: int) -> list[Sequence[Text]]:
    return [texts[n * len(texts) // parts : (n + 1) * len(texts) // parts] for n in range(parts)]


def _missing_in(folder: Path, shapes: Mapping[int, tuple[int, int]]) -> list[int]:
    """The layers that an entry lacks, or holds only part of."""
    intact = _read_counts(folder) is not None
    return [
        layer
        for layer, shape in shapes.items()
        if not (intact and _is_whole(_layer_file(folder, layer), shape))
    ]


def join_parts(
    backbone: Backbone, parts: Sequence[Sequence[Text]], layers: Sequence[int], label: str
) -> None:
    """Merge the entries of consecutive `parts`, extracted apart, into the entry of the whole."""
    whole = entry_folder(backbone, [text for part in parts for text in part])
    folders = [entry_folder(backbone, part) for part in parts]
    with _locked(whole):
        files = {n: [_layer_file(folder, n) for folder in folders] for n in layers}
        if not all(file.is_file() for pieces in files.values() for file in pieces):
            return  # Another process has merged them.
        counts = sum((Counter(_read_counts(folder)) for folder in folders), Counter[str]())
        _write_entry(whole, backbone, label, counts)
        for layer, pieces in files.items():
            with atomic_write(_layer_file(whole, layer)) as partial, partial.open("wb") as joined:
                for piece in pieces:
                    with piece.open("rb") as file:
                        shutil.copyfileobj(file, joined)
        for folder in set(folders) - {whole}:
            shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / "lock").acquire()
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
        raise UserError(
            f"The cache in {vectors_folder()} lacks some of these vectors, and cannot be written "
            f"to ({error.strerror}). Set LIGHTPROBE_CACHE to a folder that can."
        ) from None
    with held:
        yield


def _mapped(folder: Path, shapes: Mapping[int, tuple[int, int]]) -> CachedVectors:
    with suppress(OSError):  # `lightprobe cache prune` goes by the time of last use.
        os.utime(folder / "entry.json")
        # The kernel's own time is too coarse to order two splits, but only an owner may set one.
        os.utime(folder / "entry.json", ns=(time.time_ns(),) * 2)
    counts = Counter(json.loads((folder / "entry.json").read_bytes())["counts"])
    matrices = {
        layer: torch.from_numpy(np.memmap(_layer_file(folder, layer), "<f4", "c", shape=shape))
        for layer, shape in shapes.items()
    }
    return CachedVectors(matrices, counts)


def _write_entry(folder: Path, backbone: Backbone, label: str, counts: Counter[str]) -> None:
    if (site := getattr(backbone, "site", "residual")) != "residual":
        label += f" ({site})"
    with atomic_write(folder / "entry.json") as partial:
        partial.write_text(json.dumps({"backbone": backbone.name, "data": label, "counts": counts}))


def _layer_file(folder: Path, layer: int) -> Path:
    return folder / f"layer-{layer}.f32"


def _is_whole(path: Path, shape: tuple[int, int]) -> bool:
    return path.is_file() and path.stat().st_size == 4 * shape[0] * shape[1]


def _read_counts(folder: Path) -> dict[str, int] | None:
    try:
        return json.loads((folder / "entry.json").read_bytes())["counts"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _extract(
    backbone: Backbone,
    texts: Sequence[Text],
    offsets: np.ndarray,
    shapes: dict[int, tuple[int, int]],
    device: torch.device,
    folder: Path,
    label: str,
    fingerprint: Mapping[str, Any],
) -> None:
    backbone.built_from.check(fingerprint)
    counts: Counter[str] = Counter()
    written = np.zeros(len(texts), dtype=int)
    with ExitStack() as stack:
        # Plain writes, not a writable map: on a full disk they raise an error instead of SIGBUS.
        files = {}
        for layer in shapes:
            partial = stack.enter_context(atomic_write(_layer_file(folder, layer)))
            files[layer] = stack.enter_context(partial.open("wb"))
        bars = stack.enter_context(progress_bars())
        is_twin = getattr(backbone, "init", "pretrained") != "pretrained"
        twin = " for the random twin" if is_twin else ""
        bar = bars.add_task(f"Extracting {label}{twin}", total=int(offsets[-1]))
        for encoded in backbone.encode(texts, list(shapes), device):
            starts = offsets[list(encoded.indices)]
            lengths = offsets[1:][list(encoded.indices)] - starts
            for layer, (_, width) in shapes.items():
                vectors = _checked(encoded, layer, width, lengths, texts, backbone.name)
                for start, rows in zip(
                    starts, np.split(vectors, lengths.cumsum()[:-1]), strict=True
                ):
                    files[layer].seek(4 * width * int(start))
                    files[layer].write(rows.data)
            counts += encoded.counts
            np.add.at(written, list(encoded.indices), 1)
            bars.advance(bar, int(lengths.sum()))
        if (written != 1).any():
            raise UserError(f"{backbone.name} did not encode every text exactly once.")
        backbone.built_from.check(fingerprint)  # The weights were loaded since the first check.
        _ = backbone.identity  # A saved probe needs it, and now the model is loaded.
        _write_entry(folder, backbone, label, counts)


def _checked(
    encoded: Encoded, layer: int, width: int, lengths: np.ndarray, texts: Sequence[Text], name: str
) -> np.ndarray:
    vectors = encoded.vectors[layer].float().contiguous().numpy(force=True)
    if vectors.shape != (lengths.sum(), width):
        raise UserError(
            f"{name} gave vectors of shape {vectors.shape} for {lengths.sum()} words of "
            f"width {width}."
        )
    if not (finite := np.isfinite(vectors).all(-1)).all():
        text = texts[np.repeat(encoded.indices, lengths)[finite.argmin()]]
        raise UserError(
            f"{name} gave NaN or infinity at layer {layer} for the sentence {text.string[:200]!r}. "
            "If backbone.dtype is float16, use bfloat16 or float32."
        )
    return vectors
