"""What may be said of a chosen layer, and of one model against another, in view of the ties."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import PurePath
from statistics import fmean

from datamodules.splitting import TRANSFER
from lightprobe.store.choice import OWN_TEST, Choice, Scored, is_chosen_over_folds, sign_of
from lightprobe.store.result import describe_place
from lightprobe.views.text import number
from probes.metrics.intervals import score_difference

MAX_NAMED_TIES = 8
MAX_COMPARED = 8


def tied_places(choice: Choice) -> str:
    """Such as "3 to 5, 9", or with heads "layer 3, head 1; layer 4, head 0"."""
    cells = [candidate[0].results for candidate in choice.tied]
    if any(describe_place(cell) != f"layer {cell.provenance.layer}" for cell in cells):
        return "; ".join(dict.fromkeys(map(describe_place, cells)))
    layers = {layer for cell in cells if isinstance(layer := cell.provenance.layer, int)}
    runs = groupby(enumerate(sorted(layers)), key=lambda pair: pair[1] - pair[0])
    spans = [[layer for _, layer in run] for _, run in runs]
    return ", ".join(
        f"{span[0]} to {span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans
    )


def describe_choice(choice: Choice) -> Iterator[str]:
    """Sentences on the nested score and on the tied layers, where there are any."""
    saved = choice.saved[0].results
    name = saved.headline
    if choice.is_led_by_nested:
        alone = fmean(cell.score() for cell in choice.saved)
        yield (
            f"The test {name} is nested: each fold chose its own layer without its test rows. "
            f"Alone, {describe_place(saved)} gets {number(alone)}, which the choice can flatter."
        )
    elif choice.nested:
        value = fmean(nested.results.metrics[name] for nested in choice.nested)
        yield (
            "Under cross-validation, test rows have a say in which layer is best, which can "
            f"flatter it. With each fold choosing by its own dev split, the {name} is "
            f"{number(value)}."
        )
    if len(choice.tied) < 2:
        return
    places = tied_places(choice).split("; ")
    if len(places) > MAX_NAMED_TIES:
        places[MAX_NAMED_TIES:] = [f"{len(places) - MAX_NAMED_TIES:,} more"]
    if places[0].isdecimal() or places == [describe_place(saved)]:
        yield f"{len(choice.tied)} settings of that layer are tied, within one standard error."
    else:
        kind = "layers " if places[0][0].isdecimal() else ""
        yield f"Tied, within one standard error: {kind}{'; '.join(places)}."
    for test in transfers_of(choice):
        low, high = map(number, choice.range_on(test))
        yield f"On {_file_name(test)}, the tied get {name} {low} to {high}."


def transfers_of(choice: Choice) -> list[str]:
    """Those with the headline, apart from the training file."""
    saved = choice.saved[0].results
    tests = (test for test in saved.other_tests if test.startswith(TRANSFER))
    return [test for test in tests if not saved.is_training_file(test) and choice.has(test)]


def is_better(first: Choice, second: Choice, test: str = OWN_TEST) -> bool:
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
    return origin.test_set, sorted(origin.data_hashes.values()), cell.scores(test).units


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
    beaten = [other for other in others if is_better(models[leader], models[other], test)]
    findings = [f"is better than {named(beaten)}"] if beaten else []
    if close := [other for other in others if other not in beaten]:
        findings.append(f"cannot be told from {named(close)}")
    where = "the test" if test == OWN_TEST else _file_name(test)
    has_ties = any(len(choice.tied) > 1 for choice in models.values())
    ties = ", across the tied layers" if has_ties else ""
    return f"On {where}{ties}, {leader} {' and '.join(findings)}."


def _file_name(test: str) -> str:
    return PurePath(test.removeprefix(TRANSFER)).name
