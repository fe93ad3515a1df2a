import importlib
import os
import sys
import time
from functools import partial

import pytest
from torch import nn

from lightprobe.config.plugins import code_digest, load_plugins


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


def test_an_edited_import_is_run_anew_and_no_bytecode_is_deleted(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    (plugin := tmp_path / "plugin.py").write_text("def later():\n    import late_size\n")
    (late := tmp_path / "late_size.py").write_text("SIZE = 1")
    load_plugins([str(plugin)])
    assert importlib.import_module("late_size").SIZE == 1
    time.sleep(0.02)  # File systems tell the time in ticks.
    late.write_text("SIZE = 2")
    load_plugins([str(plugin)])
    assert list(tmp_path.rglob("late_size*.pyc"))
    assert importlib.import_module("late_size").SIZE == 2
    del sys.modules["late_size"]


def test_a_plugin_that_failed_is_run_again(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text("1 / 0")
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            load_plugins([str(plugin)])
