"""How warnings are made: each rule judges the `Evidence` of each test of a result.

The built-in rules are in `rules.py` and `store/evidence.py`. `register_warning` adds others.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from statistics import fmean

from datamodules.splitting import SOURCE
from lightprobe.config import registry
from lightprobe.outcome import Leak
from lightprobe.store.definitions import Definitions
from lightprobe.store.evidence import Evidence
from lightprobe.store.result import TRANSFER, Caution, Result


class Note(str):
    """A string that a warning's rule yields for what is worth knowing but changes no conclusion."""


Rule = Callable[[Evidence], Iterable[str]]
"""Gives a message for each fault that it finds. One that is no `Note` is a warning."""


def cautions_for(
    result: Result,
    flags: set[str],
    leaks: Sequence[Mapping[str, Leak]],
    expected_counts: Sequence[str],
) -> tuple[list[Caution], list[str]]:
    """The warnings and the notes. Those of a transfer test name it. `leaks` are by fold."""
    defined = Definitions.stored_in(result)
    headline, leak = defined.metric(result.headline), _mean_leak(leaks, "test")
    tests = [Evidence(result, "test", result, headline, frozenset(flags), leak, expected_counts)]
    for split, scores in result.other_tests.items():
        # The training file among the transfer files repeats the test, and would its warnings.
        is_transfer = split.startswith(TRANSFER) and scores.intervals != result.intervals
        if scores.metrics and (is_transfer or split.startswith(SOURCE)):
            # A file of one class has no AUROC, so its first score stands in.
            name = headline.name if headline.name in scores.metrics else next(iter(scores.metrics))
            leak = _mean_leak(leaks, split)
            tests.append(Evidence(result, split, scores, defined.metric(name), leak=leak))
    warnings, notes = [], []
    for test, (code, rule) in product(tests, registry.WARNINGS.items()):
        transfer = "" if test.split == "test" else test.split
        opening = f"On {transfer.removeprefix(TRANSFER)}: " if transfer else ""
        for message in registry.load_target(rule)(test):
            if isinstance(message, Note):
                notes.append(opening + message)
            else:
                warnings.append(Caution(code=code, message=opening + message, test=transfer))
    return warnings, notes


def _mean_leak(leaks: Sequence[Mapping[str, Leak]], split: str) -> Leak:
    by_fold = [fold[split] for fold in leaks if split in fold] or [Leak()]
    return Leak(
        fmean(leak.copies for leak in by_fold),
        fmean(leak.near_duplicates for leak in by_fold),
        max(by_fold, key=lambda leak: leak.near_duplicates).example,
    )


def warnings_by_kind(cells: Sequence[Result]) -> dict[str, dict[int, str]]:
    """For each kind of warning, its message by the place of each cell that has it."""
    warned: dict[str, dict[int, str]] = {}
    for index, cell in enumerate(cells):
        for warning in cell.warnings:
            warned.setdefault(warning.kind, {}).setdefault(index, warning.message)
    return warned
