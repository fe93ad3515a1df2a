"""The oracle is Lightning's own loop: the same fit without `DirectSteps`."""

from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from synthetic import QUICK, blobs, trainer

import lightprobe
from datamodules import TensorDataModule
from probes import (
    ClassifierProbe,
    DibsRecorder,
    DirectSteps,
    Member,
    Plateau,
    RegressionProbe,
    VariationalCode,
    direct_steps,
    feed_forward,
    make_bayesian,
)

pytestmark = pytest.mark.skipif(
    not direct_steps.KNOWS_THE_LOOP, reason="this release of Lightning keeps its own steps"
)


class Witness(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, bank, outputs, batch, index):
        place = trainer.global_step, trainer.current_epoch, index, trainer.is_last_batch
        self.seen.append((*place, outputs["loss"].item(), batch["ids"].tolist()))


def bank(kind=ClassifierProbe, network=lambda: feed_forward([8, 4])):
    return kind([Member(network(), lr=rate) for rate in (0.01, 3)])


def fit(direct, *callbacks, probe=None, data=None, **options):
    """Whether steps were direct, and all that the fit leaves behind."""
    probe, steps, witness = probe or bank(), DirectSteps(), Witness()
    own = trainer(*[steps] * direct, witness, *callbacks, **options)
    own.fit(
        probe, datamodule=data or blobs(1, count=220, accelerator=own.strategy.root_device.type)
    )
    return steps.in_use, {
        "weights": {name: value.tolist() for name, value in probe.state_dict().items()},
        "losses": (probe.train_losses, probe.dev_losses),
        "progress": own.fit_loop.state_dict(),
        "metrics": {name: value.item() for name, value in own.callback_metrics.items()},
        "steps": witness.seen,
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16-mixed"},
        {"max_steps": 7},
        {"limit_train_batches": 2},
        {"val_check_interval": 2},
        {"limit_val_batches": 0},
    ],
    ids=str,
)
def test_a_fit_is_bit_for_bit_lightnings(options, device):
    options = options | {"device": torch.device(device)}
    assert fit(True, **options) == (True, fit(False, **options)[1])


def test_lightnings_hooks_are_really_skipped(monkeypatch):
    calls = []
    monkeypatch.setattr(Callback, "on_before_backward", lambda *_: calls.append(1))
    fit(True)
    assert not calls
    fit(False)
    assert calls


def test_early_stops_and_dibs_are_the_same():
    found = []
    for direct in (True, False):
        plateau, recorder = Plateau(patience=1), DibsRecorder(every_step=True)
        used, left = fit(direct, plateau, recorder, epochs=12)
        assert used == direct
        found.append((left, plateau.courses, recorder.losses))
    assert found[0] == found[1]
    assert len({course.epochs for course in plateau.courses}) == 2


def test_the_variational_code_is_the_same():
    def variational(direct):
        probe = bank(network=lambda: make_bayesian(feed_forward([8, 4])))
        return fit(direct, VariationalCode(), probe=probe)

    assert variational(True) == (True, variational(False)[1])


def test_a_regression_in_its_own_unit_is_the_same():
    def regression(direct, unit):
        vectors = blobs(1).vectors
        data = TensorDataModule(vectors, {split: 50 * own[:, 0] for split, own in vectors.items()})
        probe = RegressionProbe(feed_forward([8, 1]), whole=False, unit=unit)
        return fit(direct, probe=probe, data=data, epochs=1)

    assert regression(True, 50) == (True, regression(False, 50)[1]) != regression(True, 1)


def test_gradients_that_a_loss_takes_for_itself_do_not_reach_the_update():
    class Adversarial(ClassifierProbe):
        def batch_losses(self, batch, members):
            if self.training:
                features = batch["features"].clone().requires_grad_()
                super().batch_losses(batch | {"features": features}, members).total.sum().backward()
                batch = batch | {"features": batch["features"] + features.grad.sign()}
            return super().batch_losses(batch, members)

    assert fit(True, probe=bank(Adversarial)) == (True, fit(False, probe=bank(Adversarial))[1])


def test_a_hook_may_be_any_callable():
    listener = Mock()
    assert not fit(True, LambdaCallback(on_before_backward=listener), epochs=1)[0]
    assert listener.call_count == 5


def test_what_a_loss_or_a_callback_logs_reaches_the_logger(tmp_path):
    class LoggingProbe(ClassifierProbe):
        def losses(self, outputs, labels, batch):
            if self.training and self.global_step > 1:
                self.log("size", outputs.norm(), on_epoch=True, batch_size=len(batch["ids"]))
            return super().losses(outputs, labels, batch)

    class LoggingCallback(Callback):
        def on_train_batch_end(self, trainer, bank, outputs, batch, index):
            self.log("index", float(index))

    def logged(direct):
        options = {"logger": CSVLogger(tmp_path, version=int(direct)), "log_every_n_steps": 2}
        used, left = fit(direct, LoggingCallback(), probe=bank(LoggingProbe), **options)
        assert used == direct
        return left, (tmp_path / f"lightning_logs/version_{direct:d}/metrics.csv").read_text()

    assert logged(True) == (expected := logged(False))
    assert {"size_step", "size_epoch", "index"} <= set(expected[1].split()[0].split(","))


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_clip_val": 0.01},
        {"accumulate_grad_batches": 2},
        {"precision": "64-true"},
        {"profiler": "simple"},
    ],
    ids=str,
)
def test_other_settings_are_left_to_lightning(options):
    assert fit(True, **options) == fit(False, **options)


def switch_to_sgd(trainer, bank):
    trainer.optimizers = [torch.optim.SGD(bank.parameters(), lr=0.1)]


def shrink_before_each_step(trainer, bank):
    def shrink(*_):
        bank.networks[0][0].weight.data /= 2

    trainer.optimizers[0].register_step_pre_hook(shrink)


def forget_moments(trainer, bank):
    for weight in bank.parameters():
        trainer.optimizers[0].state[weight].clear()


@pytest.mark.parametrize(
    "make",
    [
        lambda: GradientAccumulationScheduler({1: 2, 3: 1}),
        lambda: StochasticWeightAveraging(0.001, swa_epoch_start=2),
        lambda: LambdaCallback(on_train_epoch_end=switch_to_sgd),
        lambda: LambdaCallback(on_train_epoch_end=shrink_before_each_step),
        lambda: LambdaCallback(on_train_epoch_start=forget_moments),
    ],
)
def test_callbacks_that_change_the_updates_halfway_still_do(make):
    assert fit(True, make(), epochs=5) == (True, fit(False, make(), epochs=5)[1])


def listening(base, hook, calls):
    def listen(self, *arguments, **keywords):
        calls.append(hook)
        return getattr(base, hook)(self, *arguments, **keywords)

    return type("Listening", (base,), {hook: listen})


@pytest.mark.filterwarnings("ignore:You have overridden")
def test_every_hook_that_lightning_calls_in_a_step_is_still_called():
    """The hooks are found by trial, and not taken from the lists in the source."""
    data, once, in_steps = blobs(1, count=220), {"epochs": 1, "limit_val_batches": 0}, set()
    owners = {
        ClassifierProbe: lambda kind, direct: fit(direct, probe=bank(kind), data=data, **once),
        Callback: lambda kind, direct: fit(direct, kind(), data=data, **once),
    }
    words = ("batch", "backward", "optimizer", "grad", "training_step")
    for base, run in owners.items():
        for hook in dir(base):
            if hook[0] == "_" or not any(word in hook for word in words):
                continue
            counts = []
            for direct in (False, True):
                calls = []
                run(listening(base, hook, calls), direct)
                counts.append(len(calls))
            assert counts[0] == counts[1], hook
            in_steps |= {hook} if counts[0] >= 5 else set()
    assert in_steps >= {"backward", "on_before_zero_grad", "on_after_batch_transfer"}


@pytest.mark.parametrize("hook", direct_steps.DATA_HOOKS)
def test_a_datamodule_may_still_change_its_batches(hook):
    data, calls = blobs(1, count=220), []
    data.__class__ = listening(type(data), hook, calls)
    assert not fit(True, data=data, epochs=1, limit_val_batches=0)[0]
    assert len(calls) == 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("step", [7, 10])
def test_a_checkpoint_of_direct_steps_resumes_as_lightnings_does(step, tmp_path):
    def resumed(direct):
        saver = ModelCheckpoint(tmp_path / str(direct), every_n_train_steps=step)
        assert fit(direct, saver, epochs=2, enable_checkpointing=True)[0] == direct
        probe, witness = bank(), Witness()
        trainer(*[DirectSteps()] * direct, witness).fit(
            probe, datamodule=blobs(1, count=220), ckpt_path=saver.best_model_path
        )
        return witness.seen

    assert resumed(True) == (expected := resumed(False))
    assert expected[0][0] == step + 1


def test_a_trainer_gets_its_loop_back_after_a_fit_or_a_failure():
    class Failing(Callback):
        def on_train_batch_end(self, *_):
            raise OSError

    finished, failed = trainer(DirectSteps()), trainer(DirectSteps(), Failing())
    with torch.no_grad():
        finished.fit(bank(), datamodule=blobs(1))
    with pytest.raises(OSError):  # noqa: PT011
        failed.fit(bank(), datamodule=blobs(1))
    for own in (finished, failed):
        assert own.callbacks[0].in_use
        assert "advance" not in vars(own.fit_loop.epoch_loop)


def test_every_fit_of_a_run_takes_direct_steps(tmp_path, monkeypatch):
    used, start = [], DirectSteps.on_train_start

    def record(self, *arguments):
        start(self, *arguments)
        used.append(self.in_use)

    monkeypatch.setattr(DirectSteps, "on_train_start", record)
    training = QUICK["trainer"] | {"variational_epochs": 2}
    settings = {"scores": ["dibs", "online", "variational"], "trainer": training}
    lightprobe.run(QUICK | settings | {"output": str(tmp_path)})
    assert len(used) > 3
    assert all(used)
