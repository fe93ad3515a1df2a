"""The optimiser of a bank."""

from collections import defaultdict
from operator import itemgetter
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_settings = itemgetter("lr", "betas", "weight_decay", "eps", "maximize")
_moments = itemgetter("exp_avg", "exp_avg_sq", "step")


class BankAdam(torch.optim.Adam):
    """Adam with a group for each member, in which groups that are set alike take one step together.

    A small probe's update costs less than the Python around each group.
    """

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

    @property
    def has_step_hooks(self) -> bool:
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)

    def step_directly(self) -> None:
        """`step`, but on a CPU by calling torch's fused kernel, once torch has made the state."""
        alike: defaultdict[tuple[Any, ...], list[Any]] = defaultdict(list)
        plain = not self.has_step_hooks
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            alike[_settings(group)] += weights
            variant = group["amsgrad"] or group["decoupled_weight_decay"] or not group["fused"]
            plain &= not variant and all(w.is_cpu and self.state.get(w) for w in weights)
        if not plain:
            self.step()
            return
        for settings, weights in alike.items():
            if weights:
                self._update(weights, *settings)

    @torch.no_grad()
    def _update(
        self, weights: list[Any], lr: float, betas: Any, decay: float, eps: float, maximize: bool
    ) -> None:
        means, squares, steps = zip(*(_moments(self.state[w]) for w in weights), strict=True)
        for step in steps:
            step.numpy()[()] += 1  # torch takes several times as long to add to one number.
        torch._fused_adam_(
            *(weights, [weight.grad for weight in weights], means, squares, [], steps),
            lr=lr,
            beta1=betas[0],
            beta2=betas[1],
            weight_decay=decay,
            eps=eps,
            amsgrad=False,
            maximize=maximize,
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        # torch wraps this loop in profiler and compiler guards that cost many times the loop.
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
