"""A table's cache against its pooled vectors, and a run on 1% more rows against the first.

LIGHTPROBE_DATA=folder python benchmarks/cache.py

The folder holds truth/cities.csv. Each run extracts all the layers from a model that starts
unloaded. The script fails if the grown cache differs from a plain pass over the words.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from data_files import data_file

from backbones import HuggingFaceBackbone
from datamodules import Source, TableDataModule, load_table
from datamodules.vectors.cache_entries import list_entries

CPU = torch.device("cpu")


def extracted(path: Path, model: str) -> tuple[TableDataModule, float]:
    """The table's DataModule, and the seconds that its extraction took."""
    backbone = HuggingFaceBackbone(model)
    sources = [Source(backbone, layer) for layer in range(len(backbone.widths))]
    table = load_table(path, text_column="statement", group_column="city", folds=5)
    data = TableDataModule(table, sources, accelerator="cpu")
    started = time.perf_counter()
    data.prepare_data()
    return data, time.perf_counter() - started


def largest_error(data: TableDataModule) -> float:
    """Of the last rows' top layer, as a share of the largest entry."""
    [(part, located)], (backbone, layer) = data.located.items(), data.sources[-1]
    cached = data.pooler.matrices(CPU)[part][-1][-8:]
    alone = [next(backbone.encode([text], [layer], CPU)) for text in located.texts[-8:]]
    plain = torch.stack([encoded.vectors[layer].mean(0) for encoded in alone])
    return float((cached - plain).abs().max() / plain.abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, help="Fewer than the file has.")
    args = parser.parse_args()
    rows = pd.read_csv(data_file("truth/cities.csv"))[: args.rows]
    fewer = round(len(rows) / 1.01)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIGHTPROBE_CACHE"], path = folder, Path(folder, "rows.csv")
        rows[:fewer].to_csv(path, index=False)
        data, first = extracted(path, args.model)
        pooled = 4 * fewer * sum(data.sources[0].backbone.widths)
        size = sum(entry.size for entry in list_entries())
        print(f"The cache: {size / pooled:.3f} times its pooled vectors, target 1.2")
        rows.to_csv(path, index=False)
        data, second = extracted(path, args.model)
        print(
            f"{len(rows) - fewer} more rows: {second:.2f} s, or {second / first:.1%} of the first "
            f"{fewer:,} rows' {first:.1f} s, target 5%"
        )
        if (error := largest_error(data)) > 1e-4:
            raise SystemExit(f"The cached vectors differ from a plain pass by {error:.1e}.")


if __name__ == "__main__":
    main()
