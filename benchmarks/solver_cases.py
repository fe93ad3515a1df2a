"""The vectors and labels on which `solvers.py` compares the solvers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from data_files import data_file
from torch import Tensor

import datamodules
from backbones import HuggingFaceBackbone
from backbones.corpus import word_spans
from backbones.text import Text
from datamodules.tables.datamodule import TableDataModule
from datamodules.tables.loading import load_table
from datamodules.vectors.cache import cached_vectors
from datamodules.vectors.examples import Examples

CPU = torch.device("cpu")
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SPLITS = ("train", "dev", "test")


class Arrays(datamodules.ProbeDataModule):
    """By split, vectors [sources, rows, dim] and labels [rows]: class numbers, or floats."""

    def __init__(
        self,
        vectors: Mapping[str, Tensor],
        labels: Mapping[str, np.ndarray],
        accelerator: str = "cpu",
    ) -> None:
        super().__init__(accelerator=accelerator)
        self.vectors, self.labels = vectors, labels
        self.is_quantity = labels["train"].dtype.kind == "f"
        self.setup()

    def build(self) -> dict[str, Examples]:
        rows = {split: np.arange(len(labels)) for split, labels in self.labels.items()}
        self.fit_statistics(list(self.vectors["train"]), rows["train"])
        return {
            split: Examples(
                self.vectors_of(list(self.vectors[split])),
                indices,
                self.labels[split][None],
                np.ones_like(indices),
            )
            for split, indices in rows.items()
        }

    def standardised(self, split: str, source: int) -> np.ndarray:
        assert self.statistics is not None
        mean, deviation = (part[source] for part in self.statistics)
        return (self.vectors[split][source] - mean).div_(deviation).numpy()


def cut(vectors: Tensor, labels: np.ndarray, split_of_row: np.ndarray) -> Arrays:
    masks = {split: split_of_row == split for split in SPLITS}
    return Arrays(
        {split: vectors[:, mask] for split, mask in masks.items()},
        {split: labels[mask] for split, mask in masks.items()},
    )


def last_tokens(model: str, strings: Sequence[str], layers: Sequence[int]) -> Tensor:
    """[layers, strings, dim]."""
    spans = [tuple(word_spans(string)) for string in strings]
    texts = [
        Text(tuple(string[start:end] for start, end in offsets), string, offsets)
        for string, offsets in zip(strings, spans, strict=True)
    ]
    found = cached_vectors(HuggingFaceBackbone(model, pooling="last"), texts, layers, CPU)
    ends = np.cumsum([len(offsets) for offsets in spans]) - 1
    return torch.stack([found.matrices[layer][ends] for layer in layers])


def cities() -> Arrays:
    """Pooled by mean and split by city, as the config `table` would."""
    path = data_file("truth/cities.csv")
    table = load_table(path, text_column="statement", group_column="city")
    backbone = HuggingFaceBackbone(SMOL)
    sources = [datamodules.Source(backbone, layer) for layer in range(31)]
    data = TableDataModule(table, sources, standardise=False, accelerator="cpu")
    data.setup()
    vectors = {
        split: torch.stack(examples.vectors.matrices) for split, examples in data.splits.items()
    }
    return Arrays(vectors, data.labels)


def ewt(layer: int, sentences: int | None = None) -> tuple[dict[str, Tensor], Any]:
    """By split, vectors [1, words, dim] of all sentences or a sample; and their DataModule."""
    treebank = datamodules.load_treebank("en_ewt")
    if sentences:
        random = np.random.default_rng(0)
        for split, part in treebank.splits.items():
            treebank.splits[split] = [part[n] for n in random.permutation(len(part))[:sentences]]
    source = datamodules.Source(HuggingFaceBackbone(GPT2), layer)
    data = datamodules.TaggingDataModule(treebank, [source], standardise=False, accelerator="cpu")
    data.setup()
    return {
        split: examples.vectors.matrices[0][:][None] for split, examples in data.splits.items()
    }, data


def upos() -> Arrays:
    vectors, data = ewt(3)
    return Arrays(vectors, data.labels)


def quality_cases() -> Iterator[tuple[str, Arrays]]:
    """Each has one source."""
    places = pd.read_csv(data_file("places/world_place.csv.gz"), keep_default_na=False)
    table = places.nlargest(5000, "page_views")
    is_dev = np.random.default_rng(0).random(len(table)) < 0.1
    split = np.select([table.is_test, is_dev], ["test", "dev"], "train")
    for layer, vectors in zip((0, 6), last_tokens(GPT2, list(table.name), (0, 6)), strict=True):
        for column in ("latitude", "longitude"):
            targets = table[column].to_numpy(np.float32)
            yield f"Places, {column}, layer {layer}", cut(vectors[None], targets, split)

    vectors, tagged = ewt(1, sentences=300)
    nouns = {
        s: (tags == tagged.classes.index("NOUN")).astype(int) for s, tags in tagged.labels.items()
    }
    for words in (100, 1000):
        few = vectors | {"train": vectors["train"][:, :words]}
        labels = nouns | {"train": nouns["train"][:words]}
        yield f"NOUN against the rest, {words:,} words", Arrays(few, labels)

    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(2000, 32, generator=generator)
    vectors = hidden @ torch.randn(32, 4096, generator=generator) / 20
    vectors += torch.randn(2000, 4096, generator=generator)
    signs = (hidden[:, 0] > 0).long().numpy()
    split = np.repeat(SPLITS, [500, 500, 1000])
    yield "Synthetic, 500 rows of 4,096", cut(vectors[None], signs, split)
