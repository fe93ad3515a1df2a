import json
import multiprocessing
import os
import signal
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from forking import needs_linux
from synthetic import CPU, noise
from tiny_models import encode

from backbones import Backbone, Encoded, HuggingFaceBackbone, Text, UserError
from backbones.text import Tokens
from datamodules.vectors import cache as store
from datamodules.vectors import extraction, gathering
from datamodules.vectors.cache import Lookup, cached_vectors, count_tokens
from datamodules.vectors.cache_entries import EntryWriter, list_entries, remove_entry
from datamodules.vectors.matrix import MappedMatrix
from datamodules.vectors.spans import PooledTexts


class Reader(Backbone):
    """A word's vector depends on its text, its place and the layer. Texts come back in reverse."""

    name, widths, fingerprint = "reader", (3, 3), None

    def __init__(self, version=0, batch=1, before=lambda done: None):
        self.fingerprint, self.batch, self.before = {"version": version}, batch, before
        self.passes = []

    def encode(self, texts, layers, device):
        self.passes.append((len(texts), list(layers)))
        order = range(len(texts))[::-1]
        for start in range(0, len(texts), self.batch):
            self.before(start)
            indices = order[start : start + self.batch]
            batch = [texts[index] for index in indices]
            unknown = Counter(unknown_words=sum(text.words.count("?") for text in batch))
            yield Encoded(indices, {layer: expected(batch, layer) for layer in layers}, unknown)


def expected(texts, layer):
    rows = [
        noise(f"{text.string} {place} {layer}", 3) * (torch.nan if word == "NaN" else 1)
        for text in texts
        for place, word in enumerate(text.words)
    ]
    return torch.stack(rows)


def texts_of(*strings):
    return [Text.from_words(string.split()) for string in strings]


TEXTS = texts_of("a b c", "d ?", "e f g h")
MANY = texts_of(*(f"{number} " + "w " * (number**2 % 41) for number in range(40)))


def assert_served(backbone, texts, layers=(0,)):
    found = cached_vectors(backbone, texts, layers, CPU)
    for layer in layers:
        assert torch.equal(found.matrices[layer][:], expected(texts, layer))
    return found


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(extraction, "CHUNK_BYTES", 1)


@pytest.mark.parametrize("loaded", [0, 10**6])
def test_only_new_texts_and_layers_are_extracted(loaded, monkeypatch):
    monkeypatch.setattr(store, "MAX_LOADED_BYTES", loaded)
    backbone = Reader()
    for layers in ([1], [1], [0, 1], [0]):
        assert assert_served(backbone, TEXTS, layers).counts == {"unknown_words": 1}
    more = [TEXTS[1], *texts_of("? ? x", "? ? x"), TEXTS[0], TEXTS[1]]
    found = assert_served(backbone, more, [0, 1])
    assert found.counts == {"unknown_words": 6}
    assert isinstance(found.matrices[0], MappedMatrix) == (not loaded)
    assert backbone.passes == [(3, [1]), (3, [0]), (1, [0, 1])]


def test_a_text_is_run_once_for_just_the_layers_that_it_lacks():
    backbone = Reader()
    assert_served(backbone, TEXTS[:2], [0])
    assert_served(backbone, TEXTS, [0, 1])
    assert backbone.passes[1:] == [(2, [1]), (1, [0, 1])]


def test_counts_of_a_whole_batch_are_not_laid_to_the_wrong_text():
    backbone = Reader(batch=3)
    assert assert_served(backbone, TEXTS).counts == {"unknown_words": 1}
    assert [assert_served(backbone, [text]).counts.total() for text in TEXTS] == [0, 1, 0]


def test_other_weights_or_other_tokens_are_a_miss():
    assert_served(Reader(), TEXTS)
    assert_served(newer := Reader(version=1), TEXTS)
    for ids, read in [((1, 2), (0, 2)), ((1, 3), (0, 2)), ((1, 2), (1, 2)), ((1, 2), (0, 2))]:
        assert_served(newer, [Text(("a",), "a", ((0, 1),), Tokens(ids, (read,)))])
    assert [count for count, _ in newer.passes] == [3, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "again"), [("layer-0.f32", 3), ("index.jsonl", 1), ("entry.json", 3)]
)
def test_what_a_cut_file_held_is_extracted_again(small_chunks, name, again):
    backbone = Reader()
    assert_served(backbone, TEXTS)
    path = list_entries()[0].folder / name
    os.truncate(path, path.stat().st_size - 5)
    assert_served(backbone, TEXTS)
    assert backbone.passes == [(3, [0]), (again, [0])]


@needs_linux
def test_a_kill_loses_at_most_one_chunk(small_chunks):
    def die(done):
        if done == 24:
            os.kill(os.getpid(), signal.SIGKILL)

    killed = Reader(batch=4, before=die)
    child = multiprocessing.get_context("fork").Process(target=assert_served, args=(killed, MANY))
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert_served(backbone := Reader(), MANY)
    assert backbone.passes in ([(16, [0])], [(20, [0])])


def test_a_chunk_is_written_while_the_next_batch_runs_and_is_not_pruned(small_chunks, monkeypatch):
    commit, next_batch, met = EntryWriter.commit, threading.Event(), []

    def late(*arguments):
        met.append(next_batch.wait(10))
        commit(*arguments)
        met.append(not remove_entry(*list_entries()))

    monkeypatch.setattr(EntryWriter, "commit", late)
    assert_served(Reader(before=lambda done: done and next_batch.set()), TEXTS)
    assert met == [True] * 6
    assert remove_entry(*list_entries())


def test_parts_have_like_numbers_of_tokens_and_need_no_joining():
    backbone, lookup, tokens = Reader(), Lookup(Reader(), MANY), []
    for part in range(4):
        Lookup(backbone, MANY).extract([0], CPU, "train", part, 4)
        left = lookup.missing([0])[0,]
        tokens.append(sum(count_tokens(MANY[span.text]) for span in left))
    shares = -np.diff([sum(map(count_tokens, MANY)), *tokens])
    assert shares.max() < 1.05 * shares.min()
    assert_served(backbone, MANY)
    assert (len(backbone.passes), sum(count for count, _ in backbone.passes)) == (4, len(MANY))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nan_names_its_sentence_and_never_reaches_the_cache(dtype, monkeypatch):
    monkeypatch.setattr(Reader, "vector_dtype", dtype)
    with pytest.raises(UserError, match="'x NaN y'"):
        cached_vectors(Reader(), [TEXTS[0], *texts_of("x NaN y"), *TEXTS[1:]], [0], CPU)
    assert not list_entries()


@pytest.mark.parametrize("indices", [[0, 1], [0, 1, 2, 1]])
def test_a_backbone_that_skips_or_repeats_a_text_is_refused(indices):
    backbone = Reader()
    backbone.encode = lambda *_: (Encoded([n], {0: expected([TEXTS[n]], 0)}) for n in indices)
    with pytest.raises(UserError, match="exactly once"):
        cached_vectors(backbone, TEXTS, [0], CPU)


POOLINGS = {
    "mean": lambda words: words.mean(0),
    "max": lambda words: words.amax(0),
    "first": lambda words: words[0],
    "last": lambda words: words[-1],
}


def test_a_span_takes_one_vector_and_its_text_one_pass(cache):
    spans = [(2, 1, 4), (1, 0, 2), (2, 0, 2), (1, 0, 2), (0, 0, 3), (1, 1, 2)]
    for name, pool in POOLINGS.items():
        backbone = Reader()
        found = cached_vectors(backbone, PooledTexts(TEXTS, spans, name), [1], CPU)
        wanted = [pool(expected([TEXTS[text]], 1)[start:stop]) for text, start, stop in spans]
        torch.testing.assert_close(found.matrices[1], torch.stack(wanted))
        assert (found.counts, backbone.passes) == ({"unknown_words": 1}, [(3, [1])])
    assert [file.stat().st_size for file in cache.rglob("layer-*")] == [5 * 3 * 4] * len(POOLINGS)


def test_words_are_kept_in_the_models_dtype_with_each_texts_counts(tiny_models, cache):
    backbone = HuggingFaceBackbone(tiny_models["bert"], dtype="bfloat16")
    texts = texts_of("a 猫 b", "c d e", "猫 f 猫")
    words = torch.cat([text[1] for text in encode(backbone, texts)[0]])
    found = cached_vectors(backbone, texts, [1], CPU)
    assert torch.equal(found.matrices[1], words.bfloat16().float())
    assert [file.stat().st_size for file in cache.rglob("layer-*")] == [2 * words.numel()]
    counts = [cached_vectors(backbone, [text], [1], CPU).counts["unknown_words"] for text in texts]
    assert (counts, len(list_entries())) == ([1, 0, 2], 1)


@needs_linux
def test_a_layer_larger_than_memory_opens(monkeypatch):
    """The file is a terabyte of holes, behind the vectors of three texts."""
    monkeypatch.setattr(store, "MAX_LOADED_BYTES", 0)
    assert_served(backbone := Reader(), TEXTS)
    folder, rows = list_entries()[0].folder, 10**12 // 12
    os.truncate(folder / "layer-0.f32", 12 * rows)
    with (folder / "index.jsonl").open("a") as index:
        index.write(json.dumps({"rows": rows, "items": []}) + "\n")
    [file] = assert_served(backbone, TEXTS).matrices[0].files
    (folder / "layer-0.f32").unlink()
    assert (len(file), len(backbone.passes)) == (rows, 1)


@pytest.mark.cuda
@pytest.mark.parametrize("resident", [0, 0.5])
def test_a_gpu_pools_and_gathers_as_the_cpu_does(tiny_models, small_chunks, monkeypatch, resident):
    monkeypatch.setattr(store, "MAX_LOADED_BYTES", 0)
    monkeypatch.setattr(gathering, "RESIDENT_SHARE", resident)
    backbone, gpu = HuggingFaceBackbone(tiny_models["gpt2"]), torch.device("cuda", 0)
    words = [text[1] for text in encode(backbone, TEXTS)[0]]
    pooled = cached_vectors(backbone, PooledTexts(TEXTS, [(2, 1, 4)], "mean"), [1], gpu)
    torch.testing.assert_close(pooled.matrices[1][0], words[2][1:].mean(0), atol=1e-4, rtol=0)
    matrix, rows = cached_vectors(backbone, TEXTS, [1], gpu).matrices[1], np.array([8, 0, 3])
    batch = gathering.Vectors([matrix], None, gpu).gather(rows)
    assert batch.is_cuda
    torch.testing.assert_close(batch[0].cpu(), torch.cat(words)[rows], atol=1e-4, rtol=0)
