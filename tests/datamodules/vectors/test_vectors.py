import numpy as np
import pytest
import torch
from synthetic import CPU, noise

from backbones import Backbone, Encoded, UserError
from datamodules import (
    RelationDataModule,
    Source,
    TaggingDataModule,
    TensorDataModule,
    TreeDataModule,
    load_treebank,
)
from datamodules.classes import control_labels
from datamodules.vectors.gathering import Vectors, statistics_of


class Counting(Backbone):
    """A word's vector depends on the word and the layer. Texts come back in reverse."""

    name, widths, fingerprint = "counting", (3, 3), None

    def __init__(self):
        self.fingerprint, self.passes = {}, []

    def encode(self, texts, layers, device):
        self.passes.append(list(layers))
        for index in reversed(range(len(texts))):
            words = texts[index].words
            vectors = {n: torch.stack([self.vector(word, n) for word in words]) for n in layers}
            yield Encoded([index], vectors, {"unknown_words": words.count("?")})

    @staticmethod
    def vector(word, layer):
        return noise(f"{word} {layer}", 3) + 50


def expected(layer, texts):
    return torch.stack([Counting.vector(word, layer) for text in texts for word in text.words])


def test_prepare_data_extracts_all_that_setup_reads():
    backbone = Counting()
    data = TaggingDataModule(load_treebank("sample"), [Source(backbone, 0), Source(backbone, 1)])
    data.prepare_data()
    assert backbone.passes == [[0, 1]] * 3
    data.prepare_data()
    data.setup()
    assert len(backbone.passes) == 3


def test_too_many_unknown_words_are_an_error():
    with pytest.raises(UserError, match=r"data\.max_unknown"):
        TaggingDataModule(load_treebank("sample"), Counting(), max_unknown=0.0001).setup()


def test_batches_keep_each_words_vector_with_its_label_and_use_the_training_statistics():
    treebank, backbone = load_treebank("sample"), Counting()
    data = TaggingDataModule(treebank, [Source(backbone, 0), Source(backbone, -1)])
    data.setup()
    train = expected(1, data.texts()["train"])
    for split, batches in (("train", data.train_dataloader()), ("test", data.test_dataloader())):
        batch = next(iter(batches))
        sentences = [treebank.splits[split][index] for index in batch["ids"]]
        raw = expected(1, [sentence.text() for sentence in sentences])
        scaled = (raw - train.mean(0)) / train.std(0, correction=0)
        torch.testing.assert_close(batch["features"][1], scaled, atol=1e-4, rtol=0)
        tags = [tag for sentence in sentences for tag in sentence.upos]
        assert [data.classes[index] for index in batch["labels"][0]] == tags


def test_a_relation_is_read_from_the_head_and_then_the_dependent():
    treebank = load_treebank("sample")
    data = RelationDataModule(treebank, Counting(), standardise=False)
    data.setup()
    batch, sentence = data.splits["dev"].batch(np.array([7])), treebank.splits["dev"][7]
    for word, head in enumerate(map(int, sentence.heads)):
        label = batch["labels"][0, word]
        assert label == -1 if head == 0 else sentence.deprels[word].startswith(data.classes[label])
        pair = [Counting.vector(sentence.words[n], 1) for n in (head - 1, word)]
        assert head == 0 or torch.equal(batch["features"][0, word], torch.cat(pair))


@pytest.mark.parametrize("rows", [np.array([4, 0, 4]), np.array([[1, 2], [3, 1]])])
def test_a_batch_is_the_same_before_and_after_its_split_is_kept_standardised(rows):
    random = torch.Generator().manual_seed(0)
    matrices = list(torch.randn(3, 5, 4, generator=random) * 3 + 7)
    vectors = Vectors(matrices, statistics_of(matrices, np.arange(5)), CPU)
    first, *later = (vectors.gather(rows) for _ in range(6))
    expected = [((m - m.mean(0)) / m.std(0, correction=0))[rows].flatten(1) for m in matrices]
    assert torch.allclose(first, torch.stack(expected), atol=1e-5)
    assert all(torch.equal(first, batch) for batch in later)
    matrices[0].zero_()  # By now the files are read no more.
    assert torch.equal(first, vectors.gather(rows))


def test_portions_nest_and_a_small_one_repeats_only_when_asked():
    def epoch(size, min_steps):
        data = TaggingDataModule(load_treebank("sample"), Counting(), min_steps=min_steps)
        data.setup()
        data.portion = size
        return [batch["ids"].tolist() for batch in data.train_dataloader()]

    small, large, repeated = epoch(10, 1), epoch(30, 1), epoch(10, 50)
    assert (len(small), len(large), len(repeated)) == (1, 2, 50)
    assert {*small[0]} == {*repeated[-1]} < {*large[0], *large[1]}


def test_word_type_gives_each_form_one_label_by_the_training_frequencies():
    forms, training = (
        [f"w{n % 3000}" for n in range(6000)],
        np.array([0] * 70 + [1] * 30 + [-1] * 99),
    )
    labels = control_labels("word_type", np.zeros(6000, int), training, forms, seed=0)
    assert (labels[:3000] == labels[3000:]).all()
    assert labels.mean() == pytest.approx(0.3, abs=0.03)
    other = control_labels("word_type", np.zeros(6000, int), training, forms, seed=1)
    assert (other != labels).mean() > 0.3


def test_shuffle_permutes_the_labels_and_leaves_the_gaps():
    labels = np.array([-1, *range(50), -1])
    shuffled = control_labels("shuffle", labels, labels, [], seed=0)
    assert sorted(shuffled[1:-1]) == list(range(50)) != shuffled[1:-1].tolist()


def test_data_modules_refuse_what_would_give_a_plausible_wrong_score():
    with pytest.raises(UserError, match="train: 3 vectors for 2 labels"):
        TensorDataModule({"train": torch.zeros(3, 4)}, {"train": ["a", "b"]})
    with pytest.raises(UserError, match="distances belong to no one word"):
        TreeDataModule(load_treebank("sample"), Counting(), controls=["shuffle"])
