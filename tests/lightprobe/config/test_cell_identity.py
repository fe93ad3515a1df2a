"""What counts as the same cell, the same test set and the same setting."""

from pathlib import Path

import pandas as pd
import pytest
from synthetic import QUICK, SAMPLE

import lightprobe
from backbones import UserError
from lightprobe.config.cells import load_experiment
from lightprobe.config.schema import DEFAULTS
from lightprobe.running.plan import make_plan
from lightprobe.store.identity import Identity

PLUGIN = """
import lightprobe

class Long(lightprobe.TaggingTask):
    def tags(self, sentence):
        return [str(len(word) > {}) for word in sentence.words]

lightprobe.register_task("long", Long)
"""


def test_a_plugin_edited_in_a_running_process_gives_its_new_numbers(quick):
    majorities = []
    for length in (3, 7):
        Path("long.py").write_text(PLUGIN.format(length))
        overrides = f"task=long plugins=[long.py,{QUICK['plugins'][0]}]"
        majorities.append(quick(overrides)["baselines"]["majority"])
    assert majorities[1] > majorities[0] + 0.2


def test_runs_on_changed_data_are_neither_averaged_nor_paired(quick):
    text = (SAMPLE / "test.conllu").read_text()
    for seed, gold in enumerate([text, text.replace("\tADJ\t", "\tNOUN\t")]):
        Path("test.conllu").write_text(gold)
        lightprobe.run(QUICK, ["data.test=test.conllu", f"grid.seed=[{seed}]", "output=study"])
    assert pd.read_csv("study/summary.csv")["seeds"].tolist() == [1]
    with pytest.raises(UserError, match="none can be paired"):
        lightprobe.compare(*Path("study/cells").iterdir())


def test_seeds_share_the_sampled_test_items(quick):
    overrides = (
        "backbone.kind=spelling data.name=null task=presence data.run_folds=1 probe.hidden=8"
    )
    first, second, other = (quick(overrides, seed) for seed in ("seed=0", "seed=1", "data.seed=1"))
    assert first["provenance"]["test_set"] == second["provenance"]["test_set"]
    assert first["provenance"]["test_set"] != other["provenance"]["test_set"]


def test_a_later_grid_undoes_an_earlier_pin_and_defaults_are_interpolated():
    study = load_experiment("pos_lstm", ["seed=0", "grid.seed=[1,2]"])
    assert [config.seed for config in study.configs] == [1, 2]
    assert lightprobe.load_config("pos_lstm", ["output=run-${seed}"]).output == "run-0"


@pytest.mark.parametrize(
    ("config", "override", "cause"),
    [
        ("length_bert", "grid.backbone.layer=all", "has no effect"),
        ("length_bert", "grid.backbone.layer=[0,3]", "has no effect"),
        ("length_prompt_bert", "grid.backbone.layer=all", "has no effect"),
        ("pos_lstm", "shard=1/2", "no grid"),
    ],
)
def test_a_study_that_would_silently_be_one_cell_is_refused(config, override, cause):
    with pytest.raises(UserError, match=cause):
        load_experiment(config, [override])


def test_the_demonstration_still_takes_a_backbone_that_has_no_twin():
    from synthetic import NoiseLayers

    lightprobe.register_backbone("noise", NoiseLayers)
    assert lightprobe.load_config("pos_lstm").controls == ["random"]
    assert lightprobe.load_config("pos_lstm", ["backbone.kind=static"]).controls == ["random"]
    assert lightprobe.load_config("pos_lstm", ["backbone.kind=noise"]).controls == []
    assert lightprobe.load_config("pos_lstm", ["backbone.init=random"]).controls == []
    asked = lightprobe.load_config("pos_lstm", ["backbone.kind=noise", "controls=[random]"])
    assert asked.controls == ["random"]


def cell_id(*overrides):
    keys = ["output=out", "backbone.kind=suffix", f"plugins={QUICK['plugins'][0]}", *overrides]
    return make_plan(load_experiment("pos_lstm", keys)).cells[0].id


def test_an_id_follows_the_settings_and_not_the_defaults(monkeypatch):
    before, of_seed_1 = cell_id(), cell_id("seed=1")
    monkeypatch.setitem(DEFAULTS, "seed", 1)
    assert (cell_id("seed=0"), cell_id()) == (before, of_seed_1)
    assert before != of_seed_1


def test_an_id_ignores_a_key_that_its_cell_does_not_read(monkeypatch):
    before = cell_id()
    monkeypatch.setitem(DEFAULTS, "data.max_train_pairs", 7)
    assert cell_id() == before


@pytest.mark.parametrize(("value", "counts"), [(None, 0), ([], 0), (False, 0), (0, 1), ("", 1)])
def test_a_new_key_counts_only_where_it_is_set(value, counts):
    plain, added = (Identity.of(keys, 0, {}, {}, []) for keys in ({}, {"data.new": value}))
    assert (plain.digest_of_settings(()) != added.digest_of_settings(())) == counts
