"""From the outcomes of a cell's probes to the content of `results.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import stdev
from typing import Any

import numpy as np

from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError
from lightprobe.outcome import Baseline, Outcome
from lightprobe.results.cautions import warnings_for
from lightprobe.results.cell_run import CellRun
from lightprobe.results.definitions import Definitions
from lightprobe.results.merging import merge
from lightprobe.tasks.base import AnyTask
from probes.metrics.bootstrap import interval, paired_difference


def assemble_results(
    config: Config, task: AnyTask, run: CellRun, provenance: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The results, and the bootstrap's resamples of each metric."""
    defined, target = Definitions.registered(config.task, config.scores), task.probe_target
    folds = {
        name: [_of_fold(task, heads, defined) for heads in own]
        for name, own in run.outcomes.items()
    }
    merged = {name: merge(own, defined) for name, own in folds.items()}
    if any("diverged" in outcome.flags for outcome in merged.values()):
        raise UserError(
            f"Training diverged: a loss is not finite. Lower trainer.lr from {config.trainer.lr:g}."
        )
    real, headline = merged.pop(None), target.headline
    if headline not in real.metrics:
        raise UserError(f"The test split has nothing to score {headline} on.")
    if "word_type" in merged and headline == "accuracy":
        control = merged["word_type"]
        real = replace(
            real,
            metrics=real.metrics
            | {"selectivity": real.metrics[headline] - control.metrics[headline]},
            resampled=real.resampled
            | {"selectivity": real.resampled[headline] - control.resampled[headline]},
        )
    results: dict[str, Any] = {
        "config": asdict(config),
        "provenance": provenance,
        "headline": headline,
        **_scores(real),
        "spread": _spread(folds[None]),
        "counts": dict(sorted(run.counts.items())),
        "training": real.training,
        "controls": {
            str(name): _against(real, control, headline) | {"curves": control.curves}
            for name, control in merged.items()
        },
        "other_tests": {
            split: _scores(test)
            | {
                "controls": {
                    str(name): _against(test, control.other_tests[split], headline)
                    for name, control in merged.items()
                }
            }
            for split, test in real.other_tests.items()
        },
        "heads": _by_head(run.outcomes[None], defined),
        "folds": [_scores(fold) for fold in folds[None]] if len(folds[None]) > 1 else [],
        "curves": real.curves,
        "notes": list(task.notes),
    }
    results["definitions"] = defined.to_store(results, target.loss_unit)
    results["warnings"] = warnings_for(results, real.flags, run.repeated, task.expected_counts)
    return results, real.resampled


def _of_fold(task: AnyTask, heads: Mapping[str, Outcome], defined: Definitions) -> Outcome:
    outcome, headline = merge([*heads.values()], defined, of_heads=True), task.probe_target.headline
    for group, chosen in task.probe_target.head_groups(list(heads)).items():
        if chosen:
            part, name = merge([heads[head] for head in chosen], defined), f"{headline}_{group}"
            outcome.metrics[name] = part.metrics[headline]
            outcome.resampled[name] = part.resampled[headline]
            outcome.baselines += [
                Baseline(f"{baseline.name}_{group}", name, baseline.value)
                for baseline in part.baselines
                if baseline.metric == headline
            ]
    return outcome


def _scores(outcome: Outcome) -> dict[str, Any]:
    baselines_of: dict[str, list[str]] = {}
    for baseline in outcome.baselines:
        baselines_of.setdefault(baseline.metric, []).append(baseline.name)
    return {
        "metrics": outcome.metrics,
        "intervals": {name: interval(values) for name, values in outcome.resampled.items()},
        "baselines": {baseline.name: baseline.value for baseline in outcome.baselines},
        "baselines_of": baselines_of,
        "lower_bounds": outcome.lower_bounds,
    }


def _spread(folds: Sequence[Outcome]) -> dict[str, float]:
    """The standard deviation over folds."""
    shared = [name for name in folds[0].metrics if all(name in fold.metrics for fold in folds)]
    return {name: stdev(fold.metrics[name] for fold in folds) for name in shared if len(folds) > 1}


def _against(real: Outcome, control: Outcome, metric: str) -> dict[str, Any]:
    """A control's scores, and the paired difference of the real probe from it."""
    difference = None
    if metric in real.resampled:
        value = real.metrics[metric] - control.metrics[metric]
        paired = paired_difference(value, real.resampled[metric], control.resampled[metric])
        difference = paired._asdict()
    return _scores(control) | {"difference": difference}


def _by_head(folds: Sequence[Mapping[str, Outcome]], defined: Definitions) -> dict[str, Any]:
    names = dict.fromkeys(head for fold in folds for head in fold if head)
    return {
        head: _scores(merge([fold[head] for fold in folds if head in fold], defined))
        for head in names
    }
