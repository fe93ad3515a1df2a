"""Running a backbone over texts, and committing their vectors to the cache in chunks."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones.base import Backbone, Encoded
from backbones.ranges import ranges_of
from backbones.text import Text
from datamodules.vectors.cache_entries import EntryWriter, Item, Record
from datamodules.vectors.spans import SpanPooling
from lightprobe_core.errors import UserError
from lightprobe_core.progress import progress_bars

# A chunk ends with the batch that takes it past either of these.
CHUNK_BYTES = 16_000_000
CHUNK_SECONDS = 2


class Wanted(NamedTuple):
    """A text to run, and what to keep of it."""

    text: Text
    spans: dict[str, tuple[int, int]]
    """By key, a range of its words."""


@dataclass
class _Chunk:
    items: list[Item] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    """Of each item."""
    vectors: dict[int, list[Tensor]] = field(default_factory=dict)
    """By layer, [rows, dim] from each batch, on the way to the CPU from `devices`."""
    devices: set[torch.device] = field(default_factory=set)
    rows: int = 0
    size: int = 0
    begun: float = field(default_factory=time.monotonic)

    @property
    def is_full(self) -> bool:
        return self.size >= CHUNK_BYTES or time.monotonic() - self.begun >= CHUNK_SECONDS


@dataclass
class Extractor:
    """Keeps a span's pooled vector, or without a `pooling` the vectors of all of a text's words."""

    backbone: Backbone
    fingerprint: Mapping[str, Any]
    """The one that `prefix` was made of."""
    prefix: str
    pooling: str | None
    dtype: torch.dtype
    device: torch.device
    label: str

    def run(self, wanted: Sequence[Wanted], layers: Sequence[int]) -> None:
        """Write one entry. Another thread checks and writes a chunk while the next one runs."""
        backbone, chunk = self.backbone, _Chunk()
        backbone.built_from.check(self.fingerprint)
        site = getattr(backbone, "site", "residual")
        data = self.label if site == "residual" else f"{self.label} ({site})"
        record = Record(backbone.name, data, str(self.dtype).removeprefix("torch."), [*layers])
        is_twin = getattr(backbone, "init", "pretrained") != "pretrained"
        title = f"Extracting {self.label}{' for the random twin' if is_twin else ''}"
        with (
            closing(EntryWriter(self.prefix, record)) as entry,
            ThreadPoolExecutor(1) as thread,
            progress_bars() as bars,
        ):
            bar = bars.add_task(title, total=sum(len(text.words) for text, _ in wanted))
            writing: Future[None] | None = None

            def hand_over(chunk: _Chunk) -> Future[None]:
                if writing:
                    writing.result()
                backbone.built_from.check(self.fingerprint)  # The weights were loaded since.
                return thread.submit(self._commit, chunk, entry)

            for encoded in self._batches([text for text, _ in wanted], layers):
                batch = [wanted[index] for index in encoded.indices]
                self._add(chunk, batch, encoded, layers)
                bars.advance(bar, sum(len(text.words) for text, _ in batch))
                if chunk.is_full:
                    writing, chunk = hand_over(chunk), _Chunk()
            if chunk.items:
                writing = hand_over(chunk)
            if writing:
                writing.result()
        _ = backbone.identity  # A saved probe needs it, and now the model is loaded.

    def _batches(self, texts: Sequence[Text], layers: Sequence[int]) -> Iterator[Encoded]:
        """Each text once, with counts of its own."""
        backbone, seen, unclear = self.backbone, Counter[int](), list[int]()
        refusal = UserError(f"{backbone.name} did not encode every text exactly once.")
        for encoded in backbone.encode(texts, layers, self.device):
            seen.update(encoded.indices)
            if any(seen[index] > 1 or index not in range(len(texts)) for index in encoded.indices):
                raise refusal
            if len(encoded.indices) > 1 and any(encoded.counts.values()) and not encoded.by_text:
                unclear += encoded.indices
            elif len(encoded.indices):
                yield encoded
        if len(seen) != len(texts):
            raise refusal
        # The batch did not say which texts its counts are about, so each is asked for alone.
        for index in unclear:
            [alone] = backbone.encode([texts[index]], layers, self.device)
            yield Encoded([index], alone.vectors, alone.counts)

    def _add(
        self, chunk: _Chunk, batch: Sequence[Wanted], encoded: Encoded, layers: Sequence[int]
    ) -> None:
        """Pool on the device, and begin the copy without waiting for it."""
        texts = [text for text, _ in batch]
        words, spans = ranges_of(np.array([len(text.words) for text in texts])), []
        by_text = encoded.by_text or [encoded.counts] * len(batch)
        for (text, kept), first, counts in zip(batch, words[:, 0].tolist(), by_text, strict=True):
            for key, (start, stop) in kept.items():
                spans.append((first + start, first + stop))
                chunk.items.append(
                    Item(key, chunk.rows, {k: int(n) for k, n in counts.items() if n})
                )
                chunk.texts.append(text)
                chunk.rows += 1 if self.pooling else stop - start
        pool = SpanPooling(texts, np.array(spans), self.pooling) if self.pooling else None
        widths = self.backbone.widths
        for layer in layers:
            vectors = encoded.vectors[layer].detach()
            if vectors.shape != (words[-1, 1], widths[layer]):
                raise UserError(
                    f"{self.backbone.name} gave vectors of shape {tuple(vectors.shape)} for "
                    f"{words[-1, 1]} words of width {widths[layer]}."
                )
            stored = (pool(vectors) if pool else vectors).to(self.dtype).contiguous()
            # A copy even on a CPU, since a backbone may use its tensor again.
            copied = stored.to("cpu", non_blocking=stored.is_cuda, copy=True)
            chunk.vectors.setdefault(layer, []).append(copied)
            chunk.devices.add(stored.device)
            chunk.size += stored.nbytes

    def _commit(self, chunk: _Chunk, entry: EntryWriter) -> None:
        for device in chunk.devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        for layer, pieces in chunk.vectors.items():
            # In numpy, which starts no threads beside those that run the model.
            finite = np.concatenate([_finite_rows(piece) for piece in pieces])
            if not finite.all():
                starts = [item.start for item in chunk.items]
                text = chunk.texts[np.searchsorted(starts, finite.argmin(), "right") - 1]
                raise UserError(
                    f"{self.backbone.name} gave NaN or infinity at layer {layer} for the sentence "
                    f"{text.string[:200]!r}. If backbone.dtype is float16, use bfloat16 or float32."
                )
        entry.commit(chunk.items, chunk.vectors)


def _finite_rows(vectors: Tensor) -> np.ndarray:
    """[rows, dim] to [rows]."""
    if vectors.dtype != torch.bfloat16:
        return np.isfinite(vectors.numpy()).all(1)
    exponent = 0x7F80  # numpy has no bfloat16. All these bits are set only in NaN and infinity.
    return (vectors.view(torch.int16).numpy() & exponent != exponent).all(1)
