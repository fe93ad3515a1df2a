"""A score of your own: how much worse a probe does on the test set than on its training data.

lightprobe train --config pos_lstm plugins=examples/overfit_score.py "scores=[overfit]"
"""

from collections.abc import Iterator

from lightprobe import Evidence, Fit, Metric, Outcome, Score, register_score, register_warning


class Overfit(Score):
    description = "the gap between the test loss and the training loss"
    metrics = (Metric("loss_gap", "loss gap", lower_is_better=True),)

    def measure(self, fit: Fit) -> Iterator[Outcome]:
        train = fit.bank.measure(fit.data.block(0, fit.data.train_size)).mean
        test = fit.bank.measure(fit.data.test_loss_batches()).mean
        for gap in (test - train).tolist():
            yield Outcome({"loss_gap": gap})


def memorises(test: Evidence) -> Iterator[str]:
    if (gap := test.scores["metrics"].get("loss_gap", 0)) > 0.1:
        yield f"The test loss is {gap:.2f} above the training loss."


register_score("overfit", Overfit)
register_warning("memorises", memorises)
