from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from planted import LAYERS, PLANTED, is_long
from synthetic import QUICK

import lightprobe
from backbones import UserError
from datamodules.vectors.cache_entries import list_entries
from lightprobe.cli import main
from probes import MixingMember, ScalarMix
from probes.networks.layers import LOGIT_SCALE

MIXED = ["backbone.layer=mix", "trainer.max_epochs=6"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("sources", [(1, 2, 3), (4, 0, 2)])
def test_the_mix_is_its_formula(sources):
    features, mix = torch.randn(5, 7, 4), ScalarMix([2, 5, 6])
    weights = torch.tensor([0.2, 0.7, 0.1])
    mix.load_state_dict({"logits": weights.log() / LOGIT_SCALE, "gamma": torch.tensor(3.0)})
    expected = 3 * sum(w * features[n] for w, n in zip(weights, sources, strict=True))
    inputs = MixingMember(mix, sources).read(features)
    for given in (inputs, inputs.flatten(1)):
        torch.testing.assert_close(mix(given), expected)
    assert mix.centre_of_gravity == pytest.approx(0.2 * 2 + 0.7 * 5 + 0.1 * 6)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [0, 4])
def test_a_planted_layer_is_found_at_the_default_rate(layer):
    done = lightprobe.run(PLANTED, [*MIXED, f"backbone.name={layer}", "controls=[random]"])
    [results] = done.results
    weights = [point["weight"] for point in results["curves"]["mix"]]
    assert weights[layer] > 0.9
    assert results["metrics"]["centre_of_gravity"] == pytest.approx(np.dot(weights, range(LAYERS)))
    assert results["metrics"]["centre_of_gravity"] == pytest.approx(layer, abs=0.2)
    twin = results["controls"]["random"]["metrics"]
    assert twin["accuracy"] < 0.65 < 0.9 < results["metrics"]["accuracy"]
    assert twin["centre_of_gravity"] != results["metrics"]["centre_of_gravity"]
    lines = pd.read_json("out/predictions.jsonl", lines=True)
    assert lightprobe.load_probe("out").label(list(lines["words"])) == list(lines["predicted"])


@pytest.mark.slow
def test_a_mix_stands_beside_its_layers_and_reads_their_cache(capsys):
    grid = {"grid.backbone.layer": [3, 4, "mix"], "trainer.max_epochs": 2}
    done = lightprobe.run(PLANTED | {"data": {"name": "sample", "transfer": ["sample"]}}, grid)
    assert [entry.layers for entry in list_entries()] == [[*range(LAYERS)]] * 3
    assert pd.read_csv("out/results.csv")["backbone.layer"].tolist() == ["3", "4", "mix"]
    page = done.report()
    assert {"long-word-layers", "long-word-mix"} <= {
        path.stem for path in page.parent.glob("figures/*")
    }
    assert "layers 3 and 4 or a mix of layers" in page.read_text()
    assert main(["compare", "out"]) == 0
    assert "mix" in capsys.readouterr().out


@pytest.mark.slow
def test_a_saved_mix_of_two_spans_answers_as_in_its_test():
    words = ["a", "to", "the", "word", "words", "longer"]
    rows = [
        {"text": f"{a} {n} {b}!", "span": a, "other": f"{b}!", "label": int(is_long(a))}
        for n, (a, b) in enumerate((a, b) for a in words for b in words for _ in range(6))
        if a not in b
    ]
    pd.DataFrame(rows).to_csv("rows.csv")
    table = ["task=label", "data.train=rows.csv", "data.span_column=[span,other]"]
    lightprobe.run(PLANTED, [*MIXED, *table, "data.cross_validate=false"])
    lines = pd.read_json("out/predictions.jsonl", lines=True)
    spans = list(zip(lines["span"], lines["second_span"], strict=True))
    found = lightprobe.load_probe("out").probabilities(list(lines["text"]), spans=spans)
    assert found.amax(1).tolist() == pytest.approx(list(lines["probability"]), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["deprel", "parse", "substring"])
def test_a_mix_learns_from_pairs_and_trees_too(task):
    overrides = [f"task={task}", "backbone.layer=mix", "trainer.max_epochs=1"]
    if task == "substring":
        letters = ["".join(chosen) for size in range(1, 8) for chosen in product("ab", repeat=size)]
        pd.Series(letters).to_csv("words.txt", index=False, header=False)
        overrides += ["data.level=word", "data.name=null", "data.words=words.txt", "data.folds=2"]
        overrides += ["probe.hidden=8"]
    [results] = lightprobe.run(QUICK, overrides).results
    weights = [point["weight"] for point in results["curves"]["mix"]]
    assert sum(weights) == pytest.approx(1)
    assert max(weights) > 1.02 / 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("probe.solver=exact", "Set probe.solver=adam"),
        ("protocol=paper", "needs data.standardise=true"),
        ("interventions=[erase]", "interventions edit one layer"),
        ("scores=[neurons]", "neurons needs one layer"),
        ("scores=[mix] backbone.layer=2", "follows from backbone.layer=mix"),
        ("task=label data.train=x.csv probe.kind=attention", "pools for itself"),
        ("task=length data.name=null", "no effect unless data.level=word"),
    ],
)
def test_what_a_mix_cannot_serve_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        lightprobe.load_config(PLANTED, ["backbone.layer=mix", *overrides.split()])
