"""Loading a large table with the search for related rows, against loading it without.

python benchmarks/related_rows.py [--rows 50000 100000 200000] [--words 30]

Half of the rows are planted pairs that differ in two words. Each load is a fresh process. The
target is under a minute for 200,000 rows, with memory that grows in step with the rows.
"""

import argparse
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules import load_table

VOCABULARY = 50_000


def write_table(path: Path, rows: int, words: int) -> None:
    """Words follow Zipf's law. The label column holds coin flips."""
    random, pairs = np.random.default_rng(0), rows // 4
    weights = 1 / np.arange(1, VOCABULARY + 1)
    drawn = random.choice(VOCABULARY, (rows, words), p=weights / weights.sum())
    drawn[pairs : 2 * pairs, 2:] = drawn[:pairs, 2:]
    texts = [" ".join(f"w{word}" for word in row) for row in drawn.tolist()]
    pd.DataFrame({"text": texts, "label": random.integers(2, size=rows)}).to_csv(path, index=False)


def load(path: Path, group_column: str | None) -> tuple[float, float, float]:
    """The seconds, the peak memory in MB, and the share of the planted pairs that were linked."""
    started = time.perf_counter()
    table = load_table(path, group_column=group_column)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rows = [row for split in table.splits.values() for row in split]
    rows.sort(key=lambda row: int(row.where.rpartition(" ")[2]))
    groups, pairs = np.array([row.related for row in rows]), len(rows) // 4
    linked = float(np.mean(groups[:pairs] == groups[pairs : 2 * pairs]))
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10), linked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 100_000, 200_000])
    parser.add_argument("--words", type=int, default=30)
    args = parser.parse_args()
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        path = Path(folder) / "table.csv"
        for rows in args.rows:
            pool.submit(write_table, path, rows, args.words).result()
            plain_seconds, plain_peak, _ = pool.submit(load, path, "").result()
            seconds, peak, linked = pool.submit(load, path, None).result()
            print(
                f"{rows:,} rows: {seconds:.1f} s ({seconds / plain_seconds:.1f} times a load "
                f"without the search), {peak - plain_peak:,.0f} MB more, {linked:.1%} of pairs"
            )


if __name__ == "__main__":
    main()
