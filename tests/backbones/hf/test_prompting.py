"""Scores of answers, against one plain forward pass for each prompt and answer."""

import re
import shutil

import pytest
import torch
import transformers
from tiny_models import CPU, assert_same

from backbones.hf.architectures import QUIRKS, Quirks
from backbones.hf.backbone import HuggingFaceBackbone
from backbones.hf.editor import HuggingFaceEditor
from lightprobe_core.errors import UserError

BEFORE = ["The number in cat is", "The number in singing is", "A dog :"]
PROMPTS = [f"{before} {{answer}} ." for before in BEFORE]
ANSWERS = ["1", "7", "12", "17", "345"]


def scores_of(folder, prompts=PROMPTS, device=CPU, **options):
    return HuggingFaceBackbone(str(folder), **options).score_answers(prompts, ANSWERS, device)


def load(folder, auto_class):
    return transformers.AutoTokenizer.from_pretrained(folder), auto_class.from_pretrained(folder)


@torch.no_grad()
def table(score):
    return torch.tensor([[score(before, answer) for answer in ANSWERS] for before in BEFORE])


def plain_ids(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def whole_number(tokenizer, logits, ids, start):
    """The log-probability of `ids[start:]`, and of no further digit after them."""
    log_p = logits[0].log_softmax(-1)
    digits = [id_ for token, id_ in tokenizer.get_vocab().items() if re.match("[0-9]", token)]
    tokens = sum(log_p[index - 1, ids[index]] for index in range(start, len(ids)))
    return tokens + torch.log1p(-log_p[-1, digits].exp().sum())


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_masked_model_fills_one_mask_for_each_token(tiny_models, name):
    tokenizer, model = load(tiny_models[name], transformers.AutoModelForMaskedLM)
    assert len(plain_ids(tokenizer, " 345")) >= 3

    def score(before, answer):
        ids = torch.tensor(tokenizer(f"{before} {answer} .").input_ids)
        start = 1 + len(plain_ids(tokenizer, before))
        slot = torch.arange(start, start + len(plain_ids(tokenizer, f" {answer}")))
        logits = model(ids.index_fill(0, slot, tokenizer.mask_token_id)[None]).logits
        return logits[0].log_softmax(-1)[slot, ids[slot]].sum()

    assert_same(scores_of(tiny_models[name]), table(score))


@pytest.mark.parametrize("as_tree", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "rinna", "llama"])
def test_a_causal_model_continues_the_text(tiny_models, tmp_path, monkeypatch, name, as_tree):
    ignore = shutil.ignore_patterns("chat_template*")
    folder = shutil.copytree(tiny_models[name], tmp_path / name, ignore=ignore)
    tokenizer, model = load(folder, transformers.AutoModelForCausalLM)
    monkeypatch.setitem(QUIRKS, model.config.model_type, Quirks(attends_in_trees=as_tree))

    def score(before, answer):
        ids = [tokenizer.bos_token_id, *plain_ids(tokenizer, f"{before} {answer}")]
        start = 1 + len(plain_ids(tokenizer, before))
        return whole_number(tokenizer, model(torch.tensor([ids])).logits, ids, start)

    assert_same(scores_of(folder), table(score))


def test_a_chat_model_answers_in_its_own_turn(tiny_models):
    tokenizer, model = load(tiny_models["llama"], transformers.AutoModelForCausalLM)

    def score(before, answer):
        turn = f"<s>[INST] {before} [/INST]"
        ids, start = plain_ids(tokenizer, f"{turn} {answer}"), len(plain_ids(tokenizer, turn))
        return whole_number(tokenizer, model(torch.tensor([ids])).logits, ids, start)

    assert_same(scores_of(tiny_models["llama"]), table(score))


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_an_encoder_decoder_writes_what_fills_the_gap(tiny_models, name):
    tokenizer, model = load(tiny_models[name], transformers.AutoModelForSeq2SeqLM)

    def score(before, answer):
        gap = "<extra_id_0>" if name == "t5" else "<mask>"
        source = tokenizer(f"{before}{gap} .", return_tensors="pt").input_ids
        lead = plain_ids(tokenizer, gap if name == "t5" else f"<s>{before}")
        ids = [model.config.decoder_start_token_id, *lead, *plain_ids(tokenizer, f" {answer}")]
        logits = model(source, decoder_input_ids=torch.tensor([ids])).logits
        return whole_number(tokenizer, logits, ids, 1 + len(lead))

    assert_same(scores_of(tiny_models[name]), table(score))


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5"])
def test_scores_do_not_depend_on_the_other_prompts(tiny_models, name):
    alone = [scores_of(tiny_models[name], [prompt]) for prompt in PROMPTS]
    assert_same(scores_of(tiny_models[name]), torch.cat(alone))


@pytest.mark.parametrize(("name", "word"), [("bert", "[MASK]"), ("llama", "</s>")])
def test_a_special_token_or_a_slot_in_the_word_is_text(tiny_models, name, word):
    backbone = HuggingFaceBackbone(tiny_models[name])
    model, inputs = backbone._model(CPU, lm_head=True), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: inputs.extend(args[0]))
    scores = backbone.score_answers([f"{word} {{answer}} is {{answer}} ."], ["1"], CPU)
    [ids] = inputs
    tokens = backbone._checkpoint.tokenizer.convert_ids_to_tokens(ids.tolist())
    assert tokens.count(word) == (name == "bert")  # The one mask is the slot.
    assert tokens.count("{") == 1
    assert scores.isfinite().all()


@pytest.mark.parametrize(
    ("name", "prompt", "message"),
    [
        ("bert", "No slot .", r"has no \{answer\}"),
        ("bert", "the " * 70 + "{answer}", "reads at most 64"),
        ("gpt2", "the " * 70 + "{answer}", "reads at most 64"),
        ("gpt2", "{answer} cats", "needs some text before"),
        ("canine", PROMPTS[0], "no head that can answer"),
        ("xlnet", PROMPTS[0], "no head that can answer"),
    ],
)
def test_a_prompt_that_cannot_be_scored_is_refused(tiny_models, name, prompt, message):
    with pytest.raises(UserError, match=message):
        scores_of(tiny_models[name], [prompt], start_token=False)


def test_a_chat_template_that_refuses_the_prompt_is_quoted(tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models["llama"], tmp_path / "strict")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('No system message') }}")
    with pytest.raises(UserError, match="refuses it: No system message"):
        scores_of(folder)


def test_a_checkpoint_without_its_head_is_refused(tiny_models, tmp_path):
    for part in load(tiny_models["bert"], transformers.AutoModel):
        part.save_pretrained(tmp_path / "headless")
    with pytest.raises(UserError, match=r"missing from its checkpoint.*cls\."):
        scores_of(tmp_path / "headless")


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5", "bart"])
def test_a_gpu_gives_the_cpus_scores(tiny_models, name):
    found = scores_of(tiny_models[name], device=torch.device("cuda"))
    torch.testing.assert_close(found, scores_of(tiny_models[name]), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_pass_that_runs_out_of_memory_is_halved(tiny_models, name, monkeypatch):
    wanted, most, run = scores_of(tiny_models[name]), 1, HuggingFaceEditor.run

    def with_little_memory(editor, queries, edits):
        if len({query.text for query in queries}) > most:
            raise torch.OutOfMemoryError
        return run(editor, queries, edits)

    monkeypatch.setattr(HuggingFaceEditor, "run", with_little_memory)
    assert_same(scores_of(tiny_models[name]), wanted)
    most = 0
    with pytest.raises(UserError, match="too little memory for one prompt"):
        scores_of(tiny_models[name])


def test_a_prompt_longer_than_a_sliding_window_is_read_through_it(tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models["gpt2"], tmp_path / "mistral")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(
        vocab_size=len(tokenizer), sliding_window=3, initializer_range=0.2, **sizes, **heads
    )
    torch.manual_seed(0)
    model = transformers.MistralForCausalLM(config).eval()
    model.save_pretrained(folder)

    def score(before, answer):
        ids = [tokenizer.bos_token_id, *plain_ids(tokenizer, f"{before} {answer}")]
        start = 1 + len(plain_ids(tokenizer, before))
        return whole_number(tokenizer, model(torch.tensor([ids])).logits, ids, start)

    assert_same(scores_of(folder), table(score))
