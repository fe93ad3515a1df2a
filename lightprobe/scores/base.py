"""What a score is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from lightprobe.config.schema import Config
from lightprobe.metrics import Curve, Metric
from lightprobe.outcome import Outcome

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from lightprobe.fitting.fit import Fit


class Score(ABC):
    """Subclass this for numbers about a probe, beyond those of its test.

    One is made for each bank. `callbacks()` may return Lightning callbacks, to record training.
    """

    description = ""
    """For a report's methods paragraph. It completes "We also measured ..."."""
    metrics: Sequence[Metric] = ()
    curves: Sequence[Curve] = ()
    """With `metrics`, it declares all that `measure` may give."""
    needs_classes = False
    needs_steps = False
    """Whether it watches or changes the steps of training, which only Adam takes."""
    needs_portions = False
    """Whether a fresh probe must be fitted to each portion of the training data."""
    needs_embeddings = False
    """Whether layer 0 must be at hand beside the probed layer."""
    needs_words = False
    """Whether the cache must keep a table's words, and not only each row's pooled vector."""
    measures_effort = False
    """Whether it is a score of effort, which a table under `sound` takes from its first fold."""
    further_fits = 0
    """How many fits `measure` runs, for the progress bar."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse a config under which it would mean nothing."""

    def callbacks(self) -> list[Callback]:
        """These record the fit to all the training data."""
        return []

    @abstractmethod
    def measure(self, fit: Fit) -> Iterable[Outcome]:
        """One outcome for each member of the bank, controls included."""
