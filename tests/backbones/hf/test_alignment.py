"""Awkward words: each keeps one vector, made of its own tokens."""

import json
import shutil
from functools import cache

import pytest
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny_models import ALPHABET, ARCHITECTURES, CORPUS, assert_same, encode

from backbones.hf.alignment import align
from backbones.hf.backbone import HuggingFaceBackbone
from backbones.hf.tokenizer import PlainTokenizer
from backbones.text import Text
from lightprobe_core.errors import UserError

INVISIBLE = ["\u200b", "\u00ad", "\ufffd"]
SPECIAL = ["[SEP]", "<unk>", "<|endoftext|>", "</s>", "<s>", "<mask>", "<extra_id_0>", "<cls>"]

every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)
backbone_of = cache(HuggingFaceBackbone)


def tokens_of(folder, text):
    """The tokens of each word."""
    tokenizer = backbone_of(folder).token_reader.plain
    alignment = align([text], tokenizer)
    tokens = tokenizer.tokenizer.convert_ids_to_tokens(alignment.ids.tolist())
    return [tokens[start:stop] for start, stop in alignment.word_tokens]


def joined(words, gaps):
    """A text in which `gaps[i]` comes before `words[i]`."""
    string, spans = "", []
    for word, gap in zip(words, gaps, strict=True):
        string += gap + word
        spans.append((len(string) - len(word), len(string)))
    return Text(tuple(words), string, tuple(spans))


def assert_one_vector_per_word(vectors, texts):
    for found, text in zip(vectors, texts, strict=True):
        assert found.shape[1] == len(text.words)
        assert found.isfinite().all()
        assert found[-1].norm(dim=1).min() > 0


@pytest.mark.parametrize("name", ["gpt2", "roberta", "bart"])
def test_a_word_keeps_the_space_before_it(tiny_models, name):
    text = Text.from_words(["The", "cat", "the"])
    assert tokens_of(tiny_models[name], text) == [["The"], ["Ġcat"], ["Ġthe"]]


@every_architecture
def test_invisible_words_get_a_vector(tiny_models, name):
    places = [["a", "?", "b"], ["?", "a"], ["a", "?"], ["?"], ["?", "?"]]
    texts = [
        Text.from_words(word.replace("?", invisible) for word in words)
        for invisible in INVISIBLE
        for words in places
    ]
    vectors, counts = encode(backbone_of(tiny_models[name]), texts)
    assert_one_vector_per_word(vectors, texts)
    if name == "bert":
        assert counts == {"stand_in_words": 18}


def test_a_word_with_no_token_is_read_as_the_unknown_token(tiny_models):
    backbone = backbone_of(tiny_models["bert"])
    [found], counts = encode(backbone, [Text.from_words(["a", "\u200b", "b"])])
    [expected], unknown = encode(backbone, [Text.from_words(["a", "猫", "b"])])
    assert_same(found, expected)
    assert (counts, unknown) == ({"stand_in_words": 1}, {"unknown_words": 1})


@every_architecture
@pytest.mark.parametrize("word", ["10 000", "🙂", "e\u0301", "\u200b", "東京", "\ue001"])
def test_the_words_around_an_awkward_one_keep_their_tokens(tiny_models, name, word):
    before, middle, after = tokens_of(tiny_models[name], Text.from_words(["cat", word, "mat"]))
    assert [before, after] == tokens_of(tiny_models[name], Text.from_words(["cat", "mat"]))
    assert middle
    if word == "10 000":
        assert "".join(middle).count("0") == 4


def test_bytes_stand_in_for_characters_outside_the_vocabulary(tiny_models):
    tokens = tokens_of(tiny_models["llama"], Text.from_words(["a", "東京", "犬"]))
    assert tokens[1:] == [["東京"], ["<0xE7>", "<0x8A>", "<0xAC>"]]


@every_architecture
def test_special_tokens_in_a_sentence_are_text(tiny_models, name):
    folder, text = tiny_models[name], Text.from_words(SPECIAL)
    spelt = [
        "".join(token.removeprefix("##") for token in tokens).lstrip("Ġ▁")
        for tokens in tokens_of(folder, text)
    ]
    assert spelt == SPECIAL
    assert min(map(len, tokens_of(folder, text))) > 1
    assert encode(backbone_of(folder), [text])[1].keys() <= {"windowed_texts"}


@every_architecture
def test_the_words_of_one_written_token_each_get_a_vector(tiny_models, name):
    backbone = backbone_of(tiny_models[name])
    english = joined(["I", "do", "n't"], ["", " ", ""])
    french = Text(("de", "le", "chat"), "du chat", ((0, 2), (0, 2), (3, 7)))
    assert_one_vector_per_word(encode(backbone, [english])[0], [english])
    [vectors], counts = encode(backbone, [french])
    [written], _ = encode(backbone, [Text.from_words(["du", "chat"])])
    assert_same(vectors, written[:, [0, 0, 1]])
    assert counts == {"shared_subword_words": 2}


@pytest.mark.parametrize("name", sorted({*ARCHITECTURES} - {"canine"}))
def test_a_subword_that_covers_two_words_serves_both(tiny_models, name):
    backbone = backbone_of(tiny_models[name])
    [vectors], counts = encode(backbone, [joined(["on", "t", "he"], ["", " ", ""])])
    [whole], _ = encode(backbone, [Text.from_words(["on", "the"])])
    assert_same(vectors, whole[:, [0, 1, 1]])
    assert counts == {"shared_subword_words": 2}


@every_architecture
@settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_any_words_get_one_finite_vector_each(tiny_models, name, data):
    awkward = st.sampled_from([*INVISIBLE, *SPECIAL, *" \t\n\0▁Ġ\u0301\u00a0ﬁ½", "##", "the"])
    word = st.lists(awkward | st.characters(codec="utf-8"), max_size=4).map("".join)
    sentence = st.lists(st.tuples(word, st.sampled_from(["", " "])), min_size=1, max_size=6)
    sentences = data.draw(st.lists(sentence, min_size=1, max_size=3))
    texts = [joined(*zip(*pairs, strict=True)) for pairs in sentences]
    backbone = backbone_of(tiny_models[name])
    vectors, _ = encode(backbone, texts, [3])
    assert_one_vector_per_word(vectors, texts)
    assert_same(encode(backbone, texts[-1:], [3])[0][0], vectors[-1])


def test_a_tokenizer_without_offsets_is_refused_where_tokens_cross_words():
    class Pairs(transformers.CanineTokenizer):
        def _tokenize(self, text):
            return list(text[::2])

    tokenizer = PlainTokenizer(Pairs())
    assert align([Text.from_words(["abc"])], tokenizer).word_tokens.tolist() == [[0, 2]]
    with pytest.raises(UserError, match="gives no character offsets"):
        align([Text.from_words(["abc", "d"])], tokenizer)


@pytest.mark.parametrize(
    ("name", "filename", "tokenizer_class", "options"),
    [
        ("rinna", "spiece.model", "T5Tokenizer", {"model_type": "unigram"}),
        (
            "llama",
            "tokenizer.model",
            "LlamaTokenizer",
            {"model_type": "bpe", "byte_fallback": True},
        ),
    ],
)
def test_a_folder_with_only_a_sentencepiece_file_gives_its_tokens(
    tiny_models, tmp_path, name, filename, tokenizer_class, options
):
    import sentencepiece

    folder = shutil.copytree(
        tiny_models[name], tmp_path / name, ignore=shutil.ignore_patterns("tokenizer*")
    )
    with (folder / filename).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*CORPUS, "東京 の 猫 と 東京 " * 20] * 2),
            model_writer=file,
            vocab_size=len(ALPHABET) + 256 * (name == "llama"),
            hard_vocab_limit=False,
            character_coverage=1.0,
            num_threads=1,
            minloglevel=2,
            **options,
        )
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    config = {"tokenizer_class": tokenizer_class, "extra_ids": 0, **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    text = Text.from_words(["The", "東京", "犬", "singing"])
    expected = sentencepiece.SentencePieceProcessor(str(folder / filename)).encode(text.string)
    backbone = HuggingFaceBackbone(str(folder))
    assert backbone.token_reader.plain.ids([text.string]) == [expected]
    [vectors], counts = encode(backbone, [text])
    assert vectors.shape[1] == 4
    assert counts == ({"unknown_words": 1} if name == "rinna" else {})
    assert "東京" in backbone.token_table().surfaces
