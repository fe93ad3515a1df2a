"""How soon help, a refusal and a saved probe come, beside importing the libraries."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

PROBE = Path(__file__).parents[1] / "tests/promises/format-1-tables/monitor"
LOADING = f"""
import time, torch
started = time.perf_counter()
import lightprobe
lightprobe.load_probe({str(PROBE)!r})
print(time.perf_counter() - started)
"""

COMMANDS = {
    "--help": (["-m", "lightprobe", "train", "--help"], 0),
    "a misspelt key": (["-m", "lightprobe", "train", "--config", "pos_lstm", "backbone.layr=1"], 2),
    "importing torch and lightning": (["-c", "import lightning"], 0),
    "importing torch": (["-c", "import torch"], 0),
}


def seconds(arguments: list[str], status: int) -> float:
    started = time.perf_counter()
    if subprocess.run([sys.executable, *arguments], capture_output=True).returncode != status:
        raise SystemExit(f"{arguments} did not exit with {status}.")
    return time.perf_counter() - started


if __name__ == "__main__":
    taken = {name: median(seconds(*run) for _ in range(3)) for name, run in COMMANDS.items()}
    loads = (subprocess.check_output([sys.executable, "-c", LOADING]) for _ in range(3))
    taken["load_probe, once torch is imported"] = loading = median(map(float, loads))
    for name, value in taken.items():
        print(f"{value:5.2f} s  {name}")
    if max(taken["--help"], taken["a misspelt key"]) > 1:
        raise SystemExit("Over the limit of a second.")
    if loading > 0.5:
        raise SystemExit("load_probe is over the limit of half a second.")
