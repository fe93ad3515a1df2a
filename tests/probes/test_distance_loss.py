import pytest
import torch

from probes.distance_loss import distance_errors

# The lengths of the sentences in each block.
LAYOUTS = [[[1]], [[5]], [[7, 7, 2], [4, 1]], [[2, 6], [3], [1, 1]]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def example(layout, members=2):
    """Gold distances are not symmetric, and their padding is not zero."""
    draw = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    lengths = [n for block in layout for n in block]
    points = torch.randn(members, sum(lengths), 3, **draw)
    blocks = [8 * torch.rand(len(own), max(own), max(own), **draw) for own in layout]
    return points, blocks, torch.tensor(lengths)


def textbook(points, blocks, lengths):
    golds = [gold for block in blocks for gold in block]
    return sum(
        ((own[:, :, None] - own[:, None]).square().sum(-1) - gold[:n, :n]).abs().mean((1, 2))
        for own, gold, n in zip(points.split(lengths.tolist(), 1), golds, lengths, strict=True)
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
    torch.testing.assert_close(with_gradient(distance_errors, *moved), expected, check_device=False)
    with torch.inference_mode():
        torch.testing.assert_close(distance_errors(*moved).cpu(), expected[0])


def test_one_gold_distance_moves_the_gradient_of_its_two_words_alone():
    points, blocks, lengths = example([[7, 7, 2], [4, 1]])
    gradients = []
    for value in (-1, 1000):
        blocks[1][0, 0, 2] = value
        gradients.append(with_gradient(distance_errors, points, blocks, lengths)[1])
    moved = (gradients[0] - gradients[1]).abs().sum((0, 2)) > 1e-12
    assert moved.nonzero().flatten().tolist() == [16, 18]


def test_second_derivatives_match_finite_differences():
    points, blocks, lengths = example([[4, 2], [3]])
    assert torch.autograd.gradgradcheck(
        lambda own: distance_errors(own, blocks, lengths), points.requires_grad_()
    )


def test_float32_survives_a_large_offset_and_autocast():
    points, blocks, lengths = example([[7, 7, 2], [4, 1]])
    far = points.float() + 1000
    with torch.autocast("cpu", torch.bfloat16):
        found = with_gradient(distance_errors, far, [block.float() for block in blocks], lengths)
    expected = with_gradient(textbook, far.double(), blocks, lengths)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False)
