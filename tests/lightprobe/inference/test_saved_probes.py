"""A saved probe holds its own way of reading, is refused if damaged, and serves several threads."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from chats import chat
from format_1 import save_in_format_1

import lightprobe
from backbones import HuggingFaceBackbone, UserError
from lightprobe.inference.saved_probe import SavedProbe

NOUNS = ["cat", "dog", "man", "mat", "sea", "book", "word", "shore", "garden", "number"]
TEXTS = [f"The {noun} {verb}" for noun in NOUNS for verb in ("sat", "is running")]
CHATS = [chat(text) for text in TEXTS]
pytestmark = pytest.mark.slow


@pytest.fixture
def probe(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lightprobe.load_probe(run)


def test_it_is_saved_to_a_string_and_answers_as_before(probe):
    probe.save("x")
    expected = probe.probabilities(CHATS)
    assert torch.equal(lightprobe.load_probe("x").probabilities(CHATS), expected)
    assert torch.equal(copy.deepcopy(lightprobe.load_probe("x")).probabilities(CHATS), expected)


def test_it_reads_in_its_own_window_through_any_backbone(probe, chat_model):
    long = [chat("The cat sat on the mat . " * 10)]
    expected = probe.probabilities(long)
    assert torch.equal(probe.probabilities(long, HuggingFaceBackbone(chat_model)), expected)
    whole = lightprobe.load_probe(save_in_format_1(probe, "old")).probabilities(long)
    assert not torch.allclose(whole.logit(), expected.logit(), atol=0.01)


def test_no_changed_byte_gives_another_probe(probe):
    probe.save("whole")
    content, refused = Path("whole").read_bytes(), 0
    places = range(0, len(content), 7)
    for place in places:
        Path("changed").write_bytes(
            content[:place] + bytes([content[place] ^ 3]) + content[place + 1 :]
        )
        try:
            loaded = lightprobe.load_probe("changed")
        except UserError:
            refused += 1
        else:
            assert loaded.record == probe.record
            torch.testing.assert_close(loaded.state_dict(), probe.state_dict(), atol=0, rtol=0)
    assert refused > 0.99 * len(places)


def linear_probe(probe, weight):
    """One of this weight [outputs, dim], such as a wide model's."""
    outputs, width = weight.shape
    layer = torch.nn.Linear(width, outputs)
    layer.weight.data = weight
    classes = [str(number) for number in range(outputs)]
    network = replace(probe.record.network, inputs=width, outputs=outputs)
    record = replace(probe.record, classes=classes, network=network)
    return SavedProbe(
        record, [torch.nn.Sequential(layer)], None, torch.ones(width), torch.full([width], 2.0)
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("shape", [(2, 32), (2, 256), (2, 576), (1, 576), (17, 768)])
def test_a_file_whose_last_kilobyte_is_zeroed_is_refused(probe, version, shape):
    wide, path = linear_probe(probe, torch.linspace(1, 2, shape[1]).repeat(shape[0], 1)), Path("p")
    if version == 1:
        save_in_format_1(wide, path, first_release=True)
    else:
        wide.save(path)
    assert lightprobe.load_probe(path).record.network.inputs == shape[1]
    path.write_bytes(path.read_bytes()[:-1024] + bytes(1024))
    with pytest.raises(UserError, match="damaged"):
        lightprobe.load_probe(path)


@pytest.mark.parametrize("zeros", [(slice(None),), (slice(None), slice(300, None)), (2,)])
def test_zeros_that_a_fit_can_give_are_no_damage(probe, zeros):
    weight = torch.ones(3, 576)
    weight[zeros] = 0
    path = save_in_format_1(linear_probe(probe, weight), "old")
    assert torch.equal(lightprobe.load_probe(path).networks[0][0].weight, weight)


@pytest.mark.parametrize("source", ["named", "given", "in memory"])
def test_threads_get_the_answers_of_one_thread(run, probe, chat_model, source):
    expected = probe.probabilities(CHATS).repeat(3, 1)
    options, backbone = {}, HuggingFaceBackbone(chat_model) if source == "given" else None
    if source == "in memory":
        options["model"] = transformers.AutoModel.from_pretrained(chat_model)
        options["tokenizer"] = transformers.AutoTokenizer.from_pretrained(chat_model)
    unused = lightprobe.load_probe(run, **options)  # The threads also race to load its model.
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda text: unused.probabilities([text], backbone), CHATS * 3)
    torch.testing.assert_close(torch.cat(list(found)), expected, atol=1e-4, rtol=0)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_chats_first_token_is_not_steered_though_it_is_no_start_token(probe, chat_model):
    model = transformers.AutoModel.from_pretrained(chat_model)
    ids = transformers.AutoTokenizer.from_pretrained(chat_model).apply_chat_template(
        CHATS[0], return_tensors="pt"
    )["input_ids"]
    assert ids[0, 0] != model.config.bos_token_id
    clean = model(ids).last_hidden_state[0]
    with probe.steer(model, 5):
        steered = model(ids).last_hidden_state[0]
        cache = transformers.DynamicCache()
        model(ids[:, :-1], past_key_values=cache, use_cache=True)
        continued = model(ids[:, -1:], past_key_values=cache).last_hidden_state[0]
    assert (steered != clean).any(1).tolist() == [False] + [True] * (len(clean) - 1)
    torch.testing.assert_close(continued[0], steered[-1], atol=1e-4, rtol=0)
