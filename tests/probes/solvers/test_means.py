import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from synthetic import CPU, blobs, trainer
from torch.nn.functional import cosine_similarity

from datamodules import ProbeDataModule, TensorDataModule
from datamodules.vectors.examples import Examples, SharedPairs
from probes import BinaryProbe, ClassifierProbe, Member
from probes.networks.layers import feed_forward
from probes.solvers.exact import ClassMeans

SCALES = torch.logspace(-1, 1, 6)


def solve(bank, data, device=CPU):
    means = ClassMeans()
    trainer(means, epochs=0, device=device).fit(bank, datamodule=data)
    return means.solutions


def table(signal, **options):
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(400, generator=generator) < 0.3).long()
    vectors = (torch.randn(400, 6, generator=generator) + signal * labels[:, None]) * SCALES + 5
    splits = [dict.fromkeys(("train", "dev", "test"), part) for part in (vectors, labels)]
    return TensorDataModule(*splits, **{"accelerator": "cpu"} | options), vectors, labels


def difference(vectors, labels):
    return vectors[labels == 1].mean(0) - vectors[labels == 0].mean(0)


@pytest.mark.parametrize("standardise", [True, False])
@pytest.mark.parametrize("signal", [1, 50])
def test_the_direction_is_the_models_own_and_the_outputs_are_probabilities(signal, standardise):
    data, vectors, labels = table(signal, standardise=standardise)
    bank = ClassifierProbe(feed_forward([6, 2]))
    [solution] = solve(bank, data)
    weights, wanted = bank.networks[0][0].weight.diff(dim=0)[0], difference(vectors, labels)
    if standardise:
        assert cosine_similarity(weights, wanted, 0) < 0.99
        weights = weights / data.statistics.deviation[0]
    assert cosine_similarity(weights, wanted, 0) > 0.99999

    places = (vectors @ wanted).double()[:, None]
    places = (places - places.mean()) / places.std(correction=0)
    expected = LogisticRegression(tol=1e-8).fit(places, labels).predict_proba(places)
    [batch] = data.val_dataloader()
    chances = bank(batch["features"])[0].softmax(-1).detach().numpy()
    assert chances == pytest.approx(expected, abs=3e-3)
    assert solution.dev_loss == pytest.approx(float(bank.measure([batch]).mean), rel=1e-4)
    assert (solution.penalty, solution.converged) == (None, True)


@pytest.mark.parametrize("kind", [Examples, SharedPairs])
def test_pairs_from_joined_sources(kind):
    _, vectors, _ = table(0)
    sources = [vectors, vectors.flip(0, 1)]
    pairs = np.random.default_rng(0).integers(400, size=(300, 2))
    labels = (vectors[pairs[:, 0], 2] > vectors[pairs[:, 1], 2]).long()

    class Pairs(ProbeDataModule):
        def build(self):
            self.fit_statistics(sources, np.arange(400))
            examples = kind(
                self.vectors_of(sources), pairs, labels[None].numpy(), np.ones(300, int)
            )
            return dict.fromkeys(("train", "dev", "test"), examples)

    def logits(standardise):
        bank = BinaryProbe([Member(feed_forward([24, 1]), (1, 0))])
        data = Pairs(standardise=standardise, accelerator="cpu")
        solve(bank, data)
        [batch] = data.val_dataloader()
        return bank.outputs(batch, [0]).flatten().detach()

    places = torch.cat([source[pairs].flatten(1) for source in sources], 1)
    places = places @ difference(places, labels)
    assert np.corrcoef(places, logits(False))[0, 1] > 0.99999
    assert torch.allclose(logits(True), logits(False), atol=1e-3)


def test_one_class_alone_gives_no_direction():
    data, _, _ = table(1)
    data.portion, bank = 1, BinaryProbe(feed_forward([6, 1]))
    solve(bank, data)
    layer = bank.networks[0][0]
    assert not layer.weight.any()
    assert layer.bias.abs().item() == pytest.approx(np.log(2), abs=0.02)


def test_more_classes_are_refused():
    with pytest.raises(ValueError, match="two classes"):
        solve(ClassifierProbe(feed_forward([8, 4])), blobs(1))


@pytest.mark.cuda
def test_a_gpu_agrees_with_the_cpu():
    on_cpu, on_gpu = (
        solve(
            BinaryProbe(feed_forward([6, 1])), table(1, accelerator=device)[0], torch.device(device)
        )[0]
        for device in ("cpu", "cuda")
    )
    assert on_gpu.dev_loss == pytest.approx(on_cpu.dev_loss, abs=1e-4)
