"""The parser's trees, loss and code, against plain computations of each."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree
from synthetic import all_trees

from datamodules.treebanks.annotations import Tree
from datamodules.treebanks.sentences import ParseExamples
from datamodules.vectors.gathering import Vectors
from probes import ParseProbe
from probes.batches import Output

RANK, ROOT, RELATIONS = 3, 1, 3
PROBE = ParseProbe(torch.nn.Identity(), RANK, ROOT, mean_length=4)


def batch_of(outputs, heads, relations):
    """`heads` and `relations` are lists for each sentence. The features are the outputs."""
    trees = [Tree(sentence, top_down(sentence)) for sentence in heads]
    words = np.arange(len(outputs))
    examples = ParseExamples(
        Vectors([outputs], None, torch.device("cpu")),
        words,
        np.concatenate(relations)[None],
        np.array([*map(len, heads)]),
        words < 0,
        trees,
        np.concatenate(heads),
    )
    return examples.batch(np.arange(len(heads)))


def top_down(heads):
    order = [heads.index(-1)]
    for word in order:
        order += [child for child, head in enumerate(heads) if head == word]
    return order


def hung_from(root, adjacency):
    return breadth_first_order(adjacency, root, directed=False)[1].clip(min=-1).tolist()


def random_outputs(words):
    return 2 * torch.randn(words, RANK + RELATIONS, generator=torch.Generator().manual_seed(words))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_likeliest_root_directs_the_minimum_spanning_tree(device):
    lengths = [140, 30, 9, 9, 5, 2, 1]  # The first fills a block of its own.
    outputs = random_outputs(sum(lengths))
    outputs[:, RANK:] += 5 * outputs[:, :1]  # It moves a word's logits and none of its chances.
    heads, relations = [], []
    for sentence in outputs.double().split(lengths):
        chances = sentence[:, RANK:].softmax(-1)
        root = int(chances[:, ROOT].argmax())
        distances = torch.cdist(sentence[:, :RANK], sentence[:, :RANK]).fill_diagonal_(0)
        heads.append(hung_from(root, minimum_spanning_tree(distances.numpy())))
        chances[:, ROOT] = torch.arange(len(sentence)).eq(root) * 2
        relations.append(chances.argmax(-1).tolist())
    batch = PROBE.transfer_batch_to_device(
        batch_of(outputs, heads, relations), torch.device(device), 0
    )
    metrics = PROBE.make_metrics()
    found = PROBE.score(0, Output(batch["features"][0], batch["labels"][0], batch), metrics)
    assert found["head"].tolist() == [*itertools.chain(*heads)]
    assert found["relation"].tolist() == [*itertools.chain(*relations)]
    assert {*map(float, metrics.compute().values())} == {1.0}


def test_the_loss_is_the_distances_error_and_the_relations_bits():
    heads, relations = [[1, -1, 1], [-1, 0]], [[0, ROOT, 2], [ROOT, RELATIONS]]
    outputs = random_outputs(5)
    batch = batch_of(outputs, heads, relations)
    golds = torch.tensor([[0, 1, 2], [1, 0, 1], [2, 1, 0]]), torch.tensor([[0, 1], [1, 0]])
    errors = sum(
        (torch.cdist(points, points).square() - gold).abs().mean()
        for points, gold in zip(outputs[:, :RANK].split([3, 2]), golds, strict=True)
    )
    known = outputs[:4, RANK:].softmax(-1)[range(4), [0, ROOT, 2, ROOT]]
    bits = math.log2(RELATIONS) - known.log2().sum()  # Training never saw the last relation.
    loss = PROBE.losses(batch["features"], batch["labels"], batch).mean
    assert float(loss) == pytest.approx(float(errors + bits / 4) / 2, rel=1e-5)


@pytest.mark.parametrize("n", [1, 2, 4])
def test_the_code_gives_all_labelled_trees_a_total_probability_of_one(n):
    outputs, chances = random_outputs(n), []
    for edges, root in itertools.product(all_trees(n), range(n)):
        adjacency = np.zeros((n, n))
        for edge in edges:
            adjacency[edge] = 1
        for others in itertools.product([0, 2], repeat=n - 1):
            relations = [*others[:root], ROOT, *others[root:]]
            batch = batch_of(outputs, [hung_from(root, adjacency)], [relations])
            code = PROBE.code(outputs, batch["labels"][0], batch)
            chances.append(2**-code.bits)
    totals = torch.stack(chances).sum(0)
    torch.testing.assert_close(totals, torch.ones_like(totals))
    assert float(code.uniform_bits) == pytest.approx(math.log2(len(chances)))
