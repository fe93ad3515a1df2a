"""What the text-only baseline adds to a run with many classes. Run it on an idle machine.

python benchmarks/text_only.py [--classes 200] [--rows 10000]

Each text is an EWT sentence and two keywords, which are its class's in four rows of five. The
vectors are cached first. Each side is then a fresh process, which fits one layer with `exact`.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from timing import speed_up

from datamodules import load_treebank

MODEL = "distilbert/distilgpt2"
TARGET_RATIO, TARGET_GB = 4, 2


def write_table(path: Path, rows: int, classes: int) -> None:
    random = np.random.default_rng(0)
    train = load_treebank("en_ewt").splits["train"]
    sentences = [sentence.words[:20] for sentence in train if len(sentence.words) > 4][:rows]
    vocabulary = sorted({word for words in sentences for word in words if word.isalpha()})
    keywords = random.choice(vocabulary, (classes, 8))
    labels = random.permutation(len(sentences)) % classes
    shown = np.where(random.random(len(labels)) < 0.8, labels, random.permutation(labels))
    texts = [
        " ".join([*words, *random.choice(keywords[label], 2)])
        for words, label in zip(sentences, shown, strict=True)
    ]
    pd.DataFrame({"text": texts, "label": [f"c{n}" for n in labels]}).to_csv(path, index=False)


def run(table: Path, output: str, overrides: list[str]) -> tuple[float, float, float]:
    """Its seconds, its seconds of CPU, and its peak memory in GB."""
    command = [sys.executable, "-m", "lightprobe", "train", "--config", "table", *overrides]
    command += [f"data.train={table}", f"output={table.parent / output}", "wandb.mode=disabled"]
    environment = os.environ | {"LIGHTPROBE_CACHE": str(table.parent / "cache")}
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, environment), 0)
    if status:
        raise SystemExit(f"The run {output} failed.")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=200)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="such as backbone.name=MODEL")
    args = parser.parse_args()
    settings = [f"backbone.name={MODEL}", "backbone.layer=1", "controls=[]", *args.overrides]
    with tempfile.TemporaryDirectory() as folder:
        write_table(table := Path(folder, "table.csv"), args.rows, args.classes)
        run(table, "cold", [*settings, "text_only=false"])
        turns = np.array(
            [
                [run(table, f"{on}{n}", [*settings, f"text_only={on}"]) for on in ("false", "true")]
                for n in range(args.repeats)
            ]
        )
    for name, (seconds, cpu, peak) in zip(("Without", "With"), np.median(turns, 0), strict=True):
        print(f"{name} the baseline: {seconds:.1f} s, {cpu:.1f} s of CPU, {peak:.2f} GB")
    ratios = (turns[:, 1, 0] / turns[:, 0, 0]).tolist()
    print(f"It takes {speed_up(ratios)}. The target is under {TARGET_RATIO}x, in {TARGET_GB} GB.")


if __name__ == "__main__":
    main()
