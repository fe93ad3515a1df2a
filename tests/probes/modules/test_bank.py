from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Trainer
from synthetic import blobs, trainer

from datamodules.tables.datamodule import ItemDataModule
from probes import ClassifierProbe, Member, Plateau, feed_forward
from probes.networks.products import run_on_pairs


class ThreeSources(ItemDataModule):
    """Strong, weak and no signal, in float64, with a shuffled label set and some gaps."""

    def __init__(self, **options):
        self.parts = [blobs(signal, count=200) for signal in (3, 1, 0)]
        options |= {"batch_size": 40, "min_steps": 1, "controls": ["shuffle"]}
        super().__init__(self.parts[0].names, "blobs", **options)
        self.labels["train"][::3] = -1

    def build(self):
        matrices = {s: [part.vectors[s].double() for part in self.parts] for s in self.labels}
        return self.examples_of(matrices, {})


def fit(members, device=None):
    device = device or torch.device("cpu")
    probe, plateau = ClassifierProbe(members), Plateau(patience=2)
    fitting = trainer(plateau, epochs=15, precision="64-true", device=device)
    fitting.fit(probe, datamodule=ThreeSources(accelerator=device.type))
    return probe, plateau.histories


def members_of(sizes, dropout=0):
    settings = [(0, 0, 0.02, 0), (0, 1, 0.5, 0), (1, 0, 0.1, 0.1), (2, 0, 0.5, 0), (2, 1, 0.01, 0)]
    return [Member(feed_forward(sizes, dropout=dropout), *setting) for setting in settings]


@pytest.mark.parametrize(("sizes", "dropout"), [([8, 4], 0), ([8, 6, 4], 0), ([8, 4], 0.3)])
def test_each_member_of_a_bank_ends_where_it_would_have_alone(sizes, dropout):
    bank, histories = fit(members_of(sizes, dropout))
    assert len({history.epochs for history in histories}) > 1  # Some left the bank early.
    for index, member in enumerate(members_of(sizes, dropout)):
        alone, [history] = fit([member])
        assert history.dev_losses == pytest.approx(histories[index].dev_losses, rel=1e-9)
        torch.testing.assert_close(
            bank.networks[index].state_dict(), alone.networks[0].state_dict(), rtol=1e-8, atol=1e-10
        )


@pytest.mark.cuda
def test_a_gpu_trains_the_same_bank():
    on_cpu, on_gpu = (fit(members_of([8, 4]), torch.device(kind))[0] for kind in ("cpu", "cuda"))
    torch.testing.assert_close(on_cpu.state_dict(), on_gpu.state_dict(), rtol=1e-6, atol=1e-8)


def test_the_plateau_halves_the_rate_stops_and_restores_the_best_weights():
    data, plateau = blobs(0, count=50), Plateau()
    probe = ClassifierProbe([Member(feed_forward([8, 32, 4]), lr=0.1)])
    fitting = trainer(plateau, epochs=40)
    fitting.fit(probe, datamodule=data)
    [history] = plateau.histories
    losses = history.dev_losses
    setbacks = sum(loss >= min(losses[:epoch]) for epoch, loss in enumerate(losses) if epoch)
    assert history.epochs == losses.index(min(losses)) + 1 + 4 < 40
    assert fitting.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 / 2**setbacks)
    assert probe.measure(data.val_dataloader()).mean.item() == pytest.approx(min(losses))


@pytest.mark.parametrize(("signal", "least", "most"), [(5, 0.98, 1), (0, 0.18, 0.32)])
@pytest.mark.filterwarnings("ignore")
def test_a_plain_trainer_finds_planted_signal_and_nothing_in_noise(signal, least, most):
    data, probe = blobs(signal), ClassifierProbe([Member(feed_forward([8, 4]), lr=0.05)])
    plain = Trainer(max_epochs=4, logger=False, enable_checkpointing=False, devices=1)
    plain.fit(probe, datamodule=data)
    [scores] = plain.test(probe, datamodule=data)
    assert least <= scores["accuracy"] <= most
    right = probe.predictions[0]["label"].numpy() == data.labels["test"]
    assert scores["accuracy"] == pytest.approx(right.mean())


def test_a_bottleneck_bounds_the_rank_and_joined_sources_are_concatenated():
    low_rank = feed_forward([8, 6], bottleneck=2)
    assert (
        torch.linalg.matrix_rank(low_rank(torch.eye(8)) - low_rank(torch.zeros(8)), atol=1e-5) == 2
    )
    features = torch.arange(12.0).view(3, 2, 2)
    joined = replace(Member(low_rank), source=(0, 2)).read(features)
    assert joined.tolist() == [[0, 1, 8, 9], [2, 3, 10, 11]]


def test_sharing_the_first_layer_between_pairs_changes_no_output():
    generator = torch.Generator().manual_seed(0)
    network, vectors = feed_forward([10, 7, 1]), torch.randn(6, 5, generator=generator)
    pairs = torch.randint(6, (40, 2), generator=generator)
    joined = torch.cat([vectors[pairs[:, 0]], vectors[pairs[:, 1]]], dim=1)
    torch.testing.assert_close(run_on_pairs(network, vectors, pairs), network(joined))


def test_the_plateau_passes_over_epochs_without_validation():
    plateau = Plateau()
    fitting = trainer(plateau, epochs=4, check_val_every_n_epoch=2, num_sanity_val_steps=2)
    fitting.fit(ClassifierProbe([Member(feed_forward([8, 4]), lr=0.01)]), datamodule=blobs(3))
    assert len(plateau.histories[0].dev_losses) == 2
    assert fitting.optimizers[0].param_groups[0]["lr"] == 0.01
