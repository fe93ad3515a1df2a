"""Whether cells or models really differ: paired tests on the test set that they share."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from datamodules.formats.class_files import name_of_files
from lightprobe.store.choice import (
    OWN_TEST,
    Candidate,
    Choice,
    Scored,
    choose,
    is_chosen_over_folds,
    other_test_key,
    sign_of,
    transfers_of,
)
from lightprobe.store.current import read_current_cells
from lightprobe.store.files import load_resamples
from lightprobe.store.frames import (
    CHOSEN_KEYS,
    MODEL_KEYS,
    SEEDS,
    frame_of,
    short_names,
    telling_keys,
    varied_keys,
)
from lightprobe.store.result import Result, describe_place, file_name
from lightprobe_core.errors import UserError
from probes.metrics.intervals import holm, paired_difference, score_difference

MAX_CELLS = 300
MAX_COMPARED = 8

Side = TypeVar("Side")
Namer = Callable[[Candidate], str]


class _Pair(NamedTuple):
    """What one row tests. Each side has a cell for each seed."""

    first: Candidate
    second: Candidate
    test: str = OWN_TEST


def compare(
    *outputs: str | Path, metric: str | None = None, all_pairs: bool = False
) -> pd.DataFrame:
    """Test whether the models in these folders differ, by default on their headline.

    Among the cells that share a test set, each model or other setting stands at its chosen layer,
    with its reported score. Every two are tested there, and on each transfer file that they share.
    A lone model's chosen layer is tested against its others. Seeds are averaged. With `all_pairs`,
    every two cells are tested instead, each with its own score.

    `difference` is the first's score less the second's, with its 95% interval from `low` to
    `high`. `p_corrected` is Holm's correction of `p` for the number of tests.

    A row says nothing of the models' other layers. For that, the frame's `attrs["models"]` has
    sentences on which model's headline is better across the tied layers.
    """
    folders, cells = _read(outputs)
    if len(cells) < 2:
        raise UserError("compare needs at least 2 cells, and found 1.")
    by_test_set: dict[str, list[Scored]] = {}
    for cell in cells:
        by_test_set.setdefault(cell.results.provenance.test_set, []).append(cell)
    pairs, unshown = list[_Pair](), 0
    for rivals in by_test_set.values():
        found, more = (_every_two(rivals), 0) if all_pairs else _chosen_pairs(rivals)
        pairs, unshown = pairs + found, unshown + more
    if not pairs:
        raise UserError("No two of these cells share a task and a test set, so none can be paired.")
    names = _cell_names(cells, folders) if all_pairs else _plain_names(cells, folders)
    rows: list[dict[str, Any]] = []
    for pair in pairs:
        if tested := _tested(pair, metric):
            row = {"first": names(pair.first), "second": names(pair.second)}
            rows.append(row | ({} if all_pairs else {"test": _test_name(pair)}) | tested)
    if not rows:
        offered = {name for pair in pairs for name in _shared_metrics(pair)}
        raise UserError(
            f"{metric or cells[0].results.headline} is not a test score of these cells. "
            f"They have: {', '.join(sorted(offered))}."
        )
    corrected = holm([row["p"] for row in rows] + [1] * unshown)
    frame = pd.DataFrame(rows).assign(p_corrected=corrected[: len(rows)])
    frame.attrs["models"] = _on_models(cells)
    return frame


def _read(outputs: Sequence[str | Path]) -> tuple[list[Path], list[Scored]]:
    places = [Path(path).parent if Path(path).is_file() else path for path in outputs]
    found: dict[Path, Result] = {}
    for stored in map(read_current_cells, places):
        found |= stored.current
        for remark in stored.remarks:
            warnings.warn(remark, stacklevel=3)
    return [*found], [Scored(cell, load_resamples(folder)) for folder, cell in found.items()]


def _every_two(cells: Sequence[Scored]) -> list[_Pair]:
    return [_Pair([a], [b]) for a, b in _in_pairs(cells)]


def _in_pairs(sides: Sequence[Side]) -> Iterator[tuple[Side, Side]]:
    if len(sides) > MAX_CELLS:
        raise UserError(f"compare pairs up to {MAX_CELLS} cells, and found {len(sides):,}.")
    return combinations(sides, 2)


def _chosen_pairs(cells: Sequence[Scored]) -> tuple[list[_Pair], int]:
    """For the cells of one test set. Also the number of pairs that a choice by that test hides."""
    frame = frame_of(cell.results for cell in cells)
    keys = [key for key in varied_keys(frame) if key not in (*SEEDS, *CHOSEN_KEYS)]
    settings = [
        [
            [cells[n] for n in seeds.index]
            for _, seeds in rows.groupby([*CHOSEN_KEYS], dropna=False, sort=False)
        ]
        for _, rows in frame.groupby([*keys, "headline"], dropna=False, sort=False)
    ]
    if len(settings) > 1:
        pairs = []
        for first, second in _in_pairs([*map(choose, settings)]):
            pairs.append(_Pair(first.reported, second.reported))
            for test in transfers_of(first):
                ids = {repr(_test_id(cell, test)) for cell in (*first.saved, *second.saved)}
                if second.has(test) and len(ids) == 1:
                    pairs.append(_Pair(first.saved, second.saved, test))
        return pairs, 0
    [layers] = settings
    if len(layers) == 1:
        return _every_two(cells), 0
    if len(layers) == 2:  # They keep their order, so that `compare A B` is A less B.
        return [_Pair(layers[0], layers[1])], 0
    saved = choose(layers).saved
    pairs = [_Pair(saved, other) for other in layers if other is not saved]
    # The layer that won this very test was picked from all the pairs, so they all count.
    return pairs, math.comb(len(pairs), 2) if is_chosen_over_folds(saved[0].results) else 0


def _shared_metrics(pair: _Pair) -> set[str]:
    """Those that have resamples, as on a transfer file only the headline has."""
    return set.intersection(
        *(
            cell.resamples.keys() & cell.results.metrics.keys()
            if pair.test == OWN_TEST
            else {cell.results.headline}
            if cell.resampled(pair.test) is not None
            else set()
            for cell in (*pair.first, *pair.second)
        )
    )


def _tested(pair: _Pair, metric: str | None) -> dict[str, Any] | None:
    """None if either side lacks the metric."""
    sides, test, shared = (pair.first, pair.second), pair.test, _shared_metrics(pair)
    wanted = [metric] if metric else [side[0].results.headline for side in sides]
    if not (name := next((name for name in wanted if name in shared), None)):
        return None
    key = name if test == OWN_TEST else other_test_key(test)
    first, second = (fmean(cell.scores(test).metrics[name] for cell in side) for side in sides)
    ours, theirs = (np.mean([cell.resamples[key] for cell in side], axis=0) for side in sides)
    units = min(cell.scores(test).units[name] for side in sides for cell in side)
    if test != OWN_TEST or is_chosen_over_folds(pair.first[0].results):
        gap = score_difference(
            name, first - second, ours, theirs, units, cross_validated=test == OWN_TEST
        )
    else:
        gap = paired_difference(first - second, ours, theirs, units)
    low, high = gap.interval
    return {"metric": name, "difference": gap.value, "low": low, "high": high, "p": gap.p}


def _test_name(pair: _Pair) -> str:
    if pair.test != OWN_TEST:
        return file_name(pair.test)
    config = pair.first[0].results.config
    files = config.data.test or config.data.train or config.data.name
    return file_name(name_of_files(files)) if files else config.task


def _on_models(cells: list[Scored]) -> list[str]:
    """Each model stands at its best layer and setting for each test set."""
    frame = frame_of([cell.results for cell in cells])
    keys = [key for key in (*MODEL_KEYS, "backbone.init") if frame[key].nunique(dropna=False) > 1]
    if not keys:
        return []
    frame["model"] = frame[keys].apply(short_names).astype(str).agg(" ".join, axis=1)
    frame["test_set"] = [cell.results.provenance.test_set for cell in cells]
    lines: list[str] = []
    for _, rivals in frame.groupby(["test_set", "headline"], sort=False):
        choices = {
            str(model): choose([[cells[n]] for n in rows.index])
            for model, rows in rivals.groupby("model")
        }
        lines += describe_models(choices)
    return lines


def _cell_names(cells: Sequence[Scored], folders: Sequence[Path]) -> Namer:
    """By every key that varies."""
    frame = frame_of(cell.results for cell in cells)
    keys = varied_keys(frame)
    names = [" ".join(f"{key}={row[key]}" for key in keys) for row in frame.to_dict("records")]
    names = names if len(set(names)) == len(names) else [*map(str, folders)]
    # A chosen cell with nested scores is a copy, which only its id leads back from.
    by_id = {cell.results.id: name for cell, name in zip(cells, names, strict=True)}
    by_cell = {id(cell): name for cell, name in zip(cells, names, strict=True)}
    return lambda side: by_cell.get(id(side[0]), by_id[side[0].results.id])


def _plain_names(cells: Sequence[Scored], folders: Sequence[Path]) -> Namer:
    """Such as "gpt2, layer 3", with only those other keys that it takes to tell cells apart."""
    frame = frame_of(cell.results for cell in cells)
    varied = varied_keys(frame)
    if frame.duplicated([*varied, "headline"]).any():
        return _cell_names(cells, folders)
    # A row's `test` says which data it is about.
    frame["test_set"] = [cell.results.provenance.test_set for cell in cells]
    keys = telling_keys(frame, varied, ["test_set", "backbone.name", *CHOSEN_KEYS])
    shown = frame[["backbone.name", *keys]].apply(short_names).set_axis(frame["cell"])

    def name(side: Candidate) -> str:
        results = side[0].results
        row = shown.loc[[results.id]].to_dict("records")[0]
        model = [row["backbone.name"]] if "backbone.name" in varied else []
        place = [] if results.provenance.layer is None else [describe_place(results)]
        settings = [f"{key}={row[key]}" for key in keys if key not in SEEDS or len(side) == 1]
        return ", ".join([*model, *place, *settings])

    return name


def describe_models(models: Mapping[str, Choice]) -> Iterator[str]:
    """Among the models of each test set, a sentence for each test on whether one leads."""
    by_test_set: dict[tuple[str, str], dict[str, Choice]] = {}
    for model, choice in models.items():
        results = choice.saved[0].results
        key = results.provenance.test_set, results.headline
        by_test_set.setdefault(key, {})[model] = choice
    for rivals in by_test_set.values():
        transfers = (test for choice in rivals.values() for test in transfers_of(choice))
        for test in dict.fromkeys([OWN_TEST, *transfers]):
            tested = {
                model: choice
                for model, choice in rivals.items()
                if test == OWN_TEST or choice.has(test)
            }
            if len(tested) > 1:
                yield _describe_lead(tested, test)


def _describe_lead(models: Mapping[str, Choice], test: str) -> str:
    def merit(model: str) -> float:
        cells = models[model].reported
        return sign_of(cells[0].results) * fmean(cell.score(test) for cell in cells)

    def named(chosen: Sequence[str]) -> str:
        more = [f"{len(chosen) - MAX_COMPARED:,} more"] if len(chosen) > MAX_COMPARED else []
        return ", ".join([*chosen[:MAX_COMPARED], *more])

    leader, *others = sorted(models, key=merit, reverse=True)
    beaten = [other for other in others if _is_better(models[leader], models[other], test)]
    findings = [f"is better than {named(beaten)}"] if beaten else []
    if close := [other for other in others if other not in beaten]:
        findings.append(f"cannot be told from {named(close)}")
    where = "the test" if test == OWN_TEST else file_name(test)
    has_ties = any(len(choice.tied) > 1 for choice in models.values())
    ties = ", across the tied layers" if has_ties else ""
    return f"On {where}{ties}, {leader} {' and '.join(findings)}."


def _is_better(first: Choice, second: Choice, test: str = OWN_TEST) -> bool:
    """Whether each of the first's tied layers beats each of the second's, and the lead is clear.

    On the own test, that is the lead in the reported score. On another, no rule that sees only the
    training source can choose among the tied, so it is the lead of the closest two.
    """
    sign = sign_of(first.saved[0].results)

    def merit(candidate: Sequence[Scored]) -> float:
        return sign * fmean(cell.score(test) for cell in candidate)

    ours, theirs = min(first.tied, key=merit), max(second.tied, key=merit)
    if merit(ours) <= merit(theirs):
        return False
    if test == OWN_TEST:
        ours, theirs = first.reported, second.reported
    pairs = [(a, b) for a in ours for b in theirs if a.seed[0] == b.seed[0]]
    return all(_is_clearly_ahead(a, b, test) for a, b in pairs or [(ours[0], theirs[0])])


def _is_clearly_ahead(first: Scored, second: Scored, test: str) -> bool:
    name, sign = first.results.headline, sign_of(first.results)
    ours, theirs = first.resampled(test), second.resampled(test)
    if ours is None or theirs is None or _test_id(first, test) != _test_id(second, test):
        ends = [cell.scores(test).interval(name) for cell in (first, second)]
        return all(sign * (a - b) > 0 for a in ends[0] for b in ends[1])
    gap = score_difference(
        name,
        first.score(test) - second.score(test),
        ours,
        theirs,
        min(cell.scores(test).units[name] for cell in (first, second)),
        cross_validated=test == OWN_TEST and is_chosen_over_folds(first.results),
    )
    return all(sign * end > 0 for end in gap.interval)


def _test_id(cell: Scored, test: str) -> object:
    """Two cells with the same have paired resamples."""
    origin = cell.results.provenance
    if test == OWN_TEST:
        return origin.test_set
    # One file can give two tests: a limit samples it, and its copies of training rows are dropped.
    return origin.test_set, sorted(origin.data_hashes.values()), origin.transfer_sets.get(test)
