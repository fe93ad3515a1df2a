"""A probe of your own: one gated hidden layer. It serves any task.

lightprobe train --config pos_lstm plugins=examples/gated_probe.py probe.kind=gated probe.hidden=32
"""

from torch import nn

from lightprobe import register_probe


def gated(inputs: int, outputs: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 2 * hidden), nn.GLU(), nn.Linear(hidden, outputs))


register_probe("gated", gated)
