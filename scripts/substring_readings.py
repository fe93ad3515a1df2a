"""Score one saved substring probe under several readings of the test in Hiraoka and Okazaki (2024).

python scripts/substring_readings.py RUN > docs/papers/substring_readings.csv

Each reading is scored on a seeded sample of its positives and of its negatives, weighted back.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import f1_score

from datamodules.spelling.lexicon import Lexicon, make_folds
from datamodules.spelling.substrings import Pairs
from lightprobe import load_probe, load_results
from lightprobe.config.schema import assemble
from lightprobe.models import source_of
from lightprobe.store.result import dotted_config

POSITIVES, NEGATIVES = 4000, 40_000
THRESHOLDS = (0.5, 0.9, 0.99, 0.999)


class Reading(NamedTuple):
    name: str
    positives: np.ndarray
    negatives: np.ndarray
    """Both [pairs, 2], as rows of the vocabulary."""
    share: float
    """Of positives among all its pairs."""


def readings(surfaces: list[str], test: np.ndarray) -> Iterator[Reading]:
    random, within_test = np.random.default_rng(0), Pairs([surfaces[row] for row in test])
    positives = test[within_test.positives]
    negatives = test[within_test.random_negatives(NEGATIVES, random)]
    yield Reading("Shorter test tokens", positives, negatives, len(positives) / within_test.count)

    drawn = random.integers(len(test), size=(NEGATIVES, 2))
    negatives = test[drawn[~within_test.is_positive(drawn) & (drawn[:, 0] != drawn[:, 1])]]
    every = len(test) * (len(test) - 1)
    yield Reading("Test tokens of any length", positives, negatives, len(positives) / every)

    whole = Pairs(surfaces)
    drawn = whole.random_negatives(NEGATIVES * len(surfaces) // len(test), random)
    positives, negatives = (part[np.isin(part[:, 0], test)] for part in (whole.positives, drawn))
    share = len(whole.positives) / whole.count
    yield Reading("Shorter tokens of any fold", positives, negatives, share)


def rows(run: str) -> Iterator[dict[str, object]]:
    probe = load_probe(run)
    config = assemble(dotted_config(load_results(run)["config"]))
    data = config.data
    lexicon = Lexicon.of_subwords([source_of(config)], limit=data.limit, seed=data.seed)
    fold = make_folds(lexicon.surfaces, data.folds, grouped=data.group_folds, seed=data.seed)[0]
    for name, positives, negatives, share in readings(lexicon.surfaces, fold["test"]):
        positives = np.random.default_rng(0).permutation(positives)[:POSITIVES]
        pairs = torch.from_numpy(np.concatenate([positives, negatives]))
        logits = torch.cat(
            [probe(lexicon.matrices[0][batch].flatten(1)) for batch in pairs.split(2048)]
        )
        truths = np.arange(len(pairs)) < len(positives)
        weights = np.where(truths, share / len(positives), (1 - share) / len(negatives))
        for threshold in THRESHOLDS:
            yes = logits.flatten().double().sigmoid().numpy() > threshold
            yield {
                "candidates": name,
                "threshold": threshold,
                "f1_weighted": f1_score(truths, yes, average="weighted", sample_weight=weights),
                "false_positive_rate": yes[~truths].mean(),
                "recall": yes[truths].mean(),
            }


if __name__ == "__main__":
    pd.DataFrame(rows(sys.argv[1])).to_csv(sys.stdout, index=False, float_format="%.6g")
