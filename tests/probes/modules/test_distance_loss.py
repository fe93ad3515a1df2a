import numba
import pytest
import torch
from torch.autograd import forward_ad

from probes import DistanceProbe, projection
from probes.kernels import distance_kernel
from probes.kernels.distance_kernel import by_loops
from probes.modules.distance_loss import by_products, distance_errors

# The lengths of the sentences in each block.
LAYOUTS = [[[1]], [[5]], [[7, 7, 2], [4, 1]], [[2, 6], [3], [1, 1]]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
PROBE = DistanceProbe(projection(3, 3))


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


@pytest.mark.parametrize("compute", [by_loops, by_products])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_ways_of_the_cpu_and_of_the_gpu_are_both_the_textbooks(layout, compute):
    points, *rest = example(layout)
    expected = textbook(points, *rest), torch.func.grad(lambda x: textbook(x, *rest).sum())(points)
    strided = points.mT.contiguous().mT
    torch.testing.assert_close(compute(strided, *rest, True), expected)
    torch.testing.assert_close(compute(points, *rest, False), (expected[0], None))


@pytest.mark.parametrize("lengths", [[4, 2, 2], [4, 2, 4], [4, 5], [5, 1, 3], [4, 2, 3, 0], [4, 2]])
def test_lengths_that_do_not_fit_the_batch_are_refused(lengths):
    points, blocks, _ = example([[4, 2], [3]])
    with pytest.raises(ValueError, match="lengths do not match"):
        distance_errors(points, blocks, torch.tensor(lengths))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_diverged_member_has_no_finite_loss_and_spoils_no_other(value):
    points, *rest = example([[7, 7, 2], [4, 1]])
    points[0, 3, 1] = value
    total, gradient = with_gradient(distance_errors, points, *rest)
    assert total.isfinite().tolist() == gradient.isfinite().all((1, 2)).tolist() == [False, True]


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


@pytest.mark.parametrize("compute", [by_loops, by_products])
def test_float32_survives_a_large_offset_and_autocast(compute, monkeypatch):
    points, blocks, lengths = example([[7, 7, 2], [4, 1]])
    far = points.float() + 1000
    monkeypatch.setattr("probes.kernels.distance_kernel.by_loops", compute)
    with torch.autocast("cpu", torch.bfloat16):
        found = with_gradient(distance_errors, far, [block.float() for block in blocks], lengths)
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


@pytest.mark.slow
def test_torch_can_compile_the_loss_before_numba_has(monkeypatch):
    fresh = numba.njit(distance_kernel._add_block.py_func)
    monkeypatch.setattr(distance_kernel, "_add_block", fresh)
    points, blocks, lengths = example([[4, 2], [3]])
    found = torch.compile(distance_errors, backend="eager")(points, blocks, lengths.float())
    torch.testing.assert_close(found, textbook(points, blocks, lengths))


def test_gold_distances_may_be_learnt():
    points, blocks, lengths = example([[4, 2], [3]])
    blocks = [block.requires_grad_() for block in blocks]
    found, expected = (
        torch.autograd.grad(loss(points, blocks, lengths).sum(), blocks)
        for loss in (probes_loss, textbook)
    )
    torch.testing.assert_close(found, expected)


def test_the_probes_loss_can_be_mapped_and_differentiated_forwards():
    points, *rest = example([[4, 2], [3]])
    mapped = torch.vmap(lambda own: probes_loss(own[None], *rest)[0])(points)
    torch.testing.assert_close(mapped, textbook(points, *rest))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(points, points.flip(1))
        found, expected = (forward_ad.unpack_dual(f(dual, *rest)) for f in (probes_loss, textbook))
    torch.testing.assert_close(found.tangent, expected.tangent)
