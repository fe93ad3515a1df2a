"""Fits that ended too early, or went wrong from the start."""

from collections.abc import Iterator

from lightprobe import registry
from lightprobe.results.cautions import Evidence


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
    training, config = test.results["training"], test.results["config"]
    name = test.headline.name
    is_perfect = name in ("accuracy", "auroc") and test.scores["metrics"][name] == 1
    is_early = training.get("best_epoch", 2) < 1.5 < training["epochs"]
    if test.split == "test" and is_early and not is_perfect:
        is_tree = registry.task_entry(config["task"]).is_structural
        has_exact = config["probe"]["kind"] == "linear" and not is_tree
        advice = "Set probe.solver=exact." if has_exact else "Lower trainer.lr."
        yield (
            "The probe was at its best after one epoch, so it overfits at once and the score may "
            f"be too low. {advice}"
        )
