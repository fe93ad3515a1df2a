"""Past each stated limit comes a refusal, under a cap on memory and time. Below it, a result."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest
from forking import Command, cap_memory_and_time, needs_linux
from synthetic import QUICK, SAMPLE, conllu

import lightprobe
from backbones import UserError
from datamodules import load_table
from datamodules.tables.row_reader import read_unlabelled

pytestmark = needs_linux
ALIASES = "a0: &a0 [x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 15)
)
AXIS = str(list(range(1000))).replace(" ", "")
DATA = "--config own.yaml data.train=big"
CASES = {
    "line": (lambda: "x" * 30_000_000, DATA, "10,000,000 characters"),
    "sentence": (lambda: conllu([("w", "X", 0)] * 200_000), DATA, "20,000 words"),
    "word": (lambda: conllu([("w" * 100_001, "X", 0)]), DATA, "100,000 characters"),
    "classes": (
        lambda: conllu(*([(f"w{n}", n, 0)] for n in range(13_000))),
        DATA,
        "10,000 classes",
    ),
    "text": (
        lambda: "text,label\n" + "".join(f"{n} {'w ' * 21_000},c{n}\n" for n in range(5)),
        f"{DATA} task=label",
        "20,000 words",
    ),
    "yaml size": (lambda: "# comment\n" * 3_000_000, "--config big", "1,000,000 characters"),
    "yaml nesting": (lambda: "seed: " + "[" * 100_000, "--config big", "20 levels"),
    "yaml aliases": (lambda: ALIASES, "--config big", "200,000 values"),
    "grid": (str, f"--config own.yaml grid.seed={AXIS} grid.data.seed={AXIS}", "limit of 200,000"),
}


@pytest.fixture(autouse=True)
def _config(quick):
    Path("own.yaml").write_text(json.dumps(QUICK))


@pytest.mark.parametrize(("content", "arguments", "limit"), CASES.values(), ids=CASES)
def test_past_a_limit_comes_a_refusal_that_names_it(content, arguments, limit):
    Path("big").write_text(content())
    status, printed = Command(f"train {arguments}", cap_memory_and_time).wait()
    assert (status, limit in printed) == (2, True)


@pytest.mark.parametrize(
    "overrides",
    [
        "data.train=big.gz",
        "task=label data.train=big.gz",
        "task=length data.name=null data.level=word data.words=big.gz",
    ],
)
@pytest.mark.slow
def test_a_small_file_that_unpacks_to_50_gb_is_refused(overrides):
    Path("big.gz").write_bytes(gzip.compress(b"\n" * 10_000_000) * 5000)
    status, printed = Command(f"train --config own.yaml {overrides}", cap_memory_and_time).wait()
    assert (status, "limit of 1 GB" in printed) == (2, True)


def test_the_caps_do_stop_a_process():
    def greedy():
        cap_memory_and_time()
        bytearray(3_000_000_000)

    assert Command("cache list", greedy).wait()[0] == 1


@pytest.mark.parametrize("task", ["upos", "depth"])
def test_a_sentence_of_10_000_words_and_a_word_of_10_000_characters_get_a_result(tiny_models, task):
    words = [("cat", "NOUN", (n + 1) // 2) for n in range(10_000)]
    Path("long.conllu").write_text(conllu(words, [("x" * 10_000, "X", 0), ("y", "X", 1)]))
    overrides = {"task": task, "data.train": SAMPLE / "dev.conllu", "data.test": "long.conllu"}
    overrides |= {"backbone.kind": "hf", "backbone.name": tiny_models["gpt2"]}
    [results] = lightprobe.run("own.yaml", overrides).results
    assert results["counts"]["test_words"] == 10_002
    assert results["counts"]["test_windowed_texts"] == 2


def test_a_parquet_file_is_measured_with_its_repeats(monkeypatch):
    pd.DataFrame({"text": ["word " * 2000] * 1000, "label": ["a", "b"] * 500}).to_parquet(
        "t.parquet"
    )
    monkeypatch.setattr("lightprobe_core.lines.MAX_DATA_BYTES", 5_000_000)
    with pytest.raises(UserError, match="over the limit"):
        load_table("t.parquet")


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zip"])
def test_a_file_to_hold_is_measured_unpacked_and_to_the_byte(monkeypatch, suffix):
    frame = pd.DataFrame({"text": ["word " * 200] * 50})
    frame.to_csv(name := f"t.csv{suffix}", index=False)
    size = len(frame.to_csv(index=False))
    monkeypatch.setattr("lightprobe_core.lines.MAX_DATA_BYTES", size)
    assert len(read_unlabelled(name)) == 50
    monkeypatch.setattr("lightprobe_core.lines.MAX_DATA_BYTES", size - 1)
    with pytest.raises(UserError, match="over the limit"):
        read_unlabelled(name)
