"""A saved probe that steers or erases in the user's own model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from architectures import TINY
from plain_hooks import hooked, load, log2_p
from tiny_models import BLOCKS, WIDTH, assert_same

import lightprobe
from backbones import UserError
from backbones.hf.live_editing import editing_live
from datamodules.treebanks.loading import SAMPLE_FOLDER
from lightprobe.inference.saved_probe import ProbeEdits

PROMPTS = ["The cat sat on the mat", "She"]
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}
pytestmark = pytest.mark.slow


def hooks_on(model):
    parts = list(model.modules())
    counts = (len(part._forward_hooks) + len(part._forward_pre_hooks) for part in parts)
    return sum(counts) + sum("forward" in vars(part) for part in parts)


def turn(states):
    return states + 0.5 * states.flip(-1)


@pytest.fixture(scope="module")
def trained(tiny_models, tmp_path_factory):
    """The folder of a run on a model in memory, and what it did to that model's hooks."""
    folder, (model, tokenizer) = tmp_path_factory.mktemp("run"), load(tiny_models["llama"])
    settings = {
        "backbone.layer": 1,
        "backbone.name": tiny_models["llama"],
        "output": folder / "out",
    }
    settings |= {"interventions": ["erase", "steer"], "wandb.mode": "disabled", "text_only": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTPROBE_CACHE", str(folder / "cache"))
        lightprobe.run("steer_number", settings, model=model, tokenizer=tokenizer)
    return folder / "out", hooks_on(model)


@pytest.fixture
def probe(trained):
    return lightprobe.load_probe(trained[0])


def test_a_run_leaves_no_hook(trained):
    assert trained[1] == 0


@torch.no_grad()
def test_strength_one_is_the_distance_between_the_class_means(tiny_models, probe):
    model, tokenizer = load(tiny_models["llama"])
    table = pd.read_csv(SAMPLE_FOLDER / "subjects.csv").query("split == 'train'")

    def states(text):
        ids = tokenizer(text, return_tensors="pt")
        return model(**ids, output_hidden_states=True).hidden_states[1][0]

    first, second = (
        torch.stack([states(text)[-1] for text in table["text"][table["label"] == name]]).mean(0)
        for name in probe.classes
    )
    clean = states(PROMPTS[0])
    with probe.steer(model, strength=2):
        moved = states(PROMPTS[0]) - clean
    assert not moved[0].any()
    assert_same(moved[1:], 2 * (second - first).expand(len(moved) - 1, -1))


def test_erasing_and_steering_nest_and_leave_nothing_behind_after_an_error(tiny_models, probe):
    model, tokenizer = load(tiny_models["llama"])
    ids, step = tokenizer(PROMPTS[0])["input_ids"], probe.edits.step(probe.direction)
    clean, rest = log2_p(model, ids), range(1, len(ids))
    expected = log2_p(model, ids, 1, lambda states: probe.edits.eraser(states - step), rest)
    model.train()
    with probe.erase(model), probe.steer(model, -1):
        assert model.training
        assert log2_p(model, ids) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(IndexError), probe.steer(model):
        model(torch.tensor([[10**6]]))
    assert hooks_on(model) == 0
    assert (log2_p(model, ids) == clean).all()
    assert abs(expected - clean).max() > 0.01


@pytest.mark.parametrize(
    ("name", "layer"), [("llama", 0), ("gpt2", 2), ("gpt2", BLOCKS), ("llava", 1), ("mamba", 1)]
)
def test_generated_tokens_are_edited_with_the_cache_and_left_padding(architectures, name, layer):
    model, tokenizer = load(architectures[name], TINY[name].head)
    tokenizer.pad_token = tokenizer.eos_token
    # The first prompt has a second start token, and the other has none. Both are edited.
    rows = [tokenizer(prompt, add_special_tokens=False)["input_ids"] for prompt in PROMPTS]
    rows[0] = [tokenizer.bos_token_id, *rows[0], tokenizer.bos_token_id]
    batch = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt")
    with editing_live(model, layer, turn):
        done = model.generate(**batch, **GREEDY)
    assert hooks_on(model) == 0
    for row, first in enumerate((1, 0)):
        ids = rows[row] + done.sequences[row, -4:-1].tolist()
        expected = log2_p(model, ids, layer, turn, range(first, len(ids)))[-4:]
        found = torch.stack(done.logits)[:, row].log_softmax(-1) / torch.tensor(2).log()
        assert found.numpy() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("llama", {"cache_implementation": "static"}), ("mamba", {})],
)
def test_only_the_first_token_of_a_chat_is_spared(architectures, name, options):
    model, ids = load(architectures[name], TINY[name].head)[0], [300, 301, 302]
    with editing_live(model, 1, turn, spares_first_token=True):
        done = model.generate(torch.tensor([ids]), **GREEDY, **options)
    ids = done.sequences[0, :-1].tolist()
    expected = log2_p(model, ids, 1, turn, range(1, len(ids)))[-4:]
    found = torch.cat(done.logits).log_softmax(-1) / torch.tensor(2).log()
    assert found.numpy() == pytest.approx(expected, abs=2e-3)


def test_a_masked_model_with_no_head_keeps_its_first_token(tiny_models):
    model, tokenizer = load(tiny_models["bert"], "AutoModel")
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    with editing_live(model, 1, turn):
        found = model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    with hooked(model, 1, lambda states: torch.cat([states[:, :1], turn(states[:, 1:])], dim=1)):
        assert_same(found, model(**batch).last_hidden_state)


@pytest.mark.filterwarnings("ignore:This probe was trained on")
def test_a_peft_model_in_bfloat16_is_steered(tiny_models, probe):
    import peft

    plain = load(tiny_models["llama"])[0].bfloat16()
    model, ids = peft.get_peft_model(plain, peft.LoraConfig()), torch.tensor([[1, 300, 301]])
    clean = model(input_ids=ids).logits
    with probe.steer(model, 5):
        moved = (model(input_ids=ids).logits != clean).any(-1)
    assert moved.tolist() == [[False, True, True]]


def test_a_model_that_was_compiled_before_is_steered(tiny_models, probe):
    model, ids = load(tiny_models["llama"])[0], torch.tensor([[1, 300, 301]])
    model = torch.compile(model, backend="eager")
    clean = model(ids, use_cache=False).logits
    with probe.steer(model, 5):
        assert (model(ids, use_cache=False).logits - clean).abs().max() > 0.01


def test_what_cannot_be_edited_is_refused(tiny_models, probe):
    model = load(tiny_models["gpt2"])[0]
    with pytest.warns(UserWarning, match="may mean nothing there"), probe.steer(model):
        pass
    with pytest.raises(UserError, match="model of transformers"), probe.steer(torch.nn.LSTM(2, 2)):
        pass
    with pytest.raises(UserError, match="finite"):
        probe.steer(model, float("nan"))
    probe.edits.widths = torch.tensor([WIDTH] * 13)
    with pytest.raises(UserError, match="layers 0 to 12"), probe.erase(model):
        pass
    probe.edits = ProbeEdits()  # As an earlier release left it.
    with pytest.raises(UserError, match=r"interventions=\[erase\]"):
        probe.erase(model)
    with pytest.raises(UserError, match="no class means"):
        probe.steer(model)


def logits_of(model, length):
    with torch.no_grad():
        return model(torch.tensor([[1, *range(300, 300 + length)]])).logits


def test_threads_inside_one_block_are_all_steered(tiny_models, probe):
    model, lengths = load(tiny_models["llama"])[0], [2, 9, 5, 14] * 25
    with probe.steer(model, 5):
        expected = {length: logits_of(model, length) for length in set(lengths)}
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(lambda length: logits_of(model, length), lengths))
    for length, logits in zip(lengths, found, strict=True):
        assert_same(logits, expected[length])
    assert (expected[2] - logits_of(model, 2)).abs().max() > 0.01


def test_each_thread_gets_only_its_own_block(tiny_models, probe):
    model, all_open = load(tiny_models["llama"])[0], threading.Barrier(3, timeout=60)
    edits = [
        lambda: probe.steer(model, 5),
        lambda: probe.steer(model, -3),
        lambda: probe.erase(model),
    ]

    def answers(edit, wait=lambda: None):
        with edit():
            wait()
            found = [logits_of(model, 6)]
        for _ in range(8):  # Blocks now open and close while other threads run the model.
            with edit():
                found.append(logits_of(model, 6))
        return torch.cat(found)

    expected = [answers(edit) for edit in edits]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(answers, edits, [all_open.wait] * 3))
    assert_same(found, expected)
    assert hooks_on(model) == 0


def test_a_workers_block_holds_for_the_threads_it_starts_and_not_for_the_main_one(
    tiny_models, probe
):
    model = load(tiny_models["llama"])[0]
    clean, block = logits_of(model, 6), probe.steer(model, 5)

    def on_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(logits_of, model, 6).result()

    with ThreadPoolExecutor(1) as worker:
        worker.submit(block.__enter__).result()
        try:
            steered = worker.submit(logits_of, model, 6).result()
            assert_same(worker.submit(on_a_new_thread).result(), steered)
            assert_same(logits_of(model, 6), clean)
            with probe.erase(model), pytest.raises(UserError, match="whose edit"):
                on_a_new_thread()
        finally:
            worker.submit(block.__exit__, None, None, None).result()
    assert (steered - clean).abs().max() > 0.01
