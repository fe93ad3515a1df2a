"""The work behind the score `neurons`: rank the units, fit probes to a few, and list the best."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones.ranges import members_of
from datamodules.base import ProbeDataModule
from datamodules.tables.datamodule import TableDataModule
from datamodules.vectors.matrix import Matrix, columns_of
from datamodules.vectors.sources import extract_sources
from lightprobe.fitting.fit import Fit, Probe
from lightprobe.outcome import Outcome, Point, Row
from lightprobe_core.errors import UserError
from probes import BinaryProbe, ClassifierProbe, ExactFit, Member, RegressionProbe, feed_forward
from probes.metrics.intervals import interval
from probes.units import Association, associations, best_units

SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
RANDOM_DRAWS = 3
LISTED_UNITS = 10
LISTED_WORDS = 8
MAX_WORD_LENGTH = 40
# A word's mean is taken as if it had this many more occurrences at the unit's mean, so that words
# which were seen once do not fill the list by luck.
PSEUDO_COUNT = 2


class Words(NamedTuple):
    """Each occurrence of a word in training, and where its vector is."""

    forms: Sequence[str]
    rows: np.ndarray
    """[occurrences]."""
    matrices: Sequence[Matrix]
    """For each source, [rows, dim]."""

    def driving(self, source: int, units: Tensor, signs: Tensor, count: int) -> list[list[str]]:
        """For each of `units`, the words that move it furthest in the direction of its sign."""
        matrix, numbers = self.matrices[source], dict[str, int]()
        types = torch.tensor([numbers.setdefault(form, len(numbers)) for form in self.forms])
        values = columns_of(matrix, units.to(matrix.device))[self.rows].cpu().double()
        values = (values - values.mean(0)) * signs
        sums = values.new_zeros(len(numbers), len(units)).index_add_(0, types, values)
        means = sums / (types.bincount() + PSEUDO_COUNT)[:, None]
        best, names = means.argsort(dim=0, descending=True, stable=True)[:count], list(numbers)
        return [[names[index] for index in column] for column in best.T.tolist()]


def training_words(data: ProbeDataModule, width: int) -> Words | None:
    """None unless each label is about one text, or about one word whose vector has this width."""
    if isinstance(data, TableDataModule):
        # Its probes read pooled vectors, and the cache has words because of `needs_words`.
        part, ranges = data.words_of("train")
        texts, rows = data.located[part].texts, members_of(ranges)
        found = extract_sources(data.sources, {part: texts}, data.device, data.max_unknown)
        words = [word for text in texts for word in text.words]
        return Words(
            [words[row] for row in rows], rows, [source.matrices[part] for source in found]
        )
    train, forms = data.splits["train"], data.forms("train")
    if len(forms) != len(train.rows) or train.vectors.matrices[0].shape[1] != width:
        return None
    return Words(forms, train.labelled_rows, train.vectors.matrices)


def measure_units(fit: Fit) -> list[Outcome]:
    data, bank = fit.data, fit.bank
    if not isinstance(bank, ClassifierProbe | BinaryProbe | RegressionProbe):
        raise UserError("scores: neurons needs a classifier or a regression.")
    classes = None if isinstance(bank, RegressionProbe) else max(len(data.classes), 2)
    found = associations(bank.members, data.block(0, data.train_size), classes)
    sources = data.sources  # Bare tensors have none.
    width = sources[0].backbone.widths[sources[0].layer] if sources else data.dim
    rankings = [best_units(association, width) for association in found]
    generator = torch.Generator().manual_seed(fit.fitter.task.config.seed)
    drawn = [torch.randperm(width, generator=generator) for _ in range(RANDOM_DRAWS)]
    outcomes = [Outcome() for _ in fit.probes]
    for size in (size for size in SIZES if size < max(width, 2)):
        choices = [[order[:size] for order in (best, *drawn)] for best in rankings]
        for outcome, tests in zip(outcomes, _tests(fit, choices, width), strict=True):
            if point := _point(fit, tests):
                outcome.curves.setdefault("neurons", []).append({"units": size} | point)
    words = training_words(data, width)
    for outcome, probe, association, best in zip(
        outcomes, fit.probes, found, rankings, strict=True
    ):
        if not probe.labels:
            outcome.lists["top_units"] = [*_listed(fit, probe, association, best, words)]
    return outcomes


def _tests(fit: Fit, choices: Sequence[Sequence[Tensor]], width: int) -> list[list[Outcome]]:
    """For each member, a test of each of its choices of units.

    They are solved exactly under any solver: in its steps, Adam cannot grow a few weights enough.
    """
    fitter, data = fit.fitter, fit.data
    feature_width = next(iter(data.block(0, 1)))["features"].shape[-1]

    def on_units(member: Member, units: Tensor) -> Member:
        network = feed_forward([len(units) * data.dim // width, fitter.target.outputs(data)])
        columns = torch.arange(feature_width).view(-1, width)[:, units].flatten()
        return replace(member, network=network, columns=tuple(columns.tolist()))

    pairs = list(zip(fit.bank.members, fit.probes, choices, strict=True))
    bank = fitter.bank([on_units(member, units) for member, _, sets in pairs for units in sets])
    fitter.trainer("neurons", [ExactFit()]).fit(bank, datamodule=data)
    tests = iter(fitter.test(bank, [probe for _, probe, sets in pairs for _ in sets]))
    return [[next(tests) for _ in sets] for sets in choices]


def _point(fit: Fit, tests: Sequence[Outcome]) -> Point:
    """In the headline's unit. Empty for a control whose test has no such metric."""
    best, *drawn = tests
    if (name := fit.headline) not in best.metrics:
        return {}
    score = best.metrics[name]
    low, high = interval(best.resampled[name]) if name in best.resampled else (score, score)
    random = fmean(test.metrics[name] for test in drawn)
    return {"score": score, "low": low, "high": high, "random": random}


def _listed(
    fit: Fit, probe: Probe, found: Association, ranking: Tensor, words: Words | None
) -> Iterator[Row]:
    data, units = fit.data, ranking[:LISTED_UNITS]
    # Of several joined vectors, a unit is described by the one in which it says the most.
    parts = found.share.view(-1, len(ranking))[:, units].argmax(0)
    share, label, sign = (field[parts * len(ranking) + units] for field in found)
    driving = words.driving(probe.source, units, sign, LISTED_WORDS) if words else None
    names = data.classes or ["high values", "yes"]
    for place, unit in enumerate(units.tolist()):
        yield {
            **({"label": data.subtasks[probe.subtask]} if len(data.subtasks) > 1 else {}),
            "unit": unit,
            **({"vector": int(parts[place]) + 1} if len(found.share) > len(ranking) else {}),
            "explained": float(share[place]),
            "is": f"{'high' if sign[place] > 0 else 'low'} for {names[int(label[place])]}",
            "words": [word[:MAX_WORD_LENGTH] for word in driving[place]] if driving else [],
        }
