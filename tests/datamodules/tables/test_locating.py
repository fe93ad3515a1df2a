"""Chats, pairs and chosen tokens get the ids and vectors of plain transformers."""

import pytest
import torch
import transformers
from chats import chat, plain_states
from tiny_models import CPU, assert_same

from backbones import HuggingFaceBackbone, LstmBackbone, Text, UserError
from backbones.conversation import Conversation
from datamodules.tables.locating import Locator
from datamodules.tables.rows import Row
from datamodules.vectors.cache import cached_vectors

# The contents repeat the template's own words, and have space that it trims.
TURNS = chat(" user ", "a cat", "The dog is a user.", system="assistant")


def row(text="", messages=None, **fields):
    fields = {"span": (0, len(text)), "label": "", "where": "line 7"} | fields
    return Row(text, chat=Conversation(messages) if messages else None, **fields)


def read(name, rows, pooling="mean", device=CPU, layer=2, **options):
    """The located rows, and their pooled vectors."""
    backbone = HuggingFaceBackbone(name, pooling=pooling.replace("attention", "mean"))
    located = Locator(backbone, pooling, **options).locate(rows)
    vectors = cached_vectors(backbone, located.texts, [layer], device).matrices[layer]
    return located, located.pool(vectors, pooling)


def template_ids(name, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer, tokenizer.apply_chat_template(messages, **options)["input_ids"]


def spelt(tokenizer, text):
    return [tokenizer.decode(text.tokens.ids[a:b]).strip() for a, b in text.tokens.of_words]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("pooling", ["mean", "max", "last", "attention"])
@pytest.mark.parametrize("tokens", [None, "user"])
def test_a_chat_has_the_templates_ids_and_plain_vectors(chat_model, pooling, tokens, device):
    tokenizer, ids = template_ids(chat_model, TURNS)
    located, found = read(
        chat_model, [row(messages=TURNS)], pooling, torch.device(device), tokens=tokens
    )
    assert list(located.texts[0].tokens.ids) == ids
    places = list(range(len(ids)))  # The first is never pooled.
    if tokens:  # A user's tokens lie between the end of that turn's header and its closing marker.
        header = len(tokenizer("<|start|>user\n")["input_ids"])
        starts, ends = (
            [n for n in places if ids[n] == tokenizer.convert_tokens_to_ids(marker)]
            for marker in ("<|start|>", "<|end|>")
        )
        places = [n for turn in (1, 3) for n in range(starts[turn] + header, ends[turn])]
    states = plain_states(chat_model, ids, 2)[places if tokens else places[1:]]
    pooled = {"mean": states.mean(0), "max": states.amax(0), "last": states[-1]}
    assert_same(found, pooled[pooling][None] if pooling in pooled else states)


@pytest.mark.parametrize("tokens", [None, "all"])
def test_the_first_token_of_a_text_with_markers_is_pooled_only_if_asked(chat_model, tokens):
    tokenizer, ids = template_ids(chat_model, TURNS)
    string = tokenizer.decode(ids)
    marked = row(string.strip(), closing_space=string[len(string.strip()) :])
    states = plain_states(chat_model, ids, 2)
    assert_same(read(chat_model, [marked], tokens=tokens)[1][0], states[1:].mean(0))
    whole = read(chat_model, [marked], tokens=tokens, pools_first_token=True)[1][0]
    assert_same(whole, states.mean(0))
    assert_same(read(chat_model, [row("<|start|>")], tokens=tokens)[1][0], states[0])


@pytest.mark.parametrize("model", ["chat", "llama"])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_text_with_markers_is_read_as_its_messages_are(tiny_models, chat_model, model, role):
    name, messages = chat_model if model == "chat" else tiny_models[model], chat("a", "cat", "dog")
    tokenizer, ids = template_ids(name, messages)
    string = tokenizer.apply_chat_template(messages, tokenize=False)
    marked = row(string.strip(), closing_space=string[len(string.strip()) :])
    for given in (marked, row(messages=messages)):
        [text] = read(name, [given], tokens=role)[0].texts
        assert list(text.tokens.ids) == ids
        assert spelt(tokenizer, text) == {"user": ["a", "dog"], "assistant": ["cat"]}[role]


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_template_adds_its_system_turn_and_no_second_start_token():
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", chat("Hello", "Hi.", "Who are you?")
    tokenizer, ids = template_ids(name, messages, add_generation_prompt=True)
    locator = Locator(HuggingFaceBackbone(name), tokens="user", generation_prompt=True)
    string = tokenizer.decode(ids)
    for given in (row(messages=messages), row(string.strip(), closing_space="\n")):
        [text] = locator.locate([given]).texts
        assert list(text.tokens.ids) == ids
        assert spelt(tokenizer, text) == ["Hello", "Who are you?"]


def test_a_missing_start_token_is_added_only_where_the_template_has_one(tiny_models):
    tokenizer, ids = template_ids(tiny_models["llama"], chat("a", "cat"))
    string = tokenizer.apply_chat_template(chat("a", "cat"), tokenize=False).removeprefix("<s>")
    [text] = read(tiny_models["llama"], [row(string)])[0].texts
    assert text.tokens.ids[0] == ids[0] == tokenizer.bos_token_id != text.tokens.ids[1]
    assert text.tokens.ids[-1] == tokenizer.eos_token_id


def test_other_special_tokens_stay_text_and_a_note_says_so(chat_model):
    locator = Locator(backbone := HuggingFaceBackbone(chat_model))
    [text] = locator.locate([row("a <|endoftext|> b")]).texts
    assert text.tokens is None
    assert locator.notes() == [
        "1 texts hold <|endoftext|>, which is no chat marker and is read as text."
    ]
    assert len(backbone.pieces([Text.from_words(["<|start|>"])]).of_words[0]) > 1  # In a treebank.


def test_closing_white_space_is_the_last_token(chat_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    ids = [tokenizer.bos_token_id, *tokenizer("The cat is\n")["input_ids"]]
    found = read(chat_model, [row("The cat is", closing_space="\n"), row("The cat is")], "last")[1]
    assert_same(found, plain_states(chat_model, ids, 2)[[-1, -2]])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_without_a_separator_a_pair_is_one_running_text(tiny_models, name):
    pair, folder = ("The cat sat", "on the mat"), tiny_models[name]
    [joined], [whole] = (
        read(folder, [given], tokens="all")[0].texts
        for given in (row("\n".join(pair), pair=pair), row("The cat sat on the mat"))
    )
    assert joined.tokens == whole.tokens


@pytest.mark.parametrize("name", ["bert", "roberta", "xlnet"])
def test_a_pair_has_the_tokenizers_own_form(tiny_models, name):
    pair, folder = ("The cat sat", "on the mat"), tiny_models[name]
    given = transformers.AutoTokenizer.from_pretrained(folder)(
        *pair, return_special_tokens_mask=True
    )
    located, found = read(folder, [row("\n".join(pair), pair=pair)])
    assert list(located.texts[0].tokens.ids) == given["input_ids"]
    types = {key: given[key] for key in ["token_type_ids"] if key in given}
    states = plain_states(folder, given["input_ids"], 2, **types)
    assert_same(found[0], states[torch.tensor(given["special_tokens_mask"]) == 0].mean(0))


@pytest.mark.parametrize("tokens", [None, "all"])
def test_two_spans_are_pooled_apart_and_joined(chat_model, tokens):
    spans = [(4, 7), (15, 22)]
    both = row("The cat sat on the mat", span=spans[0], second_span=spans[1])
    alone = read(chat_model, [row(both.text, span=span) for span in spans], tokens=tokens)[1]
    assert_same(read(chat_model, [both], tokens=tokens)[1], alone.view(1, -1))


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_text_past_the_window_keeps_a_vector_for_each_token(tiny_models, name):
    long = row("The cat sat on the mat , " * 20 + "cat")
    located, found = read(tiny_models[name], [long], "attention")
    [text] = located.texts
    assert len(found) == len(text.words) > 64
    if name == "gpt2":
        assert_same(found[:60], plain_states(tiny_models[name], text.tokens.ids[:61], 2)[1:])
    # The last window has the model's special tokens at both its ends, as the first does.
    ids, size = text.tokens.ids, 63 if name == "gpt2" else 62
    last = plain_states(tiny_models[name], [ids[0], *ids[-size:]], 2)
    assert_same(found[-1], last[-1 if name == "gpt2" else -2])


def test_what_cannot_be_read_is_refused_with_its_line(tiny_models, chat_model):
    cases = [
        (HuggingFaceBackbone(tiny_models["gpt2"]), row(messages=TURNS), None, "no chat template"),
        (LstmBackbone("demo"), row(messages=TURNS), None, "no chat template"),
        (HuggingFaceBackbone(chat_model), row("plain"), "user", "needs chats"),
        (HuggingFaceBackbone(chat_model), row(messages=chat("a")), "assistant", "no token to read"),
    ]
    for backbone, given, tokens, message in cases:
        with pytest.raises(UserError, match=f"line 7: .*{message}"):
            Locator(backbone, tokens=tokens).locate([given])


def test_a_plain_text_follows_its_history_and_its_span_is_in_the_last_turn(chat_model):
    columns = {"history": [["a cat", "The dog"]]}
    rows = [row("a cat", span=span, chat_columns=columns) for span in [(0, 5), (2, 5)]]
    whole, marked = read(chat_model, rows, chat=True)[0].texts
    assert list(whole.tokens.ids) == template_ids(chat_model, chat("a cat", "The dog", "a cat"))[1]
    assert marked.spans[-1][1] == marked.string.rindex("cat") + len("cat")
