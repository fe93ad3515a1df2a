import numpy as np
import pytest
import torch
import transformers
from architectures import NAMES, TINY
from chats import chat_model  # noqa: F401
from plain_hooks import load, log2_p
from tiny_models import BLOCKS, CORPUS, CPU, WIDTH, WINDOW, assert_same, encode

from backbones import HuggingFaceBackbone, LoadedBackbone, Text, UserError
from backbones.conversation import Conversation
from backbones.editor import Edit
from backbones.hf.edit_points import find_edit_points
from backbones.hf.hooks import HookPoint
from backbones.hf.states import StateReader
from backbones.scoring import NO_WORD, ProbedText, answer_bits, token_losses
from datamodules.tables.locating import Locator
from datamodules.tables.rows import Row

TEXTS = [Text.from_words(line.split()[:n]) for line, n in zip(CORPUS, (9, 8, 3), strict=False)]
PROMPTS = [ProbedText(text, (0, len(text.words))) for text in TEXTS]
LAYERS = range(BLOCKS + 1)
REFUSED = {"t5": "encoder-decoder", "gemma2_both_ways": "neither", "gemma3_both_ways": "neither"}
pytestmark = pytest.mark.slow


def turn(states, _=None):
    """An edit that depends on the state, and that no norm undoes."""
    return states + 0.5 * states.flip(-1)


def same(states, _):
    return states


def close(expected):
    return pytest.approx(np.array(expected), abs=2e-3)


def plain_losses(model, editor, texts, layer):
    """Of a causal model."""
    bits = []
    for tokenized in editor.tokenize(texts):
        start, ids = len(tokenized.prefix), [*tokenized.prefix, *tokenized.ids, *tokenized.suffix]
        log_p = log2_p(model, ids, layer, turn, range(start, start + len(tokenized.ids)))
        bits += [-log_p[n - 1, ids[n]] for n in range(1, len(ids))]
    return bits


def plain_answer(model, editor, text, answer, layer, places, **inputs):
    [tokenized], ids = editor.tokenize([text]), editor.answer_ids(answer, text)
    opening, is_causal = [*tokenized.prefix, *tokenized.ids], editor.mask_id is None
    given = [*opening, *(ids if is_causal else [editor.mask_id] * len(ids)), *tokenized.suffix]
    read = list(range(len(tokenized.prefix), len(opening)))[places]
    log_p = log2_p(model, given, layer, turn, read, **inputs)
    return sum(log_p[len(opening) + n - is_causal, id_] for n, id_ in enumerate(ids))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in REFUSED])
def test_every_layer_of_every_architecture(architectures, name):
    backbone = HuggingFaceBackbone(architectures[name], pooling="last")
    editor, (model, _) = backbone.editor(CPU), load(architectures[name], TINY[name].head)
    idle, real = ([Edit(layer, change) for layer in LAYERS] for change in (same, turn))

    # An edit that does nothing gives exactly the clean loss, and a real one that of a plain hook.
    found = token_losses(editor, TEXTS, idle + real, seed=0)
    clean, unchanged, changed = np.split(found.bits, [1, 1 + len(LAYERS)])
    assert (unchanged == clean).all()
    assert (np.abs(changed - clean).max(1) > 1e-2).all()
    if TINY[name].causal:
        assert changed == close([plain_losses(model, editor, TEXTS, n) for n in LAYERS])

    # So too for answers of one token and of several, where only the last token is edited.
    seen, answers = {layer: {} for layer in LAYERS}, [" the", " singing cats"]

    def watch(layer):
        def note(states, rows):
            seen[layer].update(zip(rows.tolist(), states, strict=True))
            return states

        return Edit(layer, note)

    bits = answer_bits(editor, PROMPTS, answers, [*map(watch, LAYERS), *real], "last")
    clean, unchanged, changed = np.split(bits, [1, 1 + len(LAYERS)])
    assert (unchanged == clean).all()
    last = slice(-1, None)
    assert changed[:, 1] == close(
        [[plain_answer(model, editor, TEXTS[1], text, n, last) for text in answers] for n in LAYERS]
    )
    if TINY[name].causal:  # What is edited is what a probe reads.
        for row, vectors in enumerate(encode(backbone, TEXTS)[0]):
            assert_same(torch.stack([seen[layer][row] for layer in LAYERS]), vectors[:, -1])


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_predicts_no_token_is_refused_unloaded(architectures, name):
    backbone = HuggingFaceBackbone(architectures[name])
    with pytest.raises(UserError, match=REFUSED[name]):
        backbone.editor(CPU)
    assert not backbone._models


def test_a_masked_model_is_scored_on_a_seeded_share_of_its_tokens(tiny_models):
    editor = HuggingFaceBackbone(tiny_models["bert"]).editor(CPU)
    model, tokenizer = load(tiny_models["bert"], "AutoModelForMaskedLM")
    words = "The cat sat on the mat , and the dog".split()  # noqa: SIM905
    found, again, other = (
        token_losses(editor, [Text.from_words(words)] * 10, [Edit(1, turn)], seed)
        for seed in (0, 0, 1)
    )
    assert len(found.words) == 15
    assert found.words.tolist() == again.words.tolist() != other.words.tolist()
    gold, expected = tokenizer(" ".join(words))["input_ids"], []
    for text in np.unique(found.texts):
        places = found.words[found.texts == text] - 10 * text + 1
        ids = [tokenizer.mask_token_id if n in places else id_ for n, id_ in enumerate(gold)]
        both = [log2_p(model, ids, 1, change, range(1, 11)) for change in (None, turn)]
        expected += [[-log_p[n, gold[n]] for log_p in both] for n in places]
    assert close(expected) == found.bits.T


@pytest.mark.parametrize(("pooling", "places"), [("mean", slice(None)), ("first", slice(1))])
def test_the_tokens_that_are_pooled_are_the_ones_edited(tiny_models, pooling, places):
    editor = HuggingFaceBackbone(tiny_models["llama"]).editor(CPU)
    model, tokenizer = load(tiny_models["llama"])
    whole = tokenizer(TEXTS[0].string + " is")["input_ids"]
    [tokenized] = editor.tokenize(TEXTS[:1])
    assert [*tokenized.prefix, *tokenized.ids, *editor.answer_ids(" is", TEXTS[0])] == whole
    bits = answer_bits(editor, PROMPTS, [" is"], [Edit(1, turn)], pooling)
    assert bits[1, :, 0] == close(
        [plain_answer(model, editor, text, " is", 1, places) for text in TEXTS]
    )


def test_a_pair_keeps_its_token_types(tiny_models):
    backbone = HuggingFaceBackbone(tiny_models["bert"])
    model, tokenizer = load(tiny_models["bert"], "AutoModelForMaskedLM")
    row = Row("The cat\nthe dog", (0, 15), "a", "row", pair=("The cat", "the dog"))
    text, [words] = Locator(backbone).read(row)
    bits = answer_bits(
        backbone.editor(CPU), [ProbedText(text, words)], [" is"], [Edit(2, turn)], "mean"
    )
    given = tokenizer("The cat", "the dog [MASK]", return_token_type_ids=True)
    types = torch.tensor([given["token_type_ids"]])
    log_p = log2_p(model, given["input_ids"], 2, turn, [1, 2, 4, 5], token_type_ids=types)
    assert bits[1].item() == close(log_p[6, tokenizer.vocab["is"]])


def test_a_chat_is_edited_after_its_start_token_and_its_markers_are_not_scored(tiny_models):
    backbone = HuggingFaceBackbone(tiny_models["llama"])
    model, tokenizer = load(tiny_models["llama"])
    chat = Conversation.of_turns("The cat", "sat")
    text, _ = Locator(backbone, tokens="assistant").read(Row("x", (0, 1), "a", "row", chat=chat))
    found, ids = token_losses(backbone.editor(CPU), [text], [Edit(1, turn)], 0), text.tokens.ids
    assert (ids[0], ids[-1]) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
    log_p = log2_p(model, ids, 1, turn, range(1, len(ids)))
    assert found.bits[1] == close([-log_p[n - 1, ids[n]] for n in range(1, len(ids) - 1)])
    assert np.flatnonzero(found.words != NO_WORD).tolist() == [
        n - 1 for n in range(*text.tokens.of_words[0])
    ]


def test_a_chat_without_a_start_token_keeps_its_first_token(chat_model):  # noqa: F811
    backbone, (model, tokenizer) = HuggingFaceBackbone(chat_model), load(chat_model)
    row = Row("x", (0, 1), "a", "row", chat=Conversation.of_turns("The cat", "sat"))
    text, _ = Locator(backbone).read(row)
    found, ids = token_losses(backbone.editor(CPU), [text], [Edit(1, turn)], 0), text.tokens.ids
    assert ids[0] != tokenizer.bos_token_id
    log_p = log2_p(model, ids, 1, turn, range(1, len(ids)))
    scored = [n for n, id_ in enumerate(ids) if id_ not in tokenizer.all_special_ids]
    assert found.bits[1] == close([-log_p[n - 1, ids[n]] for n in scored])


@pytest.mark.parametrize("start_token", [True, False])
def test_a_long_text_is_scored_in_windows(tiny_models, start_token):
    editor = HuggingFaceBackbone(tiny_models["gpt2"], start_token=start_token).editor(CPU)
    (model, _), text = load(tiny_models["gpt2"]), Text.from_words(" ".join(CORPUS[:6]).split())
    [tokenized], found = editor.tokenize([text]), token_losses(editor, [text], [Edit(2, turn)], 0)
    assert len(found.words) == len(tokenized.ids) - (not start_token) > 2 * WINDOW
    ids = [*tokenized.prefix, *tokenized.ids[start_token - WINDOW :]]
    log_p = log2_p(model, ids, 2, turn, range(start_token, WINDOW))
    assert found.bits[1, -1] == close(-log_p[-2, ids[-1]])
    with pytest.raises(UserError, match="cannot see both"):
        answer_bits(editor, [ProbedText(text, (0, 1))], [" is"], [], "last")


def test_no_work_is_done_twice(tiny_models):
    backbone = HuggingFaceBackbone(tiny_models["gpt2"])
    editor, model = backbone.editor(CPU), backbone._model(CPU, lm_head=True)
    edits, tokens = [Edit(2, turn)] * 10, {}
    answer_bits(editor, PROMPTS, [" the", " cat"], edits, "last")  # The trials come first.

    def count(module, args, _):
        tokens.setdefault(module, []).append(args[0].shape[:2].numel())

    low, high = model.transformer.h[1].mlp, model.transformer.h[2].mlp
    for module in (low, high, model.lm_head):
        module.register_forward_hook(count)
    answer_bits(editor, PROMPTS, [" the", " cat"], edits, "last")
    assert len(tokens[low]) == 3  # The whole texts, their openings, and the rest.
    assert tokens[high][3:] == [len(PROMPTS)] * 10
    assert max(tokens[model.lm_head]) == len(PROMPTS)


def tiny(tiny_models, config, head):
    _, tokenizer = load(tiny_models["bert"], "AutoModelForMaskedLM")
    config.vocab_size = len(tokenizer)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return LoadedBackbone(head(config).eval(), tokenizer)


def test_layers_that_share_one_module_are_told_apart(tiny_models):
    sizes = {"hidden_size": WIDTH, "embedding_size": 8, "intermediate_size": WIDTH}
    config = transformers.AlbertConfig(
        num_hidden_layers=BLOCKS, num_attention_heads=2, initializer_range=0.2, **sizes
    )
    backbone, seen = tiny(tiny_models, config, transformers.AlbertForMaskedLM), {}
    edits = [Edit(n, lambda states, _, n=n: turn(seen.setdefault(n, states))) for n in LAYERS]
    found = answer_bits(backbone.editor(CPU), PROMPTS[2:], [" is"], edits, "mean")
    ids = backbone._checkpoint.tokenizer(TEXTS[2].string + " [MASK]", return_tensors="pt")
    states = backbone.model(**ids, output_hidden_states=True).hidden_states
    assert_same([seen[n] for n in LAYERS], [state[0, 1:-2] for state in states])
    assert len(np.unique(found[:-1])) == len(LAYERS)


def test_blocks_are_run_again_if_those_above_need_more_than_their_outputs(tiny_models):
    model, tokenizer = load(tiny_models["gpt2"])
    passed = []
    model.transformer.h[0].mlp.register_forward_hook(lambda _, args, output: passed.append(output))
    model.transformer.h[2].mlp.register_forward_hook(lambda _, args, output: output + passed.pop())
    model.transformer.register_forward_pre_hook(lambda *_: passed.clear())
    editor = LoadedBackbone(model, tokenizer).editor(CPU)
    found = token_losses(editor, TEXTS, [Edit(1, turn)], 0)
    assert found.bits[1] == close(plain_losses(model, editor, TEXTS, 1))


def test_a_layer_that_no_module_hands_on_is_refused(tiny_models, monkeypatch):
    backbone, read = HuggingFaceBackbone(tiny_models["gpt2"]), StateReader.__call__
    model = backbone._model(CPU, lm_head=True)
    assert find_edit_points(model, backbone._architecture).point(BLOCKS) == HookPoint(
        "transformer.ln_f"
    )
    monkeypatch.setattr(
        StateReader,
        "__call__",
        lambda *args: (states := read(*args)) | {BLOCKS: 2 * states[BLOCKS]},
    )
    with pytest.raises(UserError, match=f"Layer {BLOCKS} of a gpt2 model cannot be edited"):
        token_losses(backbone.editor(CPU), TEXTS, [Edit(BLOCKS, turn)], 0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_gpu_gives_the_same_answers(tiny_models, name):
    edits = [Edit(layer, turn) for layer in LAYERS]
    on_cpu, on_gpu = (
        answer_bits(editor, PROMPTS, [" the", " singing"], edits, "last")
        for device in (CPU, torch.device("cuda"))
        for editor in [HuggingFaceBackbone(tiny_models[name]).editor(device)]
    )
    assert on_gpu == close(on_cpu)
