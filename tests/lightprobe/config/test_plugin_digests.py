import importlib
import os
import time
from functools import partial

from torch import nn

from lightprobe.config.plugins import code_digest


def network(inputs, outputs, width, activation):
    return nn.Sequential(nn.Linear(inputs, width), activation(), nn.Linear(width, outputs))


def test_a_partial_is_known_by_its_function_and_its_arguments():
    same = [code_digest(partial(network, width=2, activation=nn.ReLU)) for _ in range(2)]
    others = [
        partial(network, width=200, activation=nn.ReLU),
        partial(network, width=2, activation=nn.Tanh),
        partial(dict, width=2, activation=nn.ReLU),
    ]
    assert len({*same, *map(code_digest, others)}) == 4


def test_a_file_dated_in_the_future_has_one_digest(tmp_path, monkeypatch):
    (path := tmp_path / "from_tomorrow.py").write_text("def made(): ...\n")
    os.utime(path, (time.time() + 86_400,) * 2)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    made = importlib.import_module("from_tomorrow").made
    assert code_digest(made) == code_digest(made)
