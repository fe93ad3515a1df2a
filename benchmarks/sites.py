"""What all of a model's heads cost beside its layers, and the memory that a mix of layers takes.

LIGHTPROBE_DATA=folder python benchmarks/sites.py heads
LIGHTPROBE_DATA=folder python benchmarks/sites.py memory

The folder holds truth/cities.csv and UD English EWT. Each run is a fresh process with an empty
cache of vectors, which is deleted afterwards. `heads` needs an idle machine. `memory` needs Linux
and 10.2 GB of disk, and by default reads a stand-in of BERT's shape whose vectors are noise.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import pandas as pd
import torch

from backbones import Backbone, Encoded, Text
from lightprobe import register_backbone

MAX_RATIO = 2
MAX_GIGABYTES = 4
TEXTS_AT_ONCE = 64


class StandIn(Backbone):
    widths = (768,) * 13
    fingerprint = None

    def __init__(self, name: str) -> None:
        self.name, self.fingerprint = name, {"stand-in": 1}

    def encode(
        self, texts: Sequence[Text], layers: Sequence[int], device: torch.device
    ) -> Iterator[Encoded]:
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            indices = range(start, min(start + TEXTS_AT_ONCE, len(texts)))
            noise = torch.randn(sum(len(texts[index].words) for index in indices), 768)
            yield Encoded(indices, dict.fromkeys(layers, noise))


register_backbone("stand_in", StandIn)


def train(folder: str, *arguments: str) -> tuple[float, float]:
    """The seconds that it took, and its peak of resident gigabytes that no file backs."""
    command = [sys.executable, "-m", "lightprobe", "train", *arguments, "output=out"]
    settings = os.environ | {"LIGHTPROBE_CACHE": folder, "WANDB_MODE": "offline"}
    started, peak = time.perf_counter(), 0
    with (log := Path(folder, "log.txt")).open("w") as file:
        process = subprocess.Popen(command, cwd=folder, env=settings, stdout=file, stderr=file)
    status = Path(f"/proc/{process.pid}/status")
    while process.poll() is None:
        text = status.read_text() if status.exists() else ""
        peak = max(peak, sum(map(int, re.findall(r"(?:RssAnon|RssShmem):\s+(\d+)", text))))
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(log.read_text())
    return time.perf_counter() - started, peak * 1024 / 1e9


def heads(args: argparse.Namespace) -> bool:
    table = Path(os.environ.get("LIGHTPROBE_DATA", ""), "truth", "cities.csv").resolve()
    shared = ["--config", "table", f"data.train={table}", "data.text_column=statement"]
    shared += ["data.group_column=city", "backbone.pooling=last", *args.overrides]
    shared += [f"backbone.name={args.model or 'openai-community/gpt2'}"]
    sides = {"layers": [], "heads": ["backbone.site=head", "grid.backbone.head=all"]}
    ratios = []
    for _ in range(args.repeats):
        seconds = {}
        for side, own in sides.items():
            with tempfile.TemporaryDirectory() as folder:
                seconds[side], _ = train(folder, *shared, *own)
                summary = pd.read_csv(Path(folder, "out", "summary.csv"))
            best = summary.query("best_layer").iloc[0]
            place = ", ".join(f"{k[9:]} {x}" for k, x in best.items() if k.startswith("backbone."))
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
        model = [f"plugins={Path(__file__).resolve()}", "backbone.kind=stand_in"]
    own = ["--config", "mix", *model, "trainer.max_epochs=1", *args.overrides]
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = train(folder, *own)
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
