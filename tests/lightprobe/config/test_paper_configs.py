"""Every full-scale config of the papers is planned on some real data, with stand-in models."""

from pathlib import Path

import pytest
import yaml
from synthetic import REPOSITORY

from lightprobe.cli import main

CELLS = {
    "dibs": 10,
    "spelling_japanese": 9,
    "spelling_prompts": 4,
    "spelling_subwords": 33,
    "spelling_words": 18,
}
LAYOUTS = {"rinna": "rinna", "gpt2": "gpt2", "Llama": "llama", "Swallow": "llama"}
LAYOUTS |= {name: name for name in ("xlnet", "bert", "t5", "canine")}


def test_no_full_scale_config_is_left_out():
    names = {path.stem for path in (REPOSITORY / "configs" / "papers").glob("*.yaml")}
    assert {name for name in names if not name.endswith("_cpu")} == CELLS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", CELLS)
def test_a_dry_run_plans_every_cell(name, real_data, tiny_models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = yaml.safe_load((REPOSITORY / "configs" / "papers" / f"{name}.yaml").read_text())
    for number, backbone in enumerate(config["grid"]["backbone"]):
        stand_in = Path(f"stand-in-{number}")  # A name of its own keeps it a cell of its own.
        if backbone.get("kind") == "static":
            stand_in.write_text("".join(f"{'ab' * n} {n} 1\n" for n in range(1, 40)))
        elif backbone.get("kind") == "lstm":
            write_lstm(stand_in)
        else:
            layout = next(name for part, name in LAYOUTS.items() if part in backbone["name"])
            stand_in.symlink_to(tiny_models[layout])
        backbone["name"] = str(stand_in)
    Path("config.yaml").write_text(yaml.safe_dump(config))
    assert main(["train", "--config", "config.yaml", "--dry-run", "data.limit=200"]) == 0
    assert f"Cells: {CELLS[name]}, of which 0 finished" in capsys.readouterr().out


def write_lstm(folder):
    import torch

    folder.mkdir()
    parts = {"encoder": torch.nn.Embedding(3, 4), "rnn": torch.nn.LSTM(4, 4, 2)}
    torch.save(torch.nn.ModuleDict(parts).state_dict(), folder / "model.pt")
    (folder / "vocab.txt").write_text("<unk>\n<eos>\nthe\n")
