"""A watch gives the scores that `predict` gives for the same texts, or refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from chats import chat
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightprobe
from backbones import UserError
from backbones.hf.growing_text import Choice
from lightprobe.config import registry
from lightprobe.inference.networks import Network
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.inference.watched_model import WatchedModel

LONG = "The man in the garden is running by the sea shore, and the dog sat on the mat. " * 4
PLAIN = ["The cat", "We don't pay 1,000.5 in the U.S. for a naïve 猫\n\n  or two...", LONG.strip()]
CHATS = [
    chat("The cat", "sat"),
    chat("A dog?", "It is running.", "And the naïve 猫?", "It sat.", system="Be brief"),
    chat("The sea", LONG + LONG[:60], "Why", "A book"),
]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Nothing is flagged")]


@pytest.fixture(scope="module")
def model(chat_model):
    return AutoModelForCausalLM.from_pretrained(chat_model)


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    tokenizer = AutoTokenizer.from_pretrained(chat_model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@pytest.fixture(scope="module")
def make(run):
    """Probes with random weights, so that every token counts, in the record of a trained one."""
    trained = lightprobe.load_probe(run)

    def make(kind="linear", pooling="mean", tokens=None, chats=True, layers=(), **changes):
        record, width = trained.record, len(trained.mean)
        options = record.model.options | {"pooling": pooling, "window": None}
        options |= changes.pop("options", {})
        classes = changes.setdefault("classes", record.classes)
        sizes = width * (len(layers) or 1), len(classes) or 1
        hidden = {"hidden": 8, "layers": 1} if kind == "mlp" else {}
        network = Network(kind, hidden, *sizes, mixed_layers=layers)
        pooling = "attention" if kind in ("attention", "rolling") else pooling
        texts = replace(record.texts, pooling=pooling, tokens=tokens, reads_chats=chats)
        read = replace(record.model, options=options, layer=None if layers else 2)
        record = replace(record, network=network, texts=texts, model=read, **changes)
        networks = [network.build() for _ in record.heads]
        probe = SavedProbe(record, networks, None, trained.mean, torch.ones(width))
        generator = torch.Generator().manual_seed(0)
        for weight in probe.requires_grad_(False).parameters():
            weight.normal_(std=0.05 if layers and weight.ndim == 1 else 1, generator=generator)
        probe.edits = trained.edits
        return probe

    return make


def inputs_of(tokenizer, texts, prompts_reply=False):
    if isinstance(texts[0], str):
        strings = [tokenizer.bos_token + text for text in texts]
    else:
        strings = tokenizer.apply_chat_template(
            texts, tokenize=False, add_generation_prompt=prompts_reply
        )
    return tokenizer(strings, padding=True, return_tensors="pt", add_special_tokens=False)


def offline(probe, texts):
    odds = probe.predict(texts)
    return torch.tensor([line["score"] for line in odds])


@torch.no_grad()
def feed(model, inputs, first=None):
    """All at once, or `first` tokens and then one at a time."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    positions, cache, start = (mask.cumsum(1) - 1).clamp(min=0), None, 0
    for stop in range(first or ids.shape[1], ids.shape[1] + 1):
        part = {"input_ids": ids[:, start:stop], "position_ids": positions[:, start:stop]}
        cache = model(**part, attention_mask=mask[:, :stop], cache=cache, use_cache=True).cache
        start = stop


def generate(model, inputs, **options):
    options = {"max_new_tokens": 12, "do_sample": False} | options
    return model.generate(**inputs, pad_token_id=model.config.eos_token_id, **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0, equal_nan=True)


KINDS = [
    {"chats": False},
    {"chats": False, "pooling": "max", "kind": "mlp"},
    {"tokens": "assistant", "kind": "attention"},
    {"tokens": "assistant", "kind": "rolling"},
]
WAYS_OF_READING = [
    {"chats": False, "pooling": "first"},
    {"chats": False, "kind": "rolling"},
    {"pooling": "last"},
    {"pooling": "summary"},
    {"tokens": "user", "layers": (0, 2)},
    {"tokens": "all", "options": {"site": "attention"}},
]


def test_every_kind_of_probe_is_tried():
    built_in = {kind for kind, piece in registry.PROBES.items() if not piece.code}
    assert {keys.get("kind", "linear") for keys in KINDS} == built_in


@pytest.mark.parametrize("keys", KINDS + WAYS_OF_READING, ids=str)
def test_the_last_score_is_the_offline_one(make, model, tokenizer, keys):
    probe, texts = make(**keys), CHATS if keys.get("chats", True) else PLAIN
    expected, batch = offline(probe, texts), inputs_of(tokenizer, texts)
    assert expected.max() - expected.min() > 0.01 or keys.get("pooling") == "first"
    with probe.watch(model) as watch:
        feed(model, batch)
        assert_close(watch.scores[:, -1], expected)
        assert watch.scores[batch["attention_mask"] == 0].isnan().all()
        feed(model, inputs_of(tokenizer, texts[1:2]), first=1)
        assert_close(watch.scores[:, -1], expected[1:2])
        feed(model, batch, first=3 if keys in KINDS else batch["input_ids"].shape[1] - 12)
        assert_close(watch.scores[:, -1], expected)


def test_each_score_is_that_of_the_text_so_far(make, model, tokenizer):
    probe, inputs = make("rolling", tokens="assistant"), inputs_of(tokenizer, CHATS[1:2])
    with probe.watch(model) as watch:
        feed(model, inputs)
    ids, scores = inputs["input_ids"][0], watch.scores[0]
    first = int(scores.isnan().sum())
    assert tokenizer.decode(ids[:first]).endswith("A dog?<|end|>\n<|start|>assistant\n")
    stops = [first + 1, first + 3, len(ids) - 3]
    assert_close(
        scores[[n - 1 for n in stops]], offline(probe, [tokenizer.decode(ids[:n]) for n in stops])
    )


def test_more_classes_and_a_quantity(make, model, tokenizer):
    classes = make(classes=["a", "b", "c"], can_flag=False, has_positive=False)
    quantity = make(classes=[], answer="quantity", can_flag=False, has_positive=False)
    with classes.watch(model) as by_class, quantity.watch(model) as watch:
        feed(model, inputs_of(tokenizer, CHATS))
    assert_close(by_class.scores[:, -1].sigmoid(), classes.probabilities(CHATS))
    assert_close(watch.scores[:, -1], torch.tensor(quantity.label(CHATS)))
    assert watch.flagged is None
    with pytest.raises(UserError, match="two classes"):
        _ = watch.stop


def test_each_label_column_has_its_own_score(make, model, tokenizer):
    probe = make("attention", heads=["a", "b"], can_flag=False, has_positive=False)
    with probe.watch(model) as watch:
        feed(model, inputs_of(tokenizer, CHATS[:2]), first=30)
    lines = [[*line["probability_of_yes"].values()] for line in probe.predict(CHATS[:2])]
    assert_close(watch.scores[:, -1].sigmoid(), torch.tensor(lines))
    assert (watch.scores[:, -1].diff().abs() > 0.01).all()


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_a_flagged_reply_stops_and_the_others_go_on(make, model, tokenizer, options):
    prompts = inputs_of(tokenizer, [chat("The cat"), chat("Is the dog running?")], True)
    probe, size = make(pooling="max", tokens="assistant"), prompts["input_ids"].shape[1]
    with probe.watch(model) as watch:
        whole = generate(model, prompts, **options)
        scores = watch.scores
        mask = torch.cat([prompts["attention_mask"], torch.ones_like(whole[:, size:])], 1)
        feed(model, {"input_ids": whole[:, :-1], "attention_mask": mask[:, :-1]})
        assert_close(scores, watch.scores)
    assert torch.equal(whole, generate(model, prompts, **options))
    highest = scores[:, size:].amax(1)
    row, threshold = int(highest.argmax()), float(highest.mean())
    probe.record = replace(probe.record, threshold=threshold)
    with probe.watch(model) as watch:
        cut = generate(model, prompts, stopping_criteria=[watch.stop], **options)
    at = int((scores[row] > threshold).nonzero()[0])
    assert watch.flagged.tolist() == [row == 0, row == 1]
    assert torch.equal(cut[1 - row], whole[1 - row])
    assert cut[row, at + 2 :].unique().tolist() == [model.config.eos_token_id]
    assert watch.scores[row, at + 1 :].isnan().all()


def test_a_rolling_probe_fills_a_window_before_it_stops_a_reply(make, model, tokenizer):
    prompts = inputs_of(tokenizer, [chat("The cat")], True)
    for role, written in {"assistant": 11, "user": 1}.items():
        with make("rolling", tokens=role, threshold=-1e9).watch(model) as watch:
            ids = generate(model, prompts, stopping_criteria=[watch.stop], max_new_tokens=20)
        assert ids.shape[1] - prompts["input_ids"].shape[1] == written


def test_what_fills_a_finished_row_is_not_read(make, model, tokenizer):
    inputs = inputs_of(tokenizer, ["The cat" + tokenizer.eos_token * 4])
    with make("attention", chats=False).watch(model) as watch:
        feed(model, inputs, first=1)
    assert watch.scores[0, -4:].isnan().tolist() == [False, True, True, True]


@pytest.mark.parametrize("keys", KINDS, ids=str)
def test_threads_keep_their_own_scores(make, model, tokenizer, keys):
    probe, barrier = make(**keys), threading.Barrier(2, timeout=60)
    texts = (CHATS if keys.get("chats", True) else PLAIN)[:2]
    expected, inputs = offline(probe, texts), [inputs_of(tokenizer, [text]) for text in texts]

    def work(inputs, watch):
        barrier.wait()
        feed(model, inputs, first=2)
        barrier.wait()
        return watch.scores[0, -1]

    def in_its_own_block(inputs):
        with probe.watch(model) as watch:
            return work(inputs, watch)

    with ThreadPoolExecutor(2) as pool:
        assert_close(torch.stack([*pool.map(in_its_own_block, inputs)]), expected)
        with probe.watch(model) as watch:
            assert_close(torch.stack([*pool.map(work, inputs, [watch] * 2)]), expected)
            pool.submit(feed, model, inputs[0]).result()
    assert_close(watch.scores[0, -1], expected[0])


def test_it_reads_steered_states_and_leaves_no_hook(make, model, tokenizer):
    probe, inputs = make(pooling="last"), inputs_of(tokenizer, CHATS[:1])
    before = [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules()]
    with probe.steer(model, 5), probe.watch(model) as watch:
        feed(model, inputs)
    slope = (probe(probe.steering_step) - probe(0 * probe.steering_step)) @ torch.tensor([-1.0, 1])
    assert_close(watch.scores[:, -1], offline(probe, CHATS[:1]) + 5 * slope)
    hooks = [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules()]
    assert hooks == before


def test_what_it_cannot_serve_it_refuses(make, run, chat_model, model, tokenizer):
    probe, one, two = make(), inputs_of(tokenizer, CHATS[:1]), inputs_of(tokenizer, CHATS[:2])
    outside = model(**one, use_cache=True).cache
    bare = tokenizer("The cat sat", return_tensors="pt")
    started, twice = (inputs_of(tokenizer, [n * tokenizer.bos_token + "The cat"]) for n in (0, 1))
    cases = [
        (probe, "beam search", lambda: generate(model, one, num_beams=2)),
        (
            probe,
            "guidance",
            lambda: generate(model, one, guidance_scale=2, negative_prompt_ids=one["input_ids"]),
        ),
        (probe, "cache does not hold", lambda: model(one["input_ids"], cache=outside)),
        (probe, "input_ids", lambda: model(inputs_embeds=torch.zeros(1, 2, len(probe.mean)))),
        (probe, "position_ids", lambda: model(**two)),
        (probe, "apply_chat_template", lambda: model(**bare)),
        (make(chats=False), "start token", lambda: model(**bare)),
        (make(chats=False), "one more start token", lambda: model(**twice)),
        (make(chats=False, options={"start_token": False}), "one more", lambda: model(**started)),
        (lightprobe.load_probe(run), "at most 32 tokens", lambda: feed(model, two)),
        (make(options={"init": "random"}), "random weights", None),
    ]
    for watcher, message, call in cases:
        watcher.use_model(None, allow_other_weights=True)  # `make` changes how it reads.
        with pytest.raises(UserError, match=message), watcher.watch(model):
            call()
    probe, other = make(), AutoModelForCausalLM.from_pretrained(chat_model)
    with probe.watch(other) as watch, pytest.raises(UserError, match="false_positive_rate"):
        _ = watch.stop
    other.transformer.wte.weight.data += 0.01
    with pytest.raises(UserError, match="differs from that in: weights"), probe.watch(other):
        pass


def test_a_model_of_sentence_pieces_and_markers_in_plain_words(train, tiny_models):
    name = tiny_models["llama"]
    model, tokenizer = (
        kind.from_pretrained(name) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    cases = {None: ["12 cats don't sit.", "The dog"], "user": [chat("The cat", "sat")]}
    for role, texts in cases.items():
        keys = {"backbone.name": name, "data.tokens": role}
        probe = lightprobe.load_probe(train(keys, chats=bool(role)))
        for text in texts:
            with probe.watch(model) as watch:
                inputs = tokenizer(text) if role is None else tokenizer.apply_chat_template(text)
                feed(model, inputs.convert_to_tensors("pt", prepend_batch_axis=True), first=1)
            assert_close(watch.scores[:, -1], offline(probe, [text]))


def test_a_marker_that_passed_for_text_leaves_the_score(make, model, tokenizer, monkeypatch):
    """Its first token is read until its second shows what it is, and then no token is open."""
    choices = iter([Choice([(0, 1)], 1, 1), Choice([(0, 1)], 0, 0), Choice([], 0, 2)])
    chooser = SimpleNamespace(add=lambda ids: next(choices))
    monkeypatch.setattr(WatchedModel, "chooser", lambda *_: chooser)
    with make().watch(model) as watch:
        feed(model, tokenizer.pad({"input_ids": [[300, 301, 302]]}, return_tensors="pt"), first=1)
    text, with_marker, after = watch.scores[0].tolist()
    assert with_marker != text == after


def test_a_probe_of_prompts_and_replies_as_chats_can_watch(make, model, tokenizer):
    probe = make(tokens="assistant")
    columns = probe.record.texts.columns | {"text_column": ["prompt", "reply"]}
    probe.record = replace(
        probe.record, texts=replace(probe.record.texts, columns=columns, chat=True)
    )
    with probe.watch(model) as watch:
        feed(model, inputs_of(tokenizer, CHATS[:1]))
    assert_close(watch.scores[:, -1], offline(probe, [("The cat", "sat")]))
