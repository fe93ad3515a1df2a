import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from probes import feed_forward
from probes.networks.layers import AttentionPooling
from probes.networks.rolling import RollingAttention
from probes.networks.running import BLOCK, RUNNING, advance, running_form

DIM = 5
PLAIN = {
    "mean": lambda text: text.mean(0),
    "max": lambda text: text.amax(0),
    "first": lambda text: text[0],
    "last": lambda text: text[-1],
}
LEARNED = {
    "attention": lambda: AttentionPooling(DIM),
    "rolling": lambda: RollingAttention(DIM, feed_forward([DIM, 2]), 4),
}
# For each step and text: how many vectors it is given, and how many of those it keeps.
STEPS = [
    [(0, 0), (3, 1), (2 * BLOCK + 5, BLOCK - 1)],
    [(2, 0), (BLOCK + 2, BLOCK), (1, 1)],
    [(BLOCK + 3, BLOCK + 1), (0, 0), (2, 2)],
    [(1, 1), (1, 1), (1, 1)],
]


@pytest.mark.parametrize("name", [*PLAIN, *LEARNED])
@torch.no_grad()
def test_each_text_of_a_batch_is_pooled_as_it_is_alone_and_whole(name):
    generator = torch.Generator().manual_seed(0)
    running, pool = RUNNING.get(name), PLAIN.get(name)
    if name in LEARNED:
        pool = LEARNED[name]()
        pool.query.weight.normal_(generator=generator)
        running = running_form(pool)
    texts, state = [torch.empty(0, DIM)] * 3, ()
    for step in STEPS:
        given = [torch.randn(size, DIM, generator=generator) for size, _ in step]
        counts = [kept for _, kept in step]
        found, state = advance(running, pad_sequence(given, batch_first=True), counts, state)
        for row, vectors in enumerate(given):
            for size in range(len(vectors)):
                whole = pool(torch.cat([texts[row], vectors[: size + 1]]))
                torch.testing.assert_close(found[row, size], whole.flatten())
            texts[row] = torch.cat([texts[row], vectors[: counts[row]]])
