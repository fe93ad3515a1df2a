"""`backbone.dtype=auto` is decided when a study is planned."""

import json
import shutil

import pytest
import torch

import lightprobe
from lightprobe.config.cells import load_experiment
from lightprobe.running.plan import make_plan

SLURM = "cluster.slurm={queue: gpu}"


@pytest.fixture
def settings(tiny_models, tmp_path, monkeypatch):
    """Of a run on a bfloat16 checkpoint."""
    monkeypatch.chdir(tmp_path)
    path = shutil.copytree(tiny_models["llama"], tmp_path / "llama") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "bfloat16"}))
    return ["data.name=sample", "data.limit=20", "backbone.name=llama", "probe.solver=exact"]


@pytest.mark.parametrize(
    ("has_gpu", "overrides", "dtype"),
    [
        (False, [], "float32"),
        (True, [], "bfloat16"),
        (True, ["trainer.accelerator=cpu"], "float32"),
        (True, [SLURM], "float32"),
        (False, [SLURM, "trainer.accelerator=cuda"], "bfloat16"),
    ],
)
def test_a_cell_is_that_of_the_dtype_it_runs_in(settings, monkeypatch, has_gpu, overrides, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    [auto], [named] = (
        make_plan(load_experiment({}, [*settings, *overrides, *more])).cells
        for more in ([], [f"backbone.dtype={dtype}"])
    )
    assert auto.config.backbone.dtype == dtype
    assert auto.id == named.id


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", "float32"), pytest.param("cuda", "bfloat16", marks=pytest.mark.cuda)],
)
def test_the_result_names_it(settings, device, dtype):
    [result] = lightprobe.run({}, [*settings, f"trainer.accelerator={device}"]).results
    assert (
        result["config"]["backbone"]["dtype"] == result["provenance"]["backbone"]["dtype"] == dtype
    )
