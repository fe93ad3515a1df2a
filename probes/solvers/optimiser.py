"""The optimiser of a bank."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from probes.parts import Member


class BankAdam(torch.optim.Adam):
    """Adam with a group for each member, in which groups that are set alike take one step together.

    A small probe's update costs less than the Python around each group.
    """

    @classmethod
    def of(cls, members: Sequence[Member]) -> Self:
        groups = [
            {
                "params": [p for p in member.network.parameters() if p.requires_grad],
                "lr": member.lr,
                "weight_decay": member.weight_decay,
            }
            for member in members
        ]
        return cls(groups, fused=True)

    def step(self, closure: Any = None) -> Any:
        groups, merged = self.param_groups, dict[tuple[Any, ...], dict[str, Any]]()
        for group in groups:
            settings = tuple(value for key, value in group.items() if key != "params")
            merged.setdefault(settings, group | {"params": []})["params"] += group["params"]
        self.param_groups = list(merged.values())
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups
