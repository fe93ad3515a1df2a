"""Extract once: the cache knows each text by its content, and a backbone runs only on new ones."""

import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch

from backbones.base import Backbone
from backbones.ranges import members_of
from backbones.text import Text
from datamodules.vectors.cache_entries import OpenEntry, check_room, open_entries, taking_turns
from datamodules.vectors.extraction import Extractor, Wanted
from datamodules.vectors.matrix import MappedMatrix, Matrix
from datamodules.vectors.spans import PooledTexts
from lightprobe_core.storage import value_digest

# Part of every key: raise it when a change to any backbone changes its vectors.
CACHE_VERSION = 3
# Words' vectors up to this size are read into memory, as pooled ones always are.
MAX_LOADED_BYTES = 64_000_000
CHARACTERS_PER_TOKEN = 4
_as_json = json.JSONEncoder(check_circular=False).encode  # The check is slow on many short tuples.


@dataclass(frozen=True)
class CachedVectors:
    matrices: dict[int, Matrix]
    """For each layer, [words, dim] in float32, in order. Of `PooledTexts`, it is [spans, dim]."""
    counts: Counter[str]


def cached_vectors(
    backbone: Backbone,
    texts: Sequence[Text],
    layers: Sequence[int],
    device: torch.device,
    label: str = "",
) -> CachedVectors:
    """The layers' vectors from the cache, after extracting any that it lacks."""
    lookup = Lookup(backbone, texts)
    with suppress(FileNotFoundError):  # They are missing, or are being pruned.
        return lookup.read(layers)
    lookup.extract(layers, device, label)
    return lookup.read(layers)


def count_words(texts: Iterable[Text]) -> int:
    return sum(len(text.words) for text in texts)


def count_tokens(text: Text) -> int:
    """Those of a plain text are estimated, so that planning needs no tokenizer."""
    if text.tokens:
        return len(text.tokens.ids)
    return max(len(text.words), len(text.string) // CHARACTERS_PER_TOKEN)


def bytes_per_dimension(backbone: Backbone, texts: Sequence[Text]) -> int:
    """What the cache takes for each dimension of a layer, if no text is repeated."""
    if isinstance(texts, PooledTexts):
        return torch.float32.itemsize * len(texts.spans)
    return backbone.vector_dtype.itemsize * count_words(texts)


class _Span(NamedTuple):
    key: str
    text: int
    start: int
    stop: int


class Lookup:
    """What is wanted of some texts by one backbone: all their words, or their pooled spans."""

    def __init__(self, backbone: Backbone, texts: Sequence[Text]) -> None:
        self.backbone, self.texts, self.fingerprint = backbone, texts, backbone.fingerprint
        self.text_keys = [_digest(_content(backbone, text)) for text in texts]
        self.widths = backbone.widths
        self.pooling: str | None = None
        if isinstance(texts, PooledTexts):
            self.pooling, self.dtype = texts.pooling, torch.float32
            self.spans = [
                _Span(_digest([self.text_keys[text], start, stop]), text, start, stop)
                for text, start, stop in texts.spans
            ]
        else:
            self.dtype = backbone.vector_dtype
            self.spans = [_Span(self.text_keys[n], n, 0, len(t.words)) for n, t in enumerate(texts)]
        self.keys = {span.key for span in self.spans}
        model = [type(backbone).__name__, self.fingerprint, backbone.built_from.code]
        self.prefix = value_digest([CACHE_VERSION, model, self.pooling, str(self.dtype)])[:24]
        """With a span's key, it covers everything that could change the span's vectors."""

    def missing(self, layers: Iterable[int]) -> dict[tuple[int, ...], list[_Span]]:
        """The distinct spans that the cache lacks, by the layers at which it lacks them."""
        lacking = defaultdict[str, list[int]](list)
        for entries, held in self._entries(layers).items():
            for key in self.keys.difference(*(entry.items for entry in entries)):
                lacking[key] += held
        found = defaultdict[tuple[int, ...], list[_Span]](list)
        for span in self.spans:
            if absent := lacking.pop(span.key, None):
                found[tuple(sorted(absent))].append(span)
        return found

    def rows(self, span: _Span) -> int:
        return 1 if self.pooling else span.stop - span.start

    def row_bytes(self, layers: Iterable[int]) -> int:
        return self.dtype.itemsize * sum(self.widths[layer] for layer in layers)

    def extract(
        self, layers: Iterable[int], device: torch.device, label: str, part: int = 0, parts: int = 1
    ) -> None:
        """Add what the cache lacks, or what it lacks of one of so many `parts` of equal work."""
        share, layers = self._share(part, parts), set(layers)

        def missing() -> dict[tuple[int, ...], list[_Span]]:
            return {
                absent: ours
                for absent, spans in self.missing(layers).items()
                if (ours := [span for span in spans if self.text_keys[span.text] in share])
            }

        if not missing():
            return
        extractor = Extractor(
            self.backbone, self.fingerprint, self.prefix, self.pooling, self.dtype, device, label
        )
        with taking_turns(_digest([self.prefix, sorted(share)])):
            left = missing().items()
            check_room(sum(sum(map(self.rows, spans)) * self.row_bytes(at) for at, spans in left))
            for absent, spans in left:
                wanted: dict[str, Wanted] = {}
                for key, text, start, stop in spans:
                    known = wanted.setdefault(self.text_keys[text], Wanted(self.texts[text], {}))
                    known.spans[key] = start, stop
                extractor.run(list(wanted.values()), absent)

    def read(self, layers: Iterable[int]) -> CachedVectors:
        """Raises `FileNotFoundError` unless the cache has everything."""
        widths, layers, matrices = self.widths, sorted(set(layers)), dict[int, Matrix]()
        sizes = np.array([self.rows(span) for span in self.spans], np.int64)
        loaded = 4 * int(sizes.sum()) * sum(widths[layer] for layer in layers)
        counts: Counter[str] = Counter()
        for entries, held in self._entries(layers).items():
            holders = {key: entry for entry in reversed(entries) for key in entry.items}
            if len(holders) < len(self.keys):
                raise FileNotFoundError("Some vectors left the cache while they were being read.")
            used: dict[OpenEntry, int] = {}
            file_of = [used.setdefault(holders[span.key], len(used)) for span in self.spans]
            items = [holders[span.key].items[span.key] for span in self.spans]
            starts = np.array([item.start for item in items], np.int64)
            places = np.repeat(file_of, sizes), members_of(np.stack([starts, starts + sizes], 1))
            for layer in held:
                matrix = MappedMatrix(
                    [entry.mapped(layer, widths[layer]) for entry in used], *places
                )
                matrices[layer] = (
                    matrix[:] if self.pooling or loaded <= MAX_LOADED_BYTES else matrix
                )
            for entry in used:
                entry.mark_used()
            counts = Counter()
            by_text = {span.text: item.counts for span, item in zip(self.spans, items, strict=True)}
            for of_text in filter(None, by_text.values()):
                counts.update(of_text)
        return CachedVectors(matrices, counts)

    def _entries(self, layers: Iterable[int]) -> dict[tuple[OpenEntry, ...], list[int]]:
        """The layers, by the entries that hold some of the spans there. Most have the same."""
        wanted = set(layers)
        entries = list(open_entries(self.prefix, self.keys, wanted))
        found = defaultdict[tuple[OpenEntry, ...], list[int]](list)
        for layer in sorted(wanted):
            row_bytes = self.row_bytes([layer])
            found[tuple(entry for entry in entries if entry.holds(layer, row_bytes))].append(layer)
        return found

    def _share(self, part: int, parts: int) -> set[str]:
        """The keys of one part's texts, whatever the cache holds, so that all workers agree.

        Each text in turn, from the longest, goes to the part with the fewest tokens. So the parts
        also have like shares of any rows that are added later.
        """
        if parts == 1:
            return set(self.text_keys)
        tokens = dict(zip(self.text_keys, map(count_tokens, self.texts), strict=True))
        loads, share = [(0, number) for number in range(parts)], set()
        for key in sorted(tokens, key=lambda key: -tokens[key]):
            load, lightest = loads[0]
            heapq.heapreplace(loads, (load + tokens[key], lightest))
            if lightest == part:
                share.add(key)
        return share


def _content(backbone: Backbone, text: Text) -> object:
    """A chat is known by its tokens, which all that goes into its template has shaped."""
    return text.tokens or ((text.string, text.spans) if backbone.reads_running_text else text.words)


def _digest(value: object) -> str:
    return blake2b(_as_json(value).encode(), digest_size=12).hexdigest()
