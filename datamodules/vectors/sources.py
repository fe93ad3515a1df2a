"""The layers whose vectors a DataModule serves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from backbones.base import Backbone
from backbones.text import Text
from datamodules.vectors.cache import Lookup, cached_vectors, count_words
from datamodules.vectors.matrix import Matrix, columns_of
from lightprobe_core.errors import UserError


class Source(NamedTuple):
    """One layer of one backbone. A DataModule's `sources` are a list of these, or a backbone alone
    for its top layer.
    """

    backbone: Backbone
    layer: int = -1


Sources = Backbone | Sequence[Source]
"""A backbone alone stands for its top layer."""


def resolve_sources(sources: Sources) -> list[Source]:
    listed = [Source(sources)] if isinstance(sources, Backbone) else sources
    resolved = [Source(backbone, backbone.resolve_layer(layer)) for backbone, layer in listed]
    if len({backbone.widths[layer] for backbone, layer in resolved}) != 1:
        raise UserError("A DataModule needs one or more sources, all of one width.")
    return resolved


@dataclass(frozen=True)
class SourceVectors:
    matrices: dict[str, Matrix]
    """By split, [words, dim]. Of `PooledTexts`, it is [spans, dim]."""
    counts: Counter[str]
    """What the backbone replaced or cut, as `<split>_<cause>`."""


def fill_cache(
    sources: Sequence[Source],
    splits: Mapping[str, Sequence[Text]],
    device: torch.device,
    part: int = 0,
    parts: int = 1,
) -> None:
    """Extract what the cache lacks of each split, or just one of so many `parts` of that."""
    for backbone, layers in _by_backbone(sources):
        try:
            for split, texts in splits.items():
                Lookup(backbone, texts).extract(layers.values(), device, split, part, parts)
        finally:
            backbone.release()


def extract_sources(
    sources: Sequence[Source],
    splits: Mapping[str, Sequence[Text]],
    device: torch.device,
    max_unknown: float,
) -> list[SourceVectors]:
    """Each source's vectors. A backbone reads each split once, for all its layers and heads."""
    results = [SourceVectors({}, Counter()) for _ in sources]
    for backbone, layers in _by_backbone(sources):
        for split, texts in splits.items():
            found = cached_vectors(backbone, texts, list(layers.values()), device, split)
            check_unknown(backbone, texts, found.counts, split, max_unknown)
            for index, layer in layers.items():
                _, columns = sources[index].backbone.stored_with(layer)
                results[index].matrices[split] = columns_of(found.matrices[layer], columns)
                results[index].counts.update({f"{split}_{k}": n for k, n in found.counts.items()})
        backbone.release()
    return results


def _by_backbone(sources: Sequence[Source]) -> list[tuple[Backbone, dict[int, int]]]:
    """Each backbone that has to run, with the layer of each source that it serves, by place."""
    found: dict[int, tuple[Backbone, dict[int, int]]] = {}
    for index, (backbone, layer) in enumerate(sources):
        whole, _ = backbone.stored_with(layer)
        found.setdefault(id(whole), (whole, {}))[1][index] = layer
    return list(found.values())


def check_unknown(
    backbone: Backbone, texts: Sequence[Text], counts: Counter[str], split: str, most: float
) -> None:
    unknown = counts["unknown_words"] / count_words(texts)
    if unknown > most:
        raise UserError(
            f"{backbone.name} does not know {unknown:.0%} of the words in {split}. Is it "
            f"for this language? To go on, raise data.max_unknown above {most}."
        )
