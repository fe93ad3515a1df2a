"""Adam at one rate for a fixed number of epochs, as in work that has no dev set."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightprobe.solvers.adam import Adam

if TYPE_CHECKING:
    from probes.solvers.plateau import Courses


class FixedAdam(Adam):
    description = (
        "trained with Adam (Kingma and Ba 2015) in batches of {trainer.batch_size} at a rate of "
        "{trainer.lr} for {trainer.max_epochs} epochs, and the last weights were scored"
    )
    keys = tuple(key for key in Adam.keys if key != "trainer.patience")
    needs_dev = False

    def _steering(self) -> Courses:
        from probes.solvers.plateau import Courses

        return Courses()
