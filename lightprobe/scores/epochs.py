"""The test's scores after each epoch, which show what the length of training does to them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightprobe.config.schema import Config
from lightprobe.metrics import HEADLINE, Curve
from lightprobe.outcome import Outcome
from lightprobe.scores.base import Score

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from lightprobe.fitting.fit import Fit


class ScoresByEpoch(Score):
    description = "the test score after each epoch, which did not steer training"
    curves = (
        Curve(
            "epochs",
            "Epochs: test score",
            "epoch",
            "epochs",
            "score",
            HEADLINE,
            is_logarithmic=False,
        ),
    )
    needs_steps = True

    def __init__(self, config: Config) -> None:
        from probes.effort.recorders import EpochRecorder

        super().__init__(config)
        self.recorder = EpochRecorder()

    def callbacks(self) -> list[Callback]:
        return [self.recorder]

    def measure(self, fit: Fit) -> Iterator[Outcome]:
        """After an early stop the last scores repeat, so subtasks and folds can be averaged."""
        name, epochs = fit.headline, self.config.trainer.max_epochs
        for scores in self.recorder.scores:
            points = [
                {"epoch": epoch, **metrics, "reached": int(epoch <= len(scores))}
                | ({"score": metrics[name]} if name in metrics else {})
                for epoch, metrics in enumerate(
                    scores + scores[-1:] * (epochs - len(scores)), start=1
                )
            ]
            yield Outcome(curves={"epochs": points})
