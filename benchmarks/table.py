"""All of the config `table`, cold, against two other ways to sweep the layers. Use an idle machine.

pip install -e ".[benchmarks]"
LIGHTPROBE_DATA=folder python benchmarks/table.py

The folder holds truth/cities.csv. Each side is a fresh process with an empty cache of vectors, and
reads the last token on the same five folds. lightprobe's side also has intervals, a nested score,
baselines, W&B's offline runs and a report.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd
from data_files import data_file
from resident import peak_until_exit
from timing import speed_up

from datamodules import load_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS = {"text_column": "statement", "group_column": "city"}
RIVALS = {"script": (3, 0.01), "lmprobe": (2.5, 0.05)}
"""The target, and by how much the best layer's test AUROC may differ. lmprobe tries one penalty."""


class Turn(NamedTuple):
    seconds: float
    gigabytes: float
    """At the peak, without mapped files."""
    aurocs: np.ndarray
    """[layers]: the mean over the folds."""


def with_folds(source: Path) -> pd.DataFrame:
    """The rows, and for each of lightprobe's folds a column of their splits."""
    table = load_table(source, **COLUMNS, folds=5)
    rows = pd.DataFrame([(row.text, row.label) for row in table.rows], columns=["text", "label"])
    for number, fold in enumerate(table.folds):
        for split, indices in fold.items():
            rows.loc[indices, f"fold{number}"] = split
    return rows


def run(command: list[str], folder: Path) -> tuple[float, float, str]:
    """A fresh process's seconds, its peak gigabytes and what it printed."""
    settings = dict.fromkeys(["LIGHTPROBE_CACHE", "LMPROBE_CACHE_DIR"], str(folder))
    out, errors, started = folder / "stdout", folder / "stderr", time.perf_counter()
    with out.open("wb") as stdout, errors.open("wb") as stderr:
        process = subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env=os.environ | settings | {"WANDB_MODE": "offline"},
            stdout=stdout,
            stderr=stderr,
        )
        peak = peak_until_exit(process)
    if process.returncode:
        raise SystemExit(errors.read_text())
    return time.perf_counter() - started, peak, out.read_text()


def ours(source: Path, rows: pd.DataFrame, model: str, folder: Path) -> Turn:
    keys = {f"data.{key}": value for key, value in (COLUMNS | {"train": source}).items()}
    keys |= {"backbone.name": model, "backbone.pooling": "last", "output": "out"}
    overrides = (f"{key}={value}" for key, value in keys.items())
    seconds, peak, _ = run(["-m", "lightprobe", "train", "--config", "table", *overrides], folder)
    tested = pd.read_json(next(folder.glob("out/cells/*/predictions.jsonl")), lines=True)
    for fold, texts in tested.groupby("fold").text:
        if set(texts) != set(rows.text[rows[f"fold{fold}"] == "test"]):
            raise SystemExit("The sides have other folds.")
    summary = pd.read_csv(folder / "out" / "summary.csv").sort_values("backbone.layer")
    return Turn(seconds, peak, summary.auroc.to_numpy())


def theirs(side: str, rows: pd.DataFrame, model: str, folder: Path) -> Turn:
    rows.to_csv(folder / "folds.csv", index=False)
    rivals = str(Path(__file__).resolve().with_name("table_rivals.py"))
    seconds, peak, printed = run([rivals, side, "folds.csv", model], folder)
    return Turn(seconds, peak, np.array(json.loads(printed.splitlines()[-1])))


def describe(turns: list[Turn]) -> str:
    return (
        f"{median(turn.seconds for turn in turns):.1f} s, "
        f"{max(turn.gigabytes for turn in turns):.2f} GB, best AUROC {turns[0].aurocs.max():.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, help="Fewer than the file has.")
    args = parser.parse_args()
    packages = ["torch", "transformers", "scikit-learn", *{"lmprobe"} & set(args.rivals)]
    print(", ".join(f"{name} {version(name)}" for name in packages))
    turns: dict[str, list[Turn]] = {side: [] for side in ("lightprobe", *args.rivals)}
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "cities.csv")
        pd.read_csv(data_file("truth/cities.csv"))[: args.rows].to_csv(source, index=False)
        rows = with_folds(source)
        for side in list(turns) * args.repeats:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            turns[side].append(
                theirs(side, rows, args.model, folder)
                if side in RIVALS
                else ours(source, rows, args.model, folder)
            )
    first, differ = turns.pop("lightprobe"), []
    print(f"lightprobe: {describe(first)}")
    for side, other in turns.items():
        ratios = [rival.seconds / turn.seconds for rival, turn in zip(other, first, strict=True)]
        target, tolerance = RIVALS[side]
        print(f"{side}: {describe(other)}. Speed-up {speed_up(ratios, 2)}, target {target}")
        if side == "script":
            gaps = np.abs(other[0].aurocs - first[0].aurocs)
            print(f"No layer's AUROC differs by more than {gaps.max():.4f}.")
        if not abs(other[0].aurocs.max() - first[0].aurocs.max()) <= tolerance:
            differ.append(side)
    if differ:
        raise SystemExit(f"The answers differ: {', '.join(differ)}.")


if __name__ == "__main__":
    main()
