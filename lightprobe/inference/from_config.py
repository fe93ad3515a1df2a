"""What a run's config means for its probe."""

from collections.abc import Sequence

from datamodules.classes import Labelled
from datamodules.treebanks.annotations import marks_spans
from lightprobe.config.schema import Config
from lightprobe_core.errors import UserError

POSITIVE_OF = {"0": "1", "0.0": "1.0", "false": "true", "no": "yes", "negative": "positive"}
"""The pairs whose names leave no doubt, in lower case."""
THRESHOLD_METRICS = ("recall_at_fpr", "false_positive_rate")


def can_flag(classes: Sequence[str]) -> bool:
    """Two BIO tags mark spans, which are scored whole."""
    return len(classes) == 2 and not marks_spans(classes)


def positive_class(config: Config, classes: Sequence[str]) -> str | None:
    """The one that the config names, or else that the classes' names show."""
    if config.data.positive_class is not None:
        return config.data.positive_class
    if not can_flag(classes):
        return None
    if config.protocol == "paper":
        return max(classes)
    for negative, positive in (classes, classes[::-1]):
        if POSITIVE_OF.get(negative.lower()) == positive.lower():
            return positive
    return None


def has_positive(config: Config, classes: Sequence[str]) -> bool:
    """Whether `classes[1]` is known to be the one to flag."""
    return len(classes) == 2 and classes[1] == positive_class(config, classes)


def put_positive_second(config: Config, data: Labelled) -> None:
    """Call it before `data` is set up. Refuses a run that needs a positive class and has none."""
    is_needed = config.data.require_positive_class or config.headline in THRESHOLD_METRICS
    if (positive := positive_class(config, data.classes)) is not None:
        data.make_positive(positive)
    elif is_needed and can_flag(data.classes):
        raise UserError(describe_unnamed(data.classes))


def describe_unnamed(classes: Sequence[str]) -> str:
    first, second = classes
    return (
        f"The labels do not say whether {first!r} or {second!r} is the class to flag. Train with "
        "data.positive_class set to that one."
    )
