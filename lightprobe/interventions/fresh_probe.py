"""A new linear probe on erased vectors, which shows whether the label is gone."""

from statistics import fmean

import torch
from torch import Tensor, nn

from datamodules.splitting import SPLITS
from lightprobe.fitting.fit import Fitter, Probe
from lightprobe.interventions.base import Measured
from lightprobe.interventions.bench import Bench
from probes import ExactFit, Member, feed_forward
from probes.erasure import ROWS_AT_ONCE, Eraser

PENALTY = 1e-3
"""Weak enough to find what is left. A search would take the strongest, and so prove nothing."""


def probe_again(bench: Bench, source: int, eraser: Eraser) -> Measured:
    """Its test accuracy or R2, and that of the best constant. Over quantities, their means."""
    data = bench.data.with_vectors(_erased(bench, source, eraser))
    metric, rival = ("accuracy", "majority") if data.classes else ("r2", "best_constant")
    scores, baselines = [], []
    for head in range(len(data.heads)):
        target = bench.task.probe_target.of_head(head)
        fitter, readout = Fitter(bench.task, target, data), target.readout(data, 0)
        network = feed_forward([data.dim, target.outputs(data)])
        member = Member(nn.Sequential(network, readout) if readout else network, labels=head)
        bank = fitter.bank([member])
        fitter.trainer("fresh probe", [ExactFit([PENALTY])]).fit(bank, datamodule=data)
        [outcome] = fitter.test(bank, [Probe(source=0, head=head)])
        if metric in outcome.metrics:
            scores.append(outcome.metrics[metric])
            baselines += [own.value for own in outcome.baselines if own.name == rival]
    if not scores:  # A constant quantity has no R2.
        return {}
    return {
        "fresh_metric": metric,
        "fresh_score": fmean(scores),
        "fresh_constant": fmean(baselines),
    }


def _erased(bench: Bench, source: int, eraser: Eraser) -> dict[str, Tensor]:
    """By split, [items, dim]. They keep their old scale, so that rounding is not blown up."""
    statistics = bench.data.statistics
    scale = statistics.deviation[source].cpu() if statistics else 1
    matrices = {}
    for split in SPLITS:
        vectors, rows = bench.stored(split, source)
        own, erased = eraser.to(vectors.device), torch.empty(len(rows), vectors.shape[1])
        for part, chunk in zip(erased.split(ROWS_AT_ONCE), rows.split(ROWS_AT_ONCE), strict=True):
            part.copy_((own(vectors[chunk].double()) - own.mean).cpu() / scale)
        matrices[split] = erased
    return matrices
