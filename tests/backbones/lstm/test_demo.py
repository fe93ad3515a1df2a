"""The demo LSTM, and the sample treebank that it is shown on."""

from collections import Counter
from importlib.resources import files

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from backbones.lstm import demo
from backbones.lstm.backbone import LstmBackbone
from datamodules.formats.conllu import read_conllu
from datamodules.treebanks.annotations import read_tree

SAMPLE = files("datamodules") / "sample"


@pytest.fixture(scope="module")
def sample():
    return {split: read_conllu(SAMPLE / f"{split}.conllu") for split in ("train", "dev", "test")}


def six_grams(sentences):
    """In lower case. A shorter sentence counts as one."""
    lowered = [tuple(word.lower() for word in words) for words in sentences]
    return {words[i : i + 6] for words in lowered for i in range(max(len(words) - 5, 1))}


def test_the_pretraining_text_shares_nothing_with_dev_and_test(sample):
    seen = six_grams(line.split() for line in demo.TEXT.read_text("utf-8").splitlines())
    shared = {split: seen & six_grams(s.words for s in sample[split]) for split in sample}
    assert shared["train"]
    assert shared["dev"] == shared["test"] == set()


def test_the_sample_is_as_its_readme_says(sample):
    readme = (SAMPLE / "README.md").read_text("utf-8")
    everything = [sentence for sentences in sample.values() for sentence in sentences]
    rows = {f"`{split}.conllu`": sentences for split, sentences in sample.items()}
    for name, sentences in (rows | {"Total": everything}).items():
        tags = [tag for sentence in sentences for tag in sentence.upos]
        assert f"| {name} | {len(sentences)} | {len(tags):,} | {len(set(tags))} |" in readme
    lengths = [len(sentence.words) for sentence in everything]
    assert f"{min(lengths)} to {max(lengths)} words" in readme
    assert len({sentence.words for sentence in everything}) == len(everything)


def test_the_sample_has_valid_trees_and_text(sample):
    for split, sentences in sample.items():
        lines = (SAMPLE / f"{split}.conllu").read_text("utf-8").splitlines()
        written = [line.removeprefix("# text = ") for line in lines if line.startswith("# text")]
        assert [sentence.text("treebank").string for sentence in sentences] == written
        for sentence in sentences:
            heads = read_tree(sentence).heads
            assert [head < 0 for head in heads] == [rel == "root" for rel in sentence.deprels]
            assert all(sentence.upos[head] != "PUNCT" for head in heads if head >= 0)


def tagging_data(backbone, sentences):
    """The top layer's vectors, their tags, and the share of unknown words."""
    texts = [sentence.text() for sentence in sentences]
    batches = list(backbone.encode(texts, [2], torch.device("cpu")))
    tags = [tag for batch in batches for i in batch.indices for tag in sentences[i].upos]
    unknown = sum(batch.counts["unknown_words"] for batch in batches)
    return torch.cat([batch.vectors[2] for batch in batches]).numpy(), tags, unknown / len(tags)


@pytest.mark.slow
def test_the_demo_knows_the_sample_and_beats_its_twin(sample, cache, monkeypatch):
    assert LstmBackbone("demo").resolve_layer(-1) == 2
    assert not cache.exists()
    accuracy = {}
    for init in ("pretrained", "random"):
        data = {split: tagging_data(LstmBackbone("demo", init), sample[split]) for split in sample}
        assert max(unknown for *_, unknown in data.values()) < 0.1
        tagger = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=300))
        accuracy[init] = tagger.fit(*data["train"][:2]).score(*data["test"][:2])
        monkeypatch.setattr(demo, "_pretrain", lambda _: pytest.fail("pretrained twice"))
    tags = Counter(data["test"][1])
    print(accuracy, max(tags.values()) / tags.total())
    assert accuracy["pretrained"] > accuracy["random"] + 0.05
    assert accuracy["pretrained"] > max(tags.values()) / tags.total() + 0.5
