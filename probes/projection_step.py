"""The gradient of a single distance probe on a CPU, without autograd.

It is the smallest fit there is, and building its graph would take a sixth of each step. The
arithmetic is autograd's, in its order, so the numbers are the same to the bit.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from probes.distance_kernel import errors_of_arrays
from probes.parts import Batch, Losses
from probes.products import is_plain, product
from probes.structural import DistanceProbe

REPLACED = frozenset({"outputs", "losses", "batch_losses"})


def is_lone_projection(bank: Any, batch: Batch) -> bool:
    """Whether nothing but `projection` and the probe's own loss stand between batch and loss."""
    if not (is_plain(bank, DistanceProbe) and len(bank.members) == len(bank.active) == 1):
        return False
    network = bank.members[0].network
    if not (is_plain(network, nn.Sequential) and len(network) == 1):
        return False
    [layer] = network
    return (
        is_plain(layer, nn.Linear)
        and REPLACED.isdisjoint(vars(bank))
        and layer.bias is None
        and (weight := layer.weight).is_cpu
        and weight.requires_grad
        and weight.is_contiguous()  # Fused Adam needs the gradient laid out as the weight is.
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
        and not batch["features"].requires_grad
        and all(x.dtype == torch.float32 for x in (weight, batch["features"], *batch["distances"]))
        and not (torch.is_autocast_enabled("cpu") or torch.is_anomaly_enabled())
    )


def projection_step(bank: Any, batch: Batch) -> Tensor:
    """`training_step`, and the `backward` of its loss. On small arrays, numpy is the quicker."""
    [member] = bank.members
    weight, inputs = member.network[0].weight, member.read(batch["features"])
    points = product(inputs, weight.detach()).numpy()[None]
    total, gradient = errors_of_arrays(points, batch["distances"], batch["lengths"], True)
    sentences = np.array(batch["lengths"].shape, np.float32)
    gradient *= 1 / sentences
    weight.grad = product(torch.from_numpy(gradient[0].T), inputs.mT)
    bank._train_parts.append(Losses(torch.from_numpy(total), torch.from_numpy(sentences)))
    return torch.from_numpy((total / sentences).squeeze())
