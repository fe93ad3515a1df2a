"""Fits that ended too early, or went wrong from the start."""

from collections.abc import Iterator

from lightprobe.config import registry
from lightprobe.views.warnings.evidence import Evidence


def not_converged(test: Evidence) -> Iterator[str]:
    if "unconverged" in test.flags:
        epochs = test.results["config"]["trainer"]["max_epochs"]
        yield (
            f"The probe was still improving at epoch {epochs}, so the score may be too low. "
            "Raise trainer.max_epochs."
        )
    if "unsolved" in test.flags:
        yield "The solver stopped short of its optimum. Try a larger probe.penalty."


def best_after_one_epoch(test: Evidence) -> Iterator[str]:
    if "overshot" in test.flags:
        config = test.results["config"]
        is_tree = registry.task_entry(config["task"]).is_structural
        has_exact = config["probe"]["kind"] == "linear" and not is_tree
        advice = "Set probe.solver=exact." if has_exact else "Lower trainer.lr."
        yield (
            "The probe was at its best after one epoch, with a dev loss far above a trivial "
            f"guess's, so it overfits at once and the score may be too low. {advice}"
        )
