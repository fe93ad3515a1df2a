"""A report on 1,000 cells, made by copying one real cell with noise on its scores.

python benchmarks/large_report.py FOLDER
"""

import json
import shutil
import subprocess
import sys
import time
from copy import deepcopy
from itertools import product
from pathlib import Path

import numpy as np

import lightprobe

GRID = list(product(range(5), range(10), (0.0003, 0.001, 0.003, 0.01), range(5)))


def main(folder: Path) -> None:
    overrides = {"controls": ["random"], "trainer.min_steps": 1, "wandb.mode": "disabled"}
    [real] = lightprobe.run("pos_lstm", overrides | {"output": folder / "real"}).results
    random = np.random.default_rng(0)
    for number, (model, layer, lr, seed) in enumerate(GRID):
        cell = deepcopy(real) | {"id": str(number)}
        cell["config"]["backbone"]["name"], cell["config"]["seed"] = f"made-up-{model}", seed
        cell["config"]["trainer"]["lr"], cell["provenance"]["layer"] = lr, layer
        factor = 1 + 0.1 * np.sin(layer / 3 + model) + random.normal(0, 0.02)
        cell["training"]["dev_loss"] /= factor
        for scores in (cell, cell["controls"]["random"]):
            scores["metrics"] = {name: value * factor for name, value in scores["metrics"].items()}
            scores["intervals"] = {
                k: [bound * factor for bound in v] for k, v in scores["intervals"].items()
            }
        (place := folder / "study" / str(number)).mkdir(parents=True, exist_ok=True)
        (place / "results.json").write_text(json.dumps(cell))
        shutil.copy(folder / "real" / "predictions.jsonl", place)
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "lightprobe", "report", folder / "study"], check=True)
    seconds = time.perf_counter() - started
    print(f"{len(GRID):,} cells in {seconds:.1f} s, imports included")
    if seconds > 60:
        raise SystemExit("Over the limit of a minute.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
