"""Pretraining an LSTM: what it learns, what it reports, and how it resumes."""

import itertools
import json
import random
import signal
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import nn

from backbones.lstm import pretrain
from backbones.lstm.backbone import LstmBackbone
from backbones.lstm.language_model import TrainingWindows, sample_words, sampling_rates
from backbones.lstm.pretrain import PretrainingProgress, pretrain_lstm, spaced_steps
from backbones.lstm.weights import Vocabulary
from backbones.pretrain_settings import LstmSettings
from lightprobe.cli import main
from lightprobe_core.errors import UserError

SETTINGS = LstmSettings(hidden=16, epochs=3, batch_size=4, bptt=8, lr=0.03, samples=8)


def write_texts(folder, train_lines=60, planted=True):
    """Lines such as `a3 b3 c3 .`. Where the pattern is planted, one word gives the next two."""
    generator, texts = random.Random(0), {}
    for split, count in {"train": train_lines, "valid": 30, "test": 21}.items():
        rows = [generator.choices(range(8), k=3) for _ in range(count)]
        rows = [row[:1] * 3 if planted else row for row in rows]
        texts[split] = folder / f"{split}.txt"
        texts[split].write_text("".join("a{} b{} c{}.\n".format(*row) for row in rows))
    return texts


@pytest.fixture
def texts(tmp_path):
    return write_texts(tmp_path)


def train(texts, out, device="cpu", precision="float32", **changes):
    return pretrain_lstm(texts, out, replace(SETTINGS, **changes), device, precision)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.mark.parametrize(
    ("planted", "device", "precision"),
    [
        (True, "cpu", "float32"),
        (False, "cpu", "float32"),
        (True, "cpu", "bfloat16"),
        pytest.param(True, "cuda", "auto", marks=pytest.mark.cuda),
    ],
)
@pytest.mark.slow
def test_a_planted_pattern_is_learnt_and_noise_is_not(tmp_path, planted, device, precision):
    texts = write_texts(tmp_path, 300, planted)
    found = train(texts, tmp_path / "out", device, precision, layers=1, dropout=0.0)["test"]
    # A line is 5 tokens, with one choice among 8, or three. Unigrams alone score 17.4.
    floor = 8 ** ((1 if planted else 3) / 5)
    assert 0.95 * floor < found < 1.4 * floor


@pytest.mark.parametrize("columns", [1, 4])
def test_reported_perplexities_are_those_of_the_saved_weights(texts, tmp_path, columns):
    out = tmp_path / "out"
    reported = train(texts, out, batch_size=columns, epochs=2)
    tokens = (out / "vocab.txt").read_text().split()
    size = len(tokens)
    model = nn.ModuleDict(
        {
            "encoder": nn.Embedding(size, 16),
            "rnn": nn.LSTM(16, 16, 2),
            "decoder": nn.Linear(16, size),
        }
    )
    model.load_state_dict(torch.load(out / "model.pt", weights_only=True))
    for split in ("valid", "test"):
        words = ("<eos> " + texts[split].read_text().replace(".", " . <eos>")).split()
        ids = torch.tensor([tokens.index(word) for word in words])
        pieces = ids[:-1].chunk(columns)
        logits = torch.cat([model.decoder(model.rnn(model.encoder(piece))[0]) for piece in pieces])
        expected = F.cross_entropy(logits, ids[1:]).exp().item()
        assert reported[split] == pytest.approx(expected, rel=1e-5)


def test_the_best_epoch_is_saved_and_not_the_last(texts, tmp_path):
    write_texts(tmp_path, train_lines=200)
    texts["valid"].write_text("c1 b2 a3\n" * 20)  # Gets worse as the pattern is learnt.
    texts["test"] = texts["valid"]
    reported = train(texts, tmp_path / "out", layers=1)
    record = json.loads((tmp_path / "out/pretraining.json").read_text())
    by_epoch = record["valid_perplexity_by_epoch"]
    assert reported["test"] == reported["valid"] == min(by_epoch) < by_epoch[-1]


def stop_at_step(patch, step):
    def stop(self, trainer, *_):
        if trainer.global_step == step:
            signal.raise_signal(signal.SIGTERM)  # Lightning's handler is in place.

    patch.setattr(PretrainingProgress, "on_train_batch_end", stop)


@pytest.mark.parametrize("stop", ["first epoch", "second epoch", "saving"])
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(texts, tmp_path, monkeypatch, capsys, stop):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    expected = train(texts, unbroken)
    with monkeypatch.context() as patch:
        if stop == "saving":
            patch.setattr(pretrain, "write_weights", lambda *_: sys.exit(143))
        else:
            stop_at_step(patch, 2 if stop == "first epoch" else 14)
        with pytest.raises(SystemExit, match="143"):
            train(texts, broken)
    with pytest.raises(UserError, match="run the same command again"):
        LstmBackbone(str(broken)).resolve_layer(-1)
    capsys.readouterr()
    assert train(texts, broken) == expected
    epochs_run = capsys.readouterr().err.count("validation perplexity")
    assert epochs_run == {"first epoch": 3, "second epoch": 2, "saving": 0}[stop]
    assert contents(broken) == contents(unbroken)
    assert contents(broken).keys() == {"model.pt", "vocab.txt", "pretraining.json"}


@pytest.mark.slow
def test_checkpoints_hold_the_weights_of_their_steps_and_change_nothing(
    texts, tmp_path, monkeypatch
):
    plain, kept, seen = tmp_path / "plain", tmp_path / "kept", {}
    settings = replace(SETTINGS, epochs=2)

    def watch(self, trainer, module, *_):
        seen[trainer.global_step] = module.rnn.weight_hh_l0.detach().clone()

    with monkeypatch.context() as patch:
        patch.setattr(PretrainingProgress, "on_train_start", watch)
        patch.setattr(PretrainingProgress, "on_train_batch_end", watch)
        expected = pretrain_lstm(texts, plain, settings, "cpu", "float32")
    with monkeypatch.context() as patch:
        stop_at_step(patch, max(seen) - 2)
        with pytest.raises(SystemExit):
            pretrain_lstm(texts, kept, settings, "cpu", "float32", checkpoints=5)
    with pytest.raises(UserError, match="different --checkpoints"):
        pretrain_lstm(texts, kept, settings)  # It would leave the later ones out.
    assert pretrain_lstm(texts, kept, settings, "cpu", "float32", checkpoints=5) == expected
    assert (kept / "model.pt").read_bytes() == (plain / "model.pt").read_bytes()

    folders = {int(path.name.removeprefix("step-")): path for path in kept.glob("checkpoints/*")}
    assert sorted(folders) == [0, 1, 3, 8, max(seen)]
    for step, folder in folders.items():
        weights = torch.load(folder / "model.pt", weights_only=True)
        assert torch.equal(weights["rnn.weight_hh_l0"], seen[step])
        assert LstmBackbone(str(folder)).token_table().tokens
    assert pretrain_lstm(texts, kept, settings) == expected
    with pytest.raises(UserError, match="different --checkpoints"):
        pretrain_lstm(texts, plain, settings, checkpoints=5)


def test_kept_steps_are_log_spaced_and_as_many_as_asked():
    assert spaced_steps(1000, 5) == [0, 1, 10, 100, 1000]
    assert spaced_steps(1000, 2) == [0, 1000]
    for last, count in itertools.product(range(1, 40), range(2, 45)):
        steps = spaced_steps(last, count)
        assert (steps[0], steps[-1], len({*steps})) == (0, last, min(count, last + 1))


def test_nothing_is_overwritten(texts, tmp_path, monkeypatch):
    out = tmp_path / "out"
    generator = torch.get_rng_state()
    first = train(texts, out)
    assert torch.equal(torch.get_rng_state(), generator)
    before = contents(out)
    monkeypatch.setattr(pretrain, "_train", lambda *_: pytest.fail("trained again"))
    assert train(texts, out) == first
    with pytest.raises(UserError, match="different --batch-size"):
        train(texts, out, batch_size=2)
    with pytest.raises(UserError, match="different --valid"):
        train(texts | {"valid": texts["test"]}, out)
    with pytest.raises(UserError, match="not an empty folder"):
        train(texts, tmp_path)
    with FileLock(tmp_path / "busy/.lock"), pytest.raises(UserError, match="Another process"):
        train(texts, tmp_path / "busy")
    assert contents(out) == before
    (out / "pretraining.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="upgrade lightprobe"):
        train(texts, out)


def test_the_sampled_softmax_has_an_unbiased_denominator():
    torch.manual_seed(0)
    logits, targets = torch.randn(50), torch.tensor([40, 3, 40])
    rates = sampling_rates(torch.linspace(0, 2, 50).softmax(0), samples=10)
    estimates = []
    for _ in range(2000):
        words, log_rates, places = sample_words(rates, targets)
        assert torch.equal(words[places], targets)
        estimates.append((logits[words] - log_rates).exp().sum())
    assert 0.96 < torch.stack(estimates).mean() / logits.exp().sum() < 1.04


@pytest.mark.parametrize("tokens", [2, 9, 17, 18, 100])
def test_training_windows_cover_the_text(tokens):
    stream = torch.arange(tokens)
    vocabulary = Vocabulary(["<eos>", "<unk>", *"abcdefghij", "."])
    windows = TrainingWindows(stream, vocabulary, batch_size=3, bptt=4)
    steps = list(windows)
    assert len(steps) == len(windows)
    assert all(torch.equal(step.targets, step.inputs + 1) for step in steps)
    assert {int(i) for step in steps for i in step.targets.flatten()} >= set(range(2, tokens))


def test_the_command(texts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = "pretrain --train train.txt --valid valid.txt --out lm --hidden 8 --epochs 1"
    assert main(command.split()) == 0
    assert "Perplexity: valid" in capsys.readouterr().out
    assert LstmBackbone("lm").widths == [8, 8, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--train train.txt", "needs --valid"),
        ("--train absent --valid valid.txt", "--train: absent is not a file"),
        ("--train train.txt --valid blank.txt", "blank.txt holds no words"),
        ("--train train.txt --valid valid.txt --min-count 999", "reaches --min-count 999"),
        ("--train train.txt --valid valid.txt --dropout 1", "--dropout is 1.0"),
        ("--train train.txt --valid valid.txt --lr nan", "--lr is nan"),
        ("--train train.txt --valid valid.txt --dim 3", "takes no --dim"),
        ("--train train.txt --valid valid.txt --checkpoints 1", "--checkpoints is 1"),
    ],
)
def test_mistakes_exit_with_status_2(texts, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank.txt").write_text(" \n")
    assert main(["pretrain", "--out", "lm", *options.split()]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "lm").exists()
