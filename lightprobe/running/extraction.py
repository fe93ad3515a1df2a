"""Filling the vector cache ahead of the probes: once per backbone and data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backbones.lightning_setup import choose_device
from backbones.text import Text
from datamodules.vectors.cache import cached_vectors, entry_folder, join_parts, missing_layers
from lightprobe.building.backbones import Backbones
from lightprobe.config.schema import Config
from lightprobe.running.job import make_task

# A smaller share of the work does not repay loading the model once more.
MIN_WORDS_IN_PART = 25_000


@dataclass
class Extraction:
    """The layers that a study wants of one backbone on one data set."""

    config: Config
    twin: str | None
    words: int
    layers: set[int] = field(default_factory=set)
    missing_bytes: int = 0

    def part_count(self, gpus: int) -> int:
        return max(min(gpus, self.words // MIN_WORDS_IN_PART), 1)

    def run(self, part: int = 0, parts: int = 1) -> None:
        """Extract one part of each split. With several parts, `join` must follow them all."""
        device = choose_device(self.config.trainer.accelerator)
        backbone, splits = self._unfinished()
        for split, (texts, layers) in splits.items():
            if own := _cut(texts, parts)[part]:
                cached_vectors(backbone, own, layers, device, split)
        backbone.release()

    def join(self, parts: int) -> None:
        backbone, splits = self._unfinished()
        for split, (texts, layers) in splits.items():
            join_parts(backbone, [part for part in _cut(texts, parts) if part], layers, split)

    def _unfinished(self) -> tuple[Any, Mapping[str, tuple[Sequence[Text], list[int]]]]:
        task = make_task(self.config)
        source = Backbones().source(self.config, self.twin)
        splits = {}
        for split, texts in task.prepare([source]).items():
            words = sum(len(text.words) for text in texts)
            shapes = {layer: (words, source.backbone.widths[layer]) for layer in self.layers}
            if layers := missing_layers(entry_folder(source.backbone, texts), shapes):
                splits[split] = texts, layers
        return source.backbone, splits


def _cut(texts: Sequence[Text], parts: int) -> list[Sequence[Text]]:
    return [texts[n * len(texts) // parts : (n + 1) * len(texts) // parts] for n in range(parts)]
