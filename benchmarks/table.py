"""All of the config `table`, cold, against two other ways to sweep the layers. Use an idle machine.

pip install -e ".[benchmarks]"
LIGHTPROBE_DATA=folder python benchmarks/table.py

The folder holds truth/cities.csv. Each side is a fresh process with an empty cache of vectors, and
reads the last token on the same splits. lightprobe's also has intervals, baselines and a report.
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

import pandas as pd
from data_files import data_file
from timing import speed_up

from datamodules import load_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RIVALS = {"script": (3, 0.01), "lmprobe": (2.5, 0.05)}
"""The target, and by how much the best layer's test AUROC may differ. lmprobe tries one penalty."""


def write_splits(path: Path) -> None:
    source = data_file("truth/cities.csv")
    table = load_table(source, text_column="statement", group_column="city")
    rows = [(row.text, row.label, split) for split, part in table.splits.items() for row in part]
    pd.DataFrame(rows, columns=["text", "label", "split"]).to_csv(path, index=False)


def timed(side: str, table: Path) -> tuple[float, float]:
    """The seconds that it took, and the test AUROC of the layer that was best on dev."""
    if side == "lightprobe":
        overrides = (
            f"data.train={table}",
            f"backbone.name={MODEL}",
            "backbone.pooling=last",
            "output=out",
        )
        command = ["-m", "lightprobe", "train", "--config", "table", *overrides]
    else:
        command = [str(Path(__file__).with_name("table_rivals.py")), side, str(table), MODEL]
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "LIGHTPROBE_CACHE": folder,
            "LMPROBE_CACHE_DIR": folder,
            "WANDB_MODE": "offline",
        }
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *command],
            cwd=folder,
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        took = time.perf_counter() - started
        if done.returncode:
            raise SystemExit(done.stderr)
        if side != "lightprobe":
            return took, json.loads(done.stdout.splitlines()[-1])
        summary = pd.read_csv(Path(folder, "out", "summary.csv"))
        return took, summary.query("best_layer")["auroc"].item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    args = parser.parse_args()
    packages = ["torch", "transformers", "scikit-learn", *{"lmprobe"} & set(args.rivals)]
    print(", ".join(f"{name} {version(name)}" for name in packages))
    with tempfile.TemporaryDirectory() as folder:
        write_splits(table := Path(folder, "cities.csv"))
        sides = ["lightprobe", *args.rivals]
        turns = [{side: timed(side, table) for side in sides} for _ in range(args.repeats)]
    seconds, answer = median(turn["lightprobe"][0] for turn in turns), turns[0]["lightprobe"][1]
    print(f"lightprobe: {seconds:.1f} s, AUROC {answer:.4f}")
    for side in args.rivals:
        ratios = [turn[side][0] / turn["lightprobe"][0] for turn in turns]
        print(
            f"{side}: {speed_up(ratios, 2)}, target "
            f"{RIVALS[side][0]}, AUROC {turns[0][side][1]:.4f}"
        )
    if differ := [
        side for side in args.rivals if abs(turns[0][side][1] - answer) > RIVALS[side][1]
    ]:
        raise SystemExit(f"The answers differ: {', '.join(differ)}.")


if __name__ == "__main__":
    main()
