"""How soon help and a refusal come, beside importing the libraries that a run needs."""

import subprocess
import sys
import time
from statistics import median

COMMANDS = {
    "--help": (["-m", "lightprobe", "train", "--help"], 0),
    "a misspelt key": (["-m", "lightprobe", "train", "--config", "pos_lstm", "backbone.layr=1"], 2),
    "importing torch and lightning": (["-c", "import lightning"], 0),
}


def seconds(arguments: list[str], status: int) -> float:
    started = time.perf_counter()
    if subprocess.run([sys.executable, *arguments], capture_output=True).returncode != status:
        raise SystemExit(f"{arguments} did not exit with {status}.")
    return time.perf_counter() - started


if __name__ == "__main__":
    taken = {name: median(seconds(*own) for _ in range(3)) for name, own in COMMANDS.items()}
    for name, value in taken.items():
        print(f"{value:5.2f} s  {name}")
    if max(taken["--help"], taken["a misspelt key"]) > 1:
        raise SystemExit("Over the limit of a second.")
