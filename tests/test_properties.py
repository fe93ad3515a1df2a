"""What must hold at any size. Those of tokenizers and of the CoNLL-U reader are beside them."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from synthetic import blobs

from backbones import UserError
from datamodules import make_folds
from probes.effort.formulas import portion_sizes
from probes.networks.trees import spanning_trees

seeded = settings(derandomize=True, deadline=None, max_examples=60)


@seeded
@given(st.integers(20, 3000), st.integers(0, 2**32 - 1))
def test_portions_nest_and_each_block_is_what_the_next_portion_adds(count, seed):
    data = blobs(0, count, seed=seed, batch_size=1000)
    data.setup()
    earlier = set()
    for size in portion_sizes(count):
        data.portion = size
        ids = {n for batch in data.train_dataloader() for n in batch["ids"].tolist()}
        added = {n for batch in data.block(len(earlier), size) for n in batch["ids"].tolist()}
        assert (len(ids), earlier < ids, added) == (size, True, ids - earlier)
        earlier = ids
    assert earlier == set(range(count))


@seeded
@given(st.lists(st.text("aAbßS", max_size=3), max_size=60), st.integers(2, 8), st.booleans())
def test_folds_partition_the_words(words, count, grouped):
    try:
        folds = make_folds(words, count, grouped=grouped)
    except UserError:
        assert len({word.casefold() for word in words} if grouped else words) < max(count, 4)
        return
    everything = list(range(len(words)))
    assert sorted(np.concatenate([fold["test"] for fold in folds])) == everything
    for fold in folds:
        assert sorted(np.concatenate([*fold.values()])) == everything
        train, dev, test = ({words[row].casefold() for row in rows} for rows in fold.values())
        assert all([train, dev, test])
        assert not (grouped and (train & test or dev & test or train & dev))


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=30))
def test_a_spanning_tree_joins_n_words_with_n_less_one_edges(words):
    places, included = map(torch.tensor, zip(*words, strict=True))
    distances = (places - places[:, None]).abs().float()  # Full of ties and zeros.
    [links] = spanning_trees(distances[None], included[None])
    graph = np.zeros(distances.shape)
    for word, link in enumerate(links.tolist()):
        graph[word, link] += link >= 0
    assert graph.sum() == max(int(included.sum()) - 1, 0)
    kept = graph[np.ix_(included.numpy(), included.numpy())]
    assert kept.sum() == graph.sum()
    assert not len(kept) or connected_components(kept, directed=False)[0] == 1
