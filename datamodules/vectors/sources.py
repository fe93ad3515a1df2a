"""The layers whose vectors a DataModule serves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backbones.base import Backbone
from backbones.text import Text
from datamodules.vectors.cache import cached_vectors
from lightprobe_core.errors import UserError


class Source(NamedTuple):
    """One layer of one backbone."""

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
    matrices: dict[str, Tensor]
    """By split, [words, dim]."""
    counts: Counter[str]
    """What the backbone replaced or cut, as `<split>_<cause>`."""


def extract_sources(
    sources: Sequence[Source],
    splits: Mapping[str, Sequence[Text]],
    device: torch.device,
    max_unknown: float,
) -> list[SourceVectors]:
    """Each source's vectors. A backbone reads each split once, for all its layers and heads."""
    results = [SourceVectors({}, Counter()) for _ in sources]
    stored = [backbone.stored_with(layer) for backbone, layer in sources]
    for backbone in {id(whole): whole for whole, _ in stored}.values():
        layers = {index: s.layer for index, s in enumerate(sources) if stored[index][0] is backbone}
        for split, texts in splits.items():
            found = cached_vectors(backbone, texts, list(layers.values()), device, split)
            check_unknown(backbone, texts, found.counts, split, max_unknown)
            for index, layer in layers.items():
                results[index].matrices[split] = found.matrices[layer][:, stored[index][1]]
                results[index].counts.update({f"{split}_{k}": n for k, n in found.counts.items()})
        backbone.release()
    return results


def check_unknown(
    backbone: Backbone, texts: Sequence[Text], counts: Counter[str], split: str, most: float
) -> None:
    unknown = counts["unknown_words"] / sum(len(text.words) for text in texts)
    if unknown > most:
        raise UserError(
            f"{backbone.name} does not know {unknown:.0%} of the words in {split}. Is it "
            f"for this language? To go on, raise data.max_unknown above {most}."
        )
