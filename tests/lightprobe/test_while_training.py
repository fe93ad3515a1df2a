"""The callback logs what a run would find, and the user's training cannot tell."""

import json
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import wandb
from forking import needs_linux
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from wandb_files import offline_runs

import lightprobe
from backbones import UserError
from lightprobe import ProbeCallback
from lightprobe.store.study import Study
from probes import Plateau

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:lightning")]

CONFIG = {
    "data": {"name": "sample", "limit": 12},
    "trainer": {"max_epochs": 1, "min_steps": 3, "save_probe": False},
    "scores": [],
}
ACCURACY = "probe/upos/layer_3/accuracy"


class Tuning(LightningModule):
    """Its steps draw on every global generator, and one block is frozen in evaluation mode."""

    def __init__(self, name):
        super().__init__()
        self.lm = transformers.AutoModelForCausalLM.from_pretrained(name).train()
        self.lm.transformer.h[0].eval().requires_grad_(False)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(128).view(16, 8), 2, shuffle=True)

    def training_step(self, ids):
        return self.lm(ids, labels=ids).loss * (random.random() + np.random.random())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class Witness(Callback):
    """After each batch, all that a probing could have disturbed."""

    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, *_):
        tensors = [
            tensor
            for weight in module.parameters()
            for tensor in (weight, weight.grad)
            if tensor is not None
        ]
        self.seen.append(
            {
                "tensors": [tensor.numpy(force=True).tobytes() for tensor in tensors],
                "modes": [(part.training, "forward" in vars(part)) for part in module.modules()],
                "frozen": [
                    (weight.requires_grad, weight.stride()) for weight in module.parameters()
                ],
                "config": module.lm.config.to_dict(),
                "generators": [random.getstate(), np.random.get_state()[1].tolist()],
                "torch": torch.get_rng_state().tolist(),
                "denormal": (torch.tensor(1e-40) * 1).item(),
                "environment": {
                    name: value for name, value in os.environ.items() if "PYTEST" not in name
                },
                "log level": logging.getLogger("lightning.pytorch").level,
                "metrics": [*trainer.callback_metrics],
            }
        )


@pytest.fixture
def tuned(tiny_models, tmp_path, monkeypatch):
    """Trains for four optimiser steps, and returns the module."""
    name = tiny_models["gpt2"]
    monkeypatch.chdir(tmp_path)
    for key in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(key, "0")  # So that they are taken out again.

    def fit(*callbacks, **options):
        seed_everything(0, verbose=False)
        quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "logger"], False)
        keys = {"accelerator": "cpu", "accumulate_grad_batches": 2, "enable_checkpointing": False}
        module = Tuning(name)
        Trainer(max_epochs=1, callbacks=[*callbacks], **quiet | keys | options).fit(module)
        return module

    return fit


@pytest.fixture(scope="module")
def tokenizer(tiny_models):
    return transformers.AutoTokenizer.from_pretrained(tiny_models["gpt2"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_training_is_the_same_bit_for_bit_and_nothing_is_left(
    tuned, tokenizer, tmp_path, monkeypatch, capsys, caplog, request, device
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    caplog.set_level(logging.INFO, "lightning.pytorch")
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    torch.set_flush_denormal(True)
    alone, watched = Witness(), Witness()
    probing = ProbeCallback(CONFIG, ["controls=[random]"], tokenizer=tokenizer, steps=3)
    tuned(alone, accelerator=device, devices=1)
    module = tuned(probing, watched, logger=CSVLogger("logs"), accelerator=device, devices=1)
    assert watched.seen == alone.seen
    assert len({repr(state["tensors"]) for state in alone.seen}) == 8
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]
    assert "Extracting" not in capsys.readouterr().err

    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv").set_index("step")
    assert logged.index.tolist() == [*probing.history] == [0, 3, 4]
    assert logged["probe/upos/layer_3/log_loss"].nunique() == 3
    keys = {"wandb.mode": "disabled"}
    [after] = lightprobe.run(CONFIG, keys, model=module.lm, tokenizer=tokenizer).results
    for name in ("accuracy", "log_loss"):
        assert logged.loc[4, f"probe/upos/layer_3/{name}"] == pytest.approx(after["metrics"][name])


def test_the_users_wandb_run_gets_the_scores_and_kept_results_are_checkpoints(
    tuned, tokenizer, tmp_path, monkeypatch
):
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    run = logger.experiment
    monkeypatch.setenv("WANDB_SWEEP_ID", "theirs")
    keys = {"output": "kept", "grid.backbone.layer": [3], "wandb.mode": "offline"}
    probing = ProbeCallback(CONFIG, keys, tokenizer=tokenizer, steps=[4, 99])
    tuned(probing, logger=logger)
    assert (wandb.run, os.environ.pop("WANDB_SWEEP_ID")) == (run, "theirs")
    run.log({"still open": 1})
    run.finish()
    [stored] = offline_runs(tmp_path)
    *rows, last = stored["history"]
    expected = [(step, probing.history[step][ACCURACY]) for step in (0, 4)]
    assert [(row["trainer/global_step"], row[ACCURACY]) for row in rows] == expected
    assert last["still open"] == 1
    assert [*Study(Path("kept")).courses[["step", "score"]].itertuples(False, None)] == expected


def test_a_sigterm_during_probing_is_the_users_trainers_to_handle(tuned, tokenizer, monkeypatch):
    class Handlers(Callback):
        def on_fit_start(self, trainer, module):
            self.trainer = trainer

        def on_train_start(self, trainer, module):
            seen.append(signal.getsignal(signal.SIGTERM))

    def terminate(self, trainer, bank):
        seen.append(signal.getsignal(signal.SIGTERM))
        os.kill(os.getpid(), signal.SIGTERM)

    seen, probing = [], ProbeCallback(CONFIG, tokenizer=tokenizer)
    monkeypatch.setattr(Plateau, "on_train_epoch_start", terminate)
    with pytest.raises(SIGTERMException):
        tuned(Handlers(), probing)
    assert seen[0] is seen[1]
    assert ACCURACY in probing.history[0]


def test_a_mistake_stops_training_before_it_starts_and_a_later_fault_only_warns(tuned, tokenizer):
    class Diverge(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.lm.transformer.ln_f.weight.detach().fill_(torch.nan)

    class SecondModel(Callback):
        def on_fit_start(self, trainer, module):
            module.teacher = module.lm.transformer.__class__(module.lm.config)

    with pytest.raises(UserError, match="Did you mean"):
        ProbeCallback(CONFIG, ["tsak=upos"], tokenizer=tokenizer)
    with pytest.raises(UserError, match=r"backbone\.layer: 9 is out of range"):
        tuned(ProbeCallback(CONFIG, ["backbone.layer=9"], tokenizer=tokenizer))
    with pytest.raises(UserError, match=r"holds lm, teacher\. Name one in submodule"):
        tuned(SecondModel(), ProbeCallback(CONFIG, tokenizer=tokenizer))
    probing = ProbeCallback(CONFIG, tokenizer=tokenizer, submodule="lm")
    with pytest.warns(UserWarning, match="Probing failed at step 4: .*NaN"):
        tuned(SecondModel(), Diverge(), probing)
    assert [*probing.history] == [0]


@needs_linux
def test_under_ddp_only_rank_zero_probes_and_the_ranks_stay_in_step(tuned, tokenizer, monkeypatch):
    class Tell(Callback):
        def on_train_end(self, trainer, module):
            weights = float(module.lm.transformer.ln_f.weight.sum())
            told = json.dumps([[*probing.history], weights])
            Path(f"rank-{trainer.global_rank}.json").write_text(told)

    def fit():
        warnings.simplefilter("ignore")
        strategy = DDPStrategy(start_method="fork", timeout=pd.Timedelta(seconds=60))
        tuned(probing, Tell(), devices=2, strategy=strategy)

    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    probing = ProbeCallback(CONFIG, tokenizer=tokenizer)
    (child := multiprocessing.get_context("fork").Process(target=fit)).start()
    child.join()
    assert child.exitcode == 0
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    assert (first[0], second[0], first[1]) == ([0, 2], [], second[1])
