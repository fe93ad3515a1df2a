"""Filling the vector cache ahead of the probes: once per backbone and data set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from backbones.devices import choose_device
from backbones.text import Text
from datamodules.vectors.cache import cached_vectors, entry_folder, join_parts, missing_layers
from lightprobe.config.schema import Config
from lightprobe.models import Recipe
from lightprobe.running.inputs import Inputs

# A smaller share of the work does not repay loading the model once more.
MIN_WORDS_IN_PART = 25_000


@dataclass
class Extraction:
    """The layers that a study wants of one backbone, on the data of a config."""

    inputs: Inputs
    recipe: Recipe
    config: Config
    layers: set[int] = field(default_factory=set)

    @property
    def words(self) -> int:
        return sum(map(_count_words, self.inputs.reading(self.config).texts.values()))

    @property
    def missing_bytes(self) -> int:
        widths = self.inputs.backbones[self.recipe].widths
        return sum(
            4 * _count_words(texts) * widths[n] for _, texts, own in self._missing() for n in own
        )

    def part_count(self, gpus: int) -> int:
        return max(min(gpus, self.words // MIN_WORDS_IN_PART), 1)

    def run(self, part: int = 0, parts: int = 1) -> None:
        """Extract one part of each split. With several parts, `join` must follow them all."""
        device = choose_device(self.config.trainer.accelerator)
        backbone = self.inputs.backbones[self.recipe]
        try:
            for split, texts, layers in self._missing():
                if own := _cut(texts, parts)[part]:
                    cached_vectors(backbone, own, layers, device, split)
        finally:
            backbone.release()

    def join(self, parts: int) -> None:
        for split, texts, layers in self._missing():
            cut = [part for part in _cut(texts, parts) if part]
            join_parts(self.inputs.backbones[self.recipe], cut, layers, split)

    def _missing(self) -> Iterator[tuple[str, Sequence[Text], list[int]]]:
        """Each split of which the cache lacks some layers, with its texts and those layers."""
        backbone = self.inputs.backbones[self.recipe]
        for split, texts in self.inputs.reading(self.config).texts.items():
            shapes = {layer: (_count_words(texts), backbone.widths[layer]) for layer in self.layers}
            if layers := missing_layers(entry_folder(backbone, texts), shapes):
                yield split, texts, layers


def _count_words(texts: Sequence[Text]) -> int:
    return sum(len(text.words) for text in texts)


def _cut(texts: Sequence[Text], parts: int) -> list[Sequence[Text]]:
    return [texts[n * len(texts) // parts : (n + 1) * len(texts) // parts] for n in range(parts)]
