"""Whether cells or models really differ: paired tests on the test set that they share."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from lightprobe.store.choice import (
    OWN_TEST,
    Choice,
    Scored,
    choose,
    is_chosen_over_folds,
    sign_of,
    transfers_of,
)
from lightprobe.store.current import read_current_cells
from lightprobe.store.files import load_resamples
from lightprobe.store.frames import MODEL_KEYS, frame_of, short_names, varied_keys
from lightprobe.store.result import Result, file_name
from lightprobe_core.errors import UserError
from probes.metrics.intervals import holm, paired_difference, score_difference

MAX_CELLS = 300
MAX_COMPARED = 8


def compare(*outputs: str | Path, metric: str | None = None) -> pd.DataFrame:
    """Test every two cells in these folders that share a test set, by default on their headline.

    `difference` is the first's score less the second's, with its 95% interval from `low` to
    `high`. `p_corrected` is Holm's correction of `p` for the number of rows.

    A row is about two cells, and says nothing of their models' other layers. For that, the frame's
    `attrs["models"]` has sentences on which model's headline is better across the tied layers.
    """
    places = [Path(path).parent if Path(path).is_file() else path for path in outputs]
    found: dict[Path, Result] = {}
    for stored in map(read_current_cells, places):
        found |= stored.current
        for remark in stored.remarks:
            warnings.warn(remark, stacklevel=2)
    folders, cells = [*found], [*found.values()]
    if not 2 <= len(folders) <= MAX_CELLS:
        raise UserError(f"compare takes 2 to {MAX_CELLS} cells, and found {len(folders):,}.")
    resampled = [load_resamples(folder) for folder in folders]
    names = _names(cells, folders)
    rows: list[dict[str, Any]] = []
    offered: set[str] = set()
    for a, b in combinations(range(len(cells)), 2):
        if cells[a].provenance.test_set != cells[b].provenance.test_set:
            continue
        shared = resampled[a].keys() & resampled[b].keys() & cells[a].metrics.keys()
        headlines = cells[a].headline, cells[b].headline
        name = metric or headlines[headlines[0] not in shared]
        offered |= shared
        if name not in shared:
            continue
        value = cells[a].metrics[name] - cells[b].metrics[name]
        units = min(cells[a].units[name], cells[b].units[name])
        both = resampled[a][name], resampled[b][name]
        if is_chosen_over_folds(cells[a]):
            _, (low, high), p = score_difference(name, value, *both, units, cross_validated=True)
        else:
            _, (low, high), p = paired_difference(value, *both, units)
        pair = {"first": names[a], "second": names[b], "metric": name}
        rows.append(pair | {"difference": value, "low": low, "high": high, "p": p})
    if offered and not rows:
        raise UserError(
            f"{metric or name} is not a test score of these cells. "
            f"They have: {', '.join(sorted(offered))}."
        )
    if not rows:
        raise UserError("No two of these cells share a task and a test set, so none can be paired.")
    frame = pd.DataFrame(rows).assign(p_corrected=holm([row["p"] for row in rows]))
    frame.attrs["models"] = _on_models([*map(Scored, cells, resampled)])
    return frame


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


def _names(cells: list[Result], folders: list[Path]) -> list[str]:
    frame = frame_of(cells)
    keys = varied_keys(frame)
    names = [" ".join(f"{key}={row[key]}" for key in keys) for row in frame.to_dict("records")]
    return names if len(set(names)) == len(names) else [*map(str, folders)]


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
