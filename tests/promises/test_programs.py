"""What the docs of a release showed keeps working.

`programs/` holds their Python examples, plugins, commands and config keys. It may grow. Change a
line there only together with an upgrade step in CHANGELOG.md.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic import REPOSITORY

import lightprobe
from lightprobe.cli import build_parser
from lightprobe.config.cells import load_experiment
from lightprobe.config.schema import FIELDS

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.parametrize("command", (PROGRAMS / "commands.txt").read_text().splitlines())
def test_a_released_command_is_accepted(command, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    arguments, overrides = build_parser().parse_known_args(shlex.split(command, comments=True)[1:])
    if hasattr(arguments, "config"):
        assert load_experiment(arguments.config, overrides).configs
    else:
        assert overrides == []


def test_every_released_key_is_still_a_key():
    assert set((PROGRAMS / "keys.txt").read_text().split()) <= set(FIELDS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_released_python_examples_run(tmp_path, monkeypatch, tiny_models):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    page = (PROGRAMS / "python.md").read_text()
    page = page.replace("distilbert/distilgpt2", tiny_models["gpt2"])
    page = page.replace("datamodules/sample", str(REPOSITORY / "datamodules/sample"))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(block, names)
    assert names["frame"]["accuracy"].min() > 0.7
    assert names["done"].best["metrics"]["auroc"] > 0.6
    assert names["results"]["metrics"]["accuracy"] > 0.8
    assert names["online_code_of"](names["portions"]).compression > 1


@pytest.mark.slow
def test_the_released_plugins_run_together(tmp_path):
    plugins = ",".join(str(path) for path in sorted(PROGRAMS.glob("*.py")))
    overrides = (
        "data.name=sample task=head_side backbone.kind=suffix backbone.name=suffixes "
        "probe.kind=gated scores=[overfit] trainer.max_epochs=2 wandb.mode=disabled output=out"
    )
    (tmp_path / "plugins.yaml").write_text(f"plugins: [{plugins}]\n")
    command = [sys.executable, "-m", "lightprobe", "train", "--config", "plugins.yaml"]
    subprocess.run([*command, *overrides.split()], cwd=tmp_path, check=True)
    metrics = lightprobe.load_results(tmp_path / "out")["metrics"]
    assert metrics["accuracy"] > 0.6
    assert "loss_gap" in metrics
