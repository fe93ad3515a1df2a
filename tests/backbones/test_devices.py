"""Precision does not depend on the processor."""

import torch

from backbones import devices


def test_auto_is_float32_even_on_a_cpu_with_bfloat16(monkeypatch):
    monkeypatch.setattr(devices, "has_native_bfloat16", lambda _: True)
    assert devices.precision_of("auto", torch.device("cpu")) == "float32"
    assert devices.precision_of("auto", torch.device("cuda")) == "bfloat16"
    assert devices.precision_of("bfloat16", torch.device("cpu")) == "bfloat16"
