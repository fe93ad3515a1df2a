"""Going on in a folder that the demonstration filled before it had a twin."""

from dataclasses import replace
from pathlib import Path

from lightprobe.config.cells import Experiment
from lightprobe.core.errors import UserError
from lightprobe.results.store import CELLS, RESULTS, load_results


def as_begun(experiment: Experiment) -> Experiment:
    """Without the twin, if no result in its folder has one: those would all run again."""
    if not experiment.adds_twin:
        return experiment
    chosen = experiment.configs[0].output
    # A single run that names no folder just gets a new one.
    usual = [f"runs/{experiment.name}{end}" for end in ("", "-study") if experiment.axes]
    pattern = f"{CELLS}/*/{RESULTS}" if experiment.axes else RESULTS
    paths = [
        x for own in ([chosen] if chosen else usual) for x in Path(own).expanduser().glob(pattern)
    ]
    try:
        if not paths or any(load_results(path)["config"]["controls"] for path in paths):
            return experiment
    except UserError:  # The run itself will name what is damaged.
        return experiment
    return replace(experiment, configs=[replace(own, controls=[]) for own in experiment.configs])
