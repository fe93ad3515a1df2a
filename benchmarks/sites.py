"""What all of a model's heads cost beside its layers, and the memory that a mix of layers takes.

LIGHTPROBE_DATA=folder python benchmarks/sites.py heads
LIGHTPROBE_DATA=folder python benchmarks/sites.py memory

The folder holds truth/cities.csv and UD English EWT. Each run is a fresh process with an empty
cache of vectors, which is deleted afterwards. `heads` needs an idle machine. `memory` needs Linux
and 10.2 GB of disk, and by default reads a stand-in of BERT's shape whose vectors are noise.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pandas as pd
from data_files import data_file
from resident import peak_until_exit

MAX_RATIO = 2
MAX_GIGABYTES = 4


def train(folder: str, *arguments: str) -> tuple[float, float]:
    """The seconds that it took, and its peak of resident gigabytes that no file backs."""
    command = [sys.executable, "-m", "lightprobe", "train", *arguments, "output=out"]
    settings = os.environ | {"LIGHTPROBE_CACHE": folder, "WANDB_MODE": "offline"}
    started = time.perf_counter()
    with (log := Path(folder, "log.txt")).open("w") as file:
        process = subprocess.Popen(command, cwd=folder, env=settings, stdout=file, stderr=file)
    peak = peak_until_exit(process)
    if process.returncode:
        raise SystemExit(log.read_text())
    return time.perf_counter() - started, peak


def heads(args: argparse.Namespace) -> bool:
    table = data_file("truth/cities.csv")
    shared = ["--config", "table", f"data.train={table}", "data.text_column=statement"]
    shared += ["data.group_column=city", "backbone.pooling=last", *args.overrides]
    shared += [f"backbone.name={args.model or 'openai-community/gpt2'}"]
    sides = {"layers": [], "heads": ["backbone.site=head", "grid.backbone.head=all"]}
    ratios = []
    for _ in range(args.repeats):
        seconds = {}
        for side, of_side in sides.items():
            with tempfile.TemporaryDirectory() as folder:
                seconds[side], _ = train(folder, *shared, *of_side)
                summary = pd.read_csv(Path(folder, "out", "summary.csv"))
            best = summary.query("best_layer").iloc[0]
            place = ", ".join(
                f"{k[9:]} {value}" for k, value in best.items() if k.startswith("backbone.")
            )
            print(
                f"{len(summary)} {side}: {seconds[side]:.1f} s. The best on dev is {place}, with "
                f"a test AUROC of {best['auroc']:.4f}"
            )
        ratios.append(seconds["heads"] / seconds["layers"])
    print(
        f"Heads cost {median(ratios):.2f} times the layers ({min(ratios):.2f} to "
        f"{max(ratios):.2f}). The target is at most {MAX_RATIO}."
    )
    return median(ratios) <= MAX_RATIO


def memory(args: argparse.Namespace) -> bool:
    model = [f"backbone.name={args.model}"]
    if not args.model:
        plugin = Path(__file__).resolve().with_name("stand_in.py")
        model = [f"plugins={plugin}", "backbone.kind=stand_in"]
    arguments = ["--config", "mix", *model, "trainer.max_epochs=1", *args.overrides]
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = train(folder, *arguments)
        mapped = sum(file.stat().st_size for file in Path(folder).rglob("*.f32")) / 1e9
    print(
        f"One epoch of a mix of {args.model or 'a stand-in'}, with extraction: {seconds:.0f} s, "
        f"and at most {peak:.2f} GB beside {mapped:.1f} GB of mapped vectors. The target is under "
        f"{MAX_GIGABYTES}."
    )
    return 0 < peak < MAX_GIGABYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["heads", "memory"])
    parser.add_argument("overrides", nargs="*", help="such as data.limit=100")
    parser.add_argument("--model", help="in place of GPT-2, or of the stand-in")
    parser.add_argument("--repeats", type=int, default=1, help="of `heads`")
    args = parser.parse_args()
    if not {"heads": heads, "memory": memory}[args.part](args):
        raise SystemExit("The target is missed.")


if __name__ == "__main__":
    main()
