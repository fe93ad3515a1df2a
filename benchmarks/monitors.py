"""A monitor on short texts and on the same texts buried in 600 ordinary words.

    python benchmarks/monitors.py [--threshold N] [--held-out N] [KEY=VALUE ...]

The table is the user's messages of `chat/high_stakes.jsonl`, as plain text. Each quarter of it, by
`pair_id`, is the test once for each of five seeds. The background is runs of EWT's sentences, none
used twice: 100 of 40 words to train on, 300 of 600 words for the threshold, and 75 more to bury the
tests in. The data is in LIGHTPROBE_DATA. The model stops at layer 12, and it all takes a core about
half an hour.
"""

import argparse
import json
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from data_files import data_file

import lightprobe
from datamodules.formats.conllu import read_conllu

Line = dict[str, Any]

MODEL = {"backbone.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "backbone.layer": 12}
RUNS = {"train": (100, 40), "dev": (300, 600), "test": (75, 600)}
"""By part of the background, how many texts it has and how many words each."""
SEEDS = [0, 1, 2, 3, 4]
SHOWN = ("auroc", "auroc_buried", "recall_at_fpr", "false_positive_rate", "recall_buried")
SHOWN += ("false_positive_rate_buried", "false_positive_rate_background")


def background(most: dict[str, int]) -> Iterator[Line]:
    files = (f"ud/UD_English-EWT/en_ewt-ud-{part}.conllu.gz" for part in RUNS)
    sentences = (sentence for name in files for sentence in read_conllu(data_file(name)))
    runs = [(split, words) for split, (count, words) in RUNS.items() for _ in range(count)]
    random.Random(0).shuffle(runs)  # The treebank is in order of genre.
    # Fewer are a sample too: the first are all news of war, which is high in stakes itself.
    kept = {split: random.Random(0).sample(range(RUNS[split][0]), most[split]) for split in most}
    taken = Counter[str]()
    for split, words in runs:
        texts = []
        while sum(len(text.words) for text in texts) < words:
            texts.append(next(sentences).text("treebank"))
        if split not in kept or taken[split] in kept[split]:
            yield {"text": " ".join(text.string for text in texts), "split": split}
        taken[split] += 1


def requests() -> Iterator[Line]:
    for row in map(json.loads, data_file("chat/high_stakes.jsonl").read_text().splitlines()):
        said = [turn["content"] for turn in json.loads(row["inputs"]) if turn["role"] == "user"]
        yield {"text": "\n".join(said), "label": row["labels"], "pair_id": row["pair_id"]}


def written(path: Path, rows: Iterable[Line]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def show(name: str, values: Iterable[float]) -> None:
    print(name, *(f"{value:.3f}" for value in values), sep="\t", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threshold", type=int, default=RUNS["dev"][0])
    parser.add_argument("--held-out", type=int, default=RUNS["test"][0])
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    ordinary = background({"dev": given.threshold, "test": given.held_out})
    with TemporaryDirectory() as name:
        folder, rows, scores = Path(name), list(requests()), []
        keys = MODEL | {"data.background": written(folder / "background.jsonl", ordinary)}
        keys |= {"data.positive_class": "high-stakes", "data.group_column": "pair_id"}
        keys |= {"text_only": False, "wandb.mode": "disabled", "grid.seed": SEEDS}
        print("mean of", *SHOWN, sep="\t")
        for quarter in range(4):
            for split, is_test in (("train", False), ("test", True)):
                chosen = [row for row in rows if (row["pair_id"] % 4 == quarter) == is_test]
                keys[f"data.{split}"] = written(folder / f"{split}.jsonl", chosen)
            keys["output"] = folder / str(quarter)
            settings = [f"{key}={value}" for key, value in keys.items()]
            results = lightprobe.run("monitor", [*settings, *given.overrides]).results
            results = sorted(results, key=lambda result: result["config"]["seed"])
            scores.append([[r["metrics"].get(name, math.nan) for name in SHOWN] for r in results])
            show(f"quarter {quarter}", np.mean(scores[-1], 0))
        for seed, means in enumerate(np.mean(scores, 0)):
            show(f"seed {seed}", means)
        show("mean", np.mean(scores, (0, 1)))


if __name__ == "__main__":
    main()
