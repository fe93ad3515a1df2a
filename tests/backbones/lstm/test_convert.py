"""Pickled models: refused by the backbone, and converted only on request."""

import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn

from backbones.lstm.backbone import LstmBackbone
from backbones.lstm.convert import GULORDAVA_MODEL, convert_lstm
from backbones.text import Text
from lightprobe.cli import main
from lightprobe_core.errors import UserError

VOCABULARY = "a\n<eos>\nb\n<unk>\n"


class RNNModel(nn.Module):
    __module__ = "model"

    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.2)
        self.encoder = nn.Embedding(4, 3)
        self.rnn = nn.LSTM(3, 3, 2, dropout=0.2)
        self.decoder = nn.Linear(3, 4)


class Trap:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def save_whole_model(path, zipped=False):
    """Pickle a model whose class cannot be imported afterwards, as in the published file."""
    model, module = RNNModel().eval(), ModuleType("model")
    module.RNNModel = RNNModel
    path.parent.mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "model", module)
        torch.save(model, path, _use_new_zipfile_serialization=zipped)
    path.with_name("vocab.txt").write_text(VOCABULARY)
    return model


def assert_same_states(name, model):
    [found] = LstmBackbone(name).encode([Text.from_words("bab")], [2], torch.device("cpu"))
    expected, _ = model.rnn(model.encoder(torch.tensor([2, 0, 2])))
    torch.testing.assert_close(found.vectors[2], expected)


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.parametrize("zipped", [False, True])
def test_a_whole_model_is_refused_until_it_is_converted(tmp_path, zipped):
    source, out = tmp_path / "whole.pt", tmp_path / "converted"
    model = save_whole_model(source, zipped)
    with pytest.raises(UserError, match=r"lightprobe convert .*whole\.pt --out"):
        assert_same_states(str(source), model)
    assert main(["convert", str(source), "--out", str(out)]) == 0
    saved = torch.load(out / "model.pt", weights_only=True)
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)
    assert_same_states(str(out), model)


def test_gulordava_by_name_from_the_data_folder(tmp_path, monkeypatch):
    model = save_whole_model(tmp_path / "models/gulordava" / GULORDAVA_MODEL, zipped=True)
    (tmp_path / "corpus/gulordava").mkdir(parents=True)
    (tmp_path / "models/gulordava/vocab.txt").rename(tmp_path / "corpus/gulordava/vocab.txt")
    monkeypatch.setenv("LIGHTPROBE_DATA", str(tmp_path))
    monkeypatch.setattr("pooch.retrieve", lambda *_, **__: pytest.fail("tried to download"))
    assert [main(["convert", "gulordava"]) for _ in range(2)] == [0, 0]
    assert_same_states("gulordava", model)


@pytest.mark.parametrize("zipped", [False, True])
def test_code_in_a_checkpoint_never_runs(tmp_path, zipped):
    source, marker = tmp_path / "trap.pt", tmp_path / "marker"
    torch.save({"encoder.weight": Trap(marker)}, source, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match=r"could run code.*lightprobe convert"):
        LstmBackbone(str(source)).resolve_layer(-1)
    with pytest.raises(UserError, match="not on the allow-list"):
        convert_lstm(source, None, tmp_path / "out")
    assert not marker.exists()
    assert not (tmp_path / "out").exists()
    torch.load(source, weights_only=False)  # The trap does work.
    assert marker.exists()


def test_mistakes_exit_with_status_2(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = save_whole_model(tmp_path / "whole.pt", zipped=True)
    torch.save(model.state_dict(), "plain.pt")
    Path("empty.pt").touch()
    for command, message in {
        "whole.pt": "needs --out",
        "whole.pt --out .": "not an empty folder",
        "whole.pt --out new --vocab absent": "no vocabulary at absent",
        "plain.pt --out new": "needs no converting",
        "empty.pt --out new": "Cannot convert empty.pt",
        "absent.pt --out new": "not a file",
    }.items():
        assert main(["convert", *command.split()]) == 2
        assert message in " ".join(capsys.readouterr().err.split())
    assert not Path("new").exists()
