import pytest
import torch

from probes import DistanceProbe, projection

# The lengths of the sentences in each block.
LAYOUTS = [[[1]], [[5]], [[7, 7, 2], [4, 1]], [[2, 6], [3], [1, 1]]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
PROBE = DistanceProbe(projection(3, 3))


def example(layout, members=2):
    """Gold distances are not symmetric, and their padding is not zero."""
    draw = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    lengths = [n for block in layout for n in block]
    points = torch.randn(members, sum(lengths), 3, **draw)
    blocks = [8 * torch.rand(len(block), max(block), max(block), **draw) for block in layout]
    return points, blocks, torch.tensor(lengths)


def textbook(points, blocks, lengths):
    golds = [gold for block in blocks for gold in block]
    return sum(
        ((words[:, :, None] - words[:, None]).square().sum(-1) - gold[:n, :n]).abs().mean((1, 2))
        for words, gold, n in zip(points.split(lengths.tolist(), 1), golds, lengths, strict=True)
    )


def with_gradient(loss, points, *rest):
    points = points.detach().requires_grad_()
    total = loss(points, *rest)
    each_member = torch.arange(1, len(points) + 1).to(total)
    return total.detach(), torch.autograd.grad(total, points, each_member)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_and_its_gradient_are_the_textbooks(layout, members, device):
    points, blocks, lengths = example(layout, members)
    expected = with_gradient(textbook, points, blocks, lengths)
    moved = points.to(device), [block.to(device) for block in blocks], lengths
    torch.testing.assert_close(with_gradient(probes_loss, *moved), expected, check_device=False)
    with torch.inference_mode():
        torch.testing.assert_close(probes_loss(*moved).cpu(), expected[0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_diverged_member_has_no_finite_loss_and_spoils_no_other(value):
    points, *rest = example([[7, 7, 2], [4, 1]])
    points[0, 3, 1] = value
    total, gradient = with_gradient(probes_loss, points, *rest)
    assert total.isfinite().tolist() == gradient.isfinite().all((1, 2)).tolist() == [False, True]


def test_one_gold_distance_moves_the_gradient_of_its_two_words_alone():
    points, blocks, lengths = example([[7, 7, 2], [4, 1]])
    gradients = []
    for value in (-1, 1000):
        blocks[1][0, 0, 2] = value
        gradients.append(with_gradient(probes_loss, points, blocks, lengths)[1])
    moved = (gradients[0] - gradients[1]).abs().sum((0, 2)) > 1e-12
    assert moved.nonzero().flatten().tolist() == [16, 18]


def test_float32_survives_a_large_offset_and_autocast():
    points, blocks, lengths = example([[7, 7, 2], [4, 1]])
    far = points.float() + 1000
    forward = torch.autocast("cpu", torch.bfloat16)(probes_loss)  # As in Lightning, not backward.
    found = with_gradient(forward, far, [block.float() for block in blocks], lengths)
    expected = with_gradient(textbook, far.double(), blocks, lengths)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def probes_loss(points, blocks, lengths):
    batch = {"distances": blocks, "lengths": lengths, "ids": torch.arange(len(lengths))}
    return PROBE.losses(points, None, batch).total


def test_a_long_sentence_overflows_neither_half_precision_nor_small_integers():
    points, blocks, lengths = example([[200]])
    expected = textbook(10 * points, blocks, lengths)
    for kind in (torch.float16, torch.float32):
        found = probes_loss((10 * points).to(kind), [blocks[0].float()], lengths.short())
        torch.testing.assert_close(found, expected.float(), rtol=0.01, atol=0)
