"""Checking and planning a study of more than 10,000 cells, imports included."""

import subprocess
import sys
import tempfile
import time

GRID = [
    "grid.task=[upos,xpos,distance,depth]",
    "grid.trainer.lr=[0.0001,0.0003,0.001,0.003,0.01,0.03]",
    "grid.protocol=[sound,paper]",
    f"grid.seed={list(range(30))}",
]


def main() -> None:
    for grid in ([], GRID):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "lightprobe", "train", "--config", "sweep_layers"]
            started = time.perf_counter()
            arguments = [*grid, f"output={folder}", "--dry-run"]
            printed = subprocess.check_output([*command, *arguments], text=True)
        print(f"{time.perf_counter() - started:5.1f} s  {printed.splitlines()[0]}")


if __name__ == "__main__":
    main()
