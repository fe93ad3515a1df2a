"""Logistic and ridge regression at their optimum, with the penalty chosen on dev."""

import probes
from lightprobe.config.schema import Config
from lightprobe.solvers.linear import LinearSolver


class Exact(LinearSolver):
    description = (
        "logistic or ridge regressions, solved to their optimum with the L2 penalty "
        "({probe.penalty}) that had the best dev loss"
    )
    keys = ("probe.penalty",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        given = config.probe.penalty
        penalties = None if given == "auto" else given if isinstance(given, list) else [given]
        self.callback = probes.ExactFit(penalties)
