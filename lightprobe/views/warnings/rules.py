"""The built-in warnings. Each is a function named after its code, and is listed in the registry.

Those on the headline are in `store/evidence.py`. The rest come in this order: selectivity, the
data, the model, the training and the interventions.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

from datamodules.splitting import MONITOR_SPLITS, SPLITS, TRANSFER, UNSEEN
from datamodules.tables.neighbours import MANY_NEAR_DUPLICATES
from lightprobe.config import registry
from lightprobe.config.schema import DEFAULTS
from lightprobe.interventions.erase import is_still_read
from lightprobe.metrics import written
from lightprobe.store.evidence import Evidence
from lightprobe.views.text import interventions_in, with_interval
from lightprobe.views.warnings.judging import Note
from probes.metrics.thresholds import describe_shortfall

LOW_SELECTIVITY = 0.1
MANY_UNKNOWN = 0.05
MUCH_REPEATED = 0.02
MUCH_LOST = 0.05
FEW_TEST_ITEMS = 30
DROPPED_ROWS = ("rows_without_label", "rows_without_text", "pairs_of_equal_texts")
SPOILED = ("unseen_labels", "unlabelled_words", "stand_in_words", "shared_subword_words")
"""Causes that move a score once they touch many of a split's items."""
SIZES = ("sentences", "words", "examples", "edges", "pairs", "positives")
"""A split's name and one of these make a count of size. Every other count is of something lost."""


def low_selectivity(test: Evidence) -> Iterator[str]:
    if (selectivity := test.scores.metrics.get("selectivity", 1)) < LOW_SELECTIVITY:
        yield (
            f"Selectivity is only {selectivity:.3f}: the probe learns arbitrary labels of words "
            "almost as well as the real ones. Try a smaller probe, or weight decay."
        )


def small_test_set(test: Evidence) -> Iterator[str]:
    counts, split = test.results.counts, test.split
    unit = next(unit for unit in ("sentences", "examples", "words") if f"{split}_{unit}" in counts)
    advice = "Bring more data."
    is_cut = not test.results.folds and not test.results.config.data.test
    if is_cut and split == "test" and unit == "examples":
        advice = "Bring more data, or test every row of a table with data.cross_validate=true."
    size = counts[f"{split}_{unit}"]
    units = test.scores.units.get(test.headline.name, size)
    if size < FEW_TEST_ITEMS:
        yield f"The test set has only {size} {unit}, so the score is rough. {advice}"
    elif units < FEW_TEST_ITEMS and test.headline.name == "auroc":
        yield (
            f"The AUROC rests on only about {units // 2} independent rows of the rarer class, so "
            f"it is rough. {advice}"
        )


def few_negatives(test: Evidence) -> Iterator[str]:
    training, data = test.results.training, test.results.config.data
    # A fold has only the other folds' negatives, so it may lack the threshold that the whole has.
    fits = [training, *(fold.training for fold in test.results.folds)]
    lacking = [fit for fit in fits if "threshold_negatives" in fit and "threshold" not in fit]
    if test.split == "test" and lacking:
        rate = data.false_positive_rate
        is_relied_on = data.require_positive_class or rate != DEFAULTS["data.false_positive_rate"]
        kind = str if is_relied_on else Note
        shortfall = describe_shortfall(int(lacking[0]["threshold_negatives"]), rate)
        loss = (
            "The saved probe has a threshold, but its folds have none, so no recall_at_fpr."
            if "threshold" in training
            else "There is no threshold, so no recall_at_fpr and no flag."
        )
        yield kind(f"{loss} {shortfall} To use another, set data.false_positive_rate.")


def no_background(test: Evidence) -> Iterator[str]:
    config = test.results.config
    is_monitor = config.data.require_positive_class and len(test.results.classes) == 2
    reads_tokens = registry.probe_entry(config.probe.kind).pools_tokens
    if test.split == "test" and is_monitor and reads_tokens and not config.data.background:
        yield (
            "This monitor has seen no ordinary text, so its scores hold only for texts as short as "
            "the table's. On longer ones it raises more false alarms and ranks worse. Set "
            "data.background to a file of ordinary texts as long as those that it will watch."
        )


def false_alarms(test: Evidence) -> Iterator[str]:
    data, name = test.results.config.data, "false_positive_rate"
    lowest, _ = test.scores.intervals.get(name, (0, 1))
    if data.background and lowest > data.false_positive_rate:
        yield (
            f"The threshold flags {test.scores.metrics[name]:.0%} of the test's own negatives, "
            f"though it was set for {100 * data.false_positive_rate:g}% of the background. If the "
            "monitor will meet texts like them, add some to data.background."
        )


def unknown_words(test: Evidence) -> Iterator[str]:
    counts = test.results.counts
    # A word list, or a cross-validated table, is read as a whole.
    whole = [name for name in ("list", "table") if f"{name}_words" in counts]
    for read in (whole or ["test", "train"]) if test.split == "test" else [test.split]:
        unknown = counts.get(f"{read}_unknown_words", 0) / max(counts.get(f"{read}_words", 0), 1)
        if unknown > MANY_UNKNOWN:
            words = "training words" if read == "train" else "words"
            which = f"{unknown:.0%} of the {words}"
            yield f"The model does not know {which}, and cannot tell them apart."
            return


def skipped_or_replaced(test: Evidence) -> Iterator[str]:
    counts, folds = test.results.counts, len(test.results.folds) or 1
    lost = describe_lost(counts, test.results.other_tests, test.expected_counts, folds)
    if lost and test.split == "test":
        yield lost


def test_in_training(test: Evidence) -> Iterator[str]:
    if test.leak.copies > MUCH_REPEATED:
        yield (
            f"{test.leak.copies:.0%} of the test data also occurs in training, so memory alone "
            "earns part of the score."
        )


def near_duplicates(test: Evidence) -> Iterator[str]:
    unseen = test.split.replace(TRANSFER, UNSEEN, 1)
    if unseen != test.split and (scores := test.results.other_tests.get(unseen)):
        name, counts = test.headline.name, test.results.counts
        rows, whole = counts[f"{unseen}_examples"], counts[f"{test.split}_examples"]
        if name in scores.intervals and 1 - rows / whole > MUCH_REPEATED:
            yield (
                f"{1 - rows / whole:.0%} of the rows share a group with training, and memory of "
                f"those can raise or reverse the score. On the other {rows:,}, the "
                f"{written(name)} is {with_interval(scores.metrics[name], *scores.interval(name))}."
            )
    elif test.leak.near_duplicates > MANY_NEAR_DUPLICATES:
        advice = " Name a column that such rows share as data.group_column."
        data = test.results.config.data
        if data.source_column or (data.group_column and unseen != test.split):
            advice = ""  # No group keeps rows of two sources or files together.
        yield (
            f"{test.leak.near_duplicates:.0%} of the test rows have a near duplicate in training, "
            f"such as {test.leak.example}. That can raise or lower the score.{advice}"
        )


def unmarked_punctuation(test: Evidence) -> Iterator[str]:
    if count := test.results.counts.get(f"{test.split}_unmarked_punctuation"):
        yield (
            f"No word of the test set has the UPOS tag PUNCT, so its {count:,} punctuation marks "
            "are scored as words. Published uuas and root_accuracy leave them out: tag them PUNCT."
        )


def describe_lost(
    counts: Mapping[str, int], other_splits: Iterable[str], expected: Sequence[str], folds: int = 1
) -> str:
    """Empty if nothing was, and a `Note` unless the labelled data lost a large share."""
    splits = ("train", "dev", "test", "list", "table", *MONITOR_SPLITS, *other_splits)
    ordinary = {f"{split}_{unit}" for split in splits for unit in (*SIZES, *expected)}
    ordinary |= {name for name in counts if "_copies_of_" in name}  # They have notes of their own.
    lost = {name: count for name, count in counts.items() if count and name not in ordinary}
    if not lost:
        return ""
    listed = "; ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in lost.items())
    message = f"Skipped or replaced: {listed}."
    if any(name.endswith("shared_subword_words") for name in lost):
        message += " A shared subword is one token that covers two words, and stands for both."
    if any(name.startswith("skipped_") for name in lost):  # Whole heads are missing from the mean.
        return message
    if "chats_with_dropped_reasoning" in lost:  # It may be what decides the label.
        return f"{message} The chat template leaves out the reasoning of earlier turns."
    # Which file a dropped row came from is not known, so it counts against the smallest.
    examples = {split: counts.get(f"{split}_examples", 0) for split in splits}
    files = [size for split, size in examples.items() if size and split.startswith(TRANSFER)]
    rows = min([sum(examples[split] for split in SPLITS) / folds, *files])
    dropped = sum(count for name, count in lost.items() if name in DROPPED_ROWS)
    shares = [dropped / (rows + dropped)] if rows else []
    for split, cause in product(splits, SPOILED):
        unit = "words" if cause.endswith("_words") else "examples"
        size = counts.get(f"{split}_{unit}") or counts.get(f"{split}_words")
        shares += [lost.get(f"{split}_{cause}", 0) / size] if size else []
    return message if max(shares, default=0) > MUCH_LOST else Note(message)


def unknown_architecture(test: Evidence) -> Iterator[str]:
    if test.split == "test":
        yield from test.results.provenance.model_cautions


def not_converged(test: Evidence) -> Iterator[str]:
    if "unconverged" in test.flags:
        epochs = test.results.config.trainer.max_epochs
        yield (
            f"The probe was still improving at epoch {epochs}, so the score may be too low. "
            "Raise trainer.max_epochs."
        )
    if "unsolved" in test.flags:
        yield "The solver stopped short of its optimum. Try a larger probe.penalty."


def best_after_one_epoch(test: Evidence) -> Iterator[str]:
    if "overshot" in test.flags:
        config = test.results.config
        is_tree = registry.task_entry(config.task).is_structural
        has_exact = config.probe.kind == "linear" and not is_tree
        advice = "Set probe.solver=exact." if has_exact else "Lower trainer.lr."
        yield (
            "The probe was at its best after one epoch, with a dev loss far above a trivial "
            f"guess's, so it overfits at once and the score may be too low. {advice}"
        )


def not_above_control(test: Evidence) -> Iterator[str]:
    if test.split != "test":
        return
    for name, intervention in interventions_in(test.results).items():
        effect = test.results.interventions[name]
        if effect.verdict == "reversed":
            yield intervention.finding(effect)
        elif effect.verdict != "used":
            yield (
                f'By {intervention.doing}, the verdict is "{effect.verdict}", so this run does not '
                f"show that the model uses the label. {effect.reason}"
            )


def label_not_erased(test: Evidence) -> Iterator[str]:
    erase = test.results.interventions.get("erase")
    if test.split == "test" and erase and is_still_read(erase):
        yield (
            f"After erasing, a fresh linear probe still gets {written(erase['fresh_metric'])} "
            f"{erase['fresh_score']:.3f}, where a constant gets {erase['fresh_constant']:.3f}. The "
            "damage may understate how much the model relies on the label."
        )
