"""Which rule decides a verdict, and that arbitrary labels of words are not called used."""

import hashlib
from pathlib import Path

import pandas as pd
import pytest
from agreeing_lstm import config_for, write_lstm_and_table
from synthetic import SOLVED

import lightprobe
from datamodules.treebanks.loading import SAMPLE_FOLDER
from lightprobe.interventions.verdicts import judge, judge_either_way


@pytest.mark.parametrize(
    ("effect", "interval", "chance", "least_above", "verdict", "rule"),
    [
        (0.5, (0.4, 0.6), 0.1, 0.2, "used", "over 0.2 bits (twice chance)"),
        (0.5, (0.1, 0.9), 0.1, -0.1, "unclear", "above that of noise"),
        (0.5, (-0.1, 1.1), 0.1, 0.2, "unclear", "holds both"),
        (0.01, (-0.3, 0.3), 0.1, -0.4, "unclear", "holds both"),
        (0.09, (0.01, 0.3), 0.1, -0.1, "unclear", "does not rule out"),
        (0.15, (0.14, 0.16), 0.1, 0.04, "unclear", "above chance, but"),
        (0.09, (0.05, 0.13), 0.1, -0.02, "not used", "at most chance"),
        (1e-5, (1e-6, 2e-5), 0.0, 1e-6, "not used", "at most 0.001 bits"),
    ],
)
def test_a_verdict_gives_the_rule_that_decided(
    effect, interval, chance, least_above, verdict, rule
):
    for decide in (judge, judge_either_way):
        judged = decide(effect, interval, chance, {"noise": (least_above, 1)})
        assert judged.verdict == verdict
        assert rule in judged.reason


@pytest.mark.parametrize(
    ("effect", "interval", "verdict"),
    [
        (-0.5, (-0.6, -0.4), "reversed"),
        (-0.15, (-0.5, 0.1), "unclear"),
        (0.01, (-0.3, 0.1), "unclear"),
        (-0.05, (-0.1, 0.0), "not used"),
    ],
)
def test_steering_must_rule_out_an_effect_either_way(effect, interval, verdict):
    assert judge_either_way(effect, interval, 0.1, {"noise": interval}).verdict == verdict


def hashed(word, salt, classes):
    return f"T{hashlib.sha256(f'{salt}{word}'.encode()).digest()[0] % classes}"


def erased(config):
    [results] = lightprobe.run(config | {"interventions": ["erase"]}).results
    return results["interventions"]["erase"]


@pytest.mark.slow
def test_parts_of_speech_are_used_and_a_hash_of_each_word_is_not(quick):
    config = SOLVED | {"task": "xpos", "backbone": {"kind": "lstm", "name": "demo", "layer": 0}}

    def erase_tags(name, tag):
        files = {split: f"{name}-{split}.conllu" for split in ("train", "dev", "test")}
        for split, path in files.items():
            text = (SAMPLE_FOLDER / f"{split}.conllu").read_text("utf-8")
            lines = [line.split("\t") for line in text.split("\n")]
            for columns in lines:
                if len(columns) == 10:
                    columns[4] = tag(form=columns[1], upos=columns[3])
            Path(path).write_text("\n".join(map("\t".join, lines)), "utf-8")
        return erased(config | {"data": files, "output": name})

    assert erase_tags("real", lambda form, upos: upos)["verdict"] == "used"
    for salt in "012":
        erase = erase_tags(salt, lambda form, upos, salt=salt: hashed(form, salt, 8))
        # Shuffled labels alone would let it pass.
        assert erase["damage_bits"] > 2 * erase["control_damage_bits"]
        assert erase["intervals"]["above_control_bits"][0] > 0
        assert erase["verdict"] != "used"


def test_a_table_gets_the_word_type_control_where_its_words_repeat(quick, tmp_path):
    write_lstm_and_table(tmp_path, rows=300)
    table = pd.read_csv("rows.csv")
    config = config_for(tmp_path) | {"steer": None}
    config["data"] |= {"group_column": "", "cross_validate": False}
    assert "word_type_bits" not in erased(config | {"output": "texts"})

    table["span"] = [f"n{399 - row % 20}" for row in range(len(table))]
    table["text"] = [f"n{row} is {word}" for row, word in enumerate(table["span"])]
    table["number"] = [hashed(word, "", 2) for word in table["span"]]
    table.to_csv("rows.csv", index=False)
    config["data"] |= {"span_column": "span"}
    erase = erased(config | {"output": "words"})
    assert erase["chance_bits"] >= abs(erase["word_type_damage_bits"]) > 0
    assert erase["verdict"] != "used"
