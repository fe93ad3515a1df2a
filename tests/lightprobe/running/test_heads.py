"""Studies of a real model's heads and other sites."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from architectures import LLAMA, Tiny, save_tiny
from tiny_models import CORPUS

import lightprobe
from backbones import UserError
from datamodules.vectors.cache_entries import list_entries
from lightprobe.cli import main
from lightprobe.config.cells import load_experiment
from lightprobe.running.plan import make_plan

pytestmark = pytest.mark.slow

HEADS, HEAD_WIDTH, ROWS = 4, 4, 400
LAYER, HEAD, NEURONS = 2, 3, [5, 17, 60]
GROUPED = LLAMA | {"num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": HEAD_WIDTH}
EVERY_HEAD = ["backbone.site=head", "grid.backbone.head=all", "data.cross_validate=false"]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Overrides for a table whose columns are read off a model with plain hooks, or are noise."""
    folder, random = tmp_path_factory.mktemp("heads"), np.random.default_rng(0)
    name = save_tiny("llama", Tiny("llama", GROUPED), folder / "model")
    model, tokenizer = (
        auto.from_pretrained(name) for auto in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    words = sorted(set(" ".join(CORPUS).split()))
    texts = [" ".join(random.choice(words, 4)) for _ in range(ROWS)]
    block, seen = model.layers[LAYER - 1], []
    for module in (block.self_attn.o_proj, block.mlp.down_proj):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    inputs = tokenizer.pad([tokenizer(text) for text in texts], padding=False)
    ids = [torch.tensor(row) for row in inputs["input_ids"]]
    with torch.no_grad():
        model(torch.nn.utils.rnn.pad_sequence(ids, batch_first=True))
    heads, neurons = (states[range(ROWS), [len(row) - 1 for row in ids]] for states in seen)
    head = heads.view(ROWS, HEADS, HEAD_WIDTH)[:, HEAD].sum(1)
    table = {
        "text": texts,
        "label": (head > head.median()).int(),
        "neurons": (neurons / neurons.std(0))[:, NEURONS].sum(1),
        **{f"noise{n}": random.integers(2, size=ROWS) for n in range(4)},
    }
    pd.DataFrame(table).to_csv(folder / "rows.csv", index=False)
    return [
        *(f"data.train={folder / 'rows.csv'}", f"backbone.name={name}", "backbone.pooling=last"),
        *("text_only=false", "wandb.mode=disabled", "output=out"),
    ]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_planted_head_is_chosen_drawn_and_saved(planted, capsys):
    plan = make_plan(load_experiment("table", [*planted, *EVERY_HEAD]))
    assert (len(plan.cells), len(plan.jobs), len(plan.extractions)) == (3 * HEADS, 1, 1)
    assert main(["check", "--config", "table", *planted, *EVERY_HEAD]) == 0
    assert f"of disk ({plan.disk_bytes / 1e6:.2f} MB)" in capsys.readouterr().out
    assert main(["train", "--config", "table", *planted, *EVERY_HEAD]) == 0
    stored = [file for entry in list_entries() for file in entry.folder.glob("layer-*")]
    assert sum(file.stat().st_size for file in stored) == plan.disk_bytes

    summary = pd.read_csv("out/summary.csv")
    [best] = summary[summary["best_layer"]].to_dict("records")
    assert (best["backbone.layer"], best["backbone.head"]) == (LAYER, HEAD)
    assert best["auroc"] > 0.99 > 0.95 > summary["auroc"].nlargest(2).iloc[1]
    [folder] = Path("out/cells").glob(f"*layer={LAYER},head={HEAD}-*")
    shown = capsys.readouterr().out
    assert f"The choice fell on layer {LAYER}, head {HEAD}." in shown
    assert f"The best head's probe is in {folder}" in shown
    page = Path("out/report/index.html").read_text()
    assert f"at layer {LAYER}, head {HEAD}, which was chosen" in page

    done = lightprobe.run("table", [*planted, *EVERY_HEAD])
    axes = done.plot("heads").axes[0]
    expected = summary.pivot_table("auroc", "backbone.layer", "backbone.head")
    np.testing.assert_allclose(axes.images[0].get_array(), expected)
    assert axes.images[0].get_extent() == [-0.5, HEADS - 0.5, 0.5, 3.5]
    assert axes.lines[0].get_xydata().tolist() == [[HEAD, LAYER]]
    lines = pd.read_json(folder / "predictions.jsonl", lines=True)
    found = done.probe.probabilities(list(lines["text"])).amax(1)
    assert found.tolist() == pytest.approx(list(lines["probability"]), abs=1e-3)


def test_on_noise_the_best_head_is_at_chance(planted):
    noise = "grid.data.label_column=[noise0,noise1,noise2,noise3]"
    lightprobe.run("table", [*planted, *EVERY_HEAD, noise, "trainer.save_probe=false"])
    summary = pd.read_csv("out/summary.csv")
    chosen = summary[summary["best_layer"]].groupby("data.label_column")["auroc"].mean()
    # One test of 40 rows deviates by 0.09, and so the mean of four by 0.045.
    assert len(chosen) == 4
    assert chosen.mean() == pytest.approx(0.5, abs=0.09)
    assert summary.groupby("data.label_column")["auroc"].max().mean() > 0.61


def test_each_head_is_erased_and_steered_at_its_own_place(planted):
    edits = ["interventions=[erase,steer]", "steer.answers={'0': ' the', '1': ' cat'}"]
    overrides = [*planted, *edits, "backbone.site=head", "backbone.layer=-2", "data.limit=60"]
    [alone] = lightprobe.run("table", [*overrides, f"backbone.head={HEAD}", "output=alone"]).results
    done = lightprobe.run("table", [*overrides, f"grid.backbone.head=[0,{HEAD}]"])
    for name, key in (("erase", "damage_bits"), ("steer", "effect_bits")):
        other, same = (results["interventions"][name][key] for results in done.results)
        assert same == pytest.approx(alone["interventions"][name][key], abs=1e-4)
        assert abs(same - other) > 1e-3

    model = transformers.AutoModelForCausalLM.from_pretrained(planted[1].partition("=")[2])
    seen, ids = [], torch.tensor([[1, 20, 30, 40]])
    projection = model.model.layers[LAYER - 1].self_attn.o_proj
    projection.register_forward_hook(lambda _, args, output: seen.append(args[0][0].detach()))
    model(ids)
    with done.probe.steer(model, strength=2):
        model(ids)
    moved = (seen[1] - seen[0]).view(-1, HEADS, HEAD_WIDTH)
    assert not moved[0].any()
    assert not moved[:, :HEAD].any()
    assert torch.cosine_similarity(moved[1:, HEAD], done.probe.direction).min() > 0.999


def test_planted_neurons_are_found_at_the_site_mlp(planted):
    overrides = ["backbone.site=mlp", f"backbone.layer={LAYER}", "data.label_column=neurons"]
    [results] = lightprobe.run("table", [*planted, *overrides, "scores=[neurons]"]).results
    assert sorted(row["unit"] for row in results["lists"]["top_units"][:3]) == NEURONS
    point = results["curves"]["neurons"][2]
    assert point["score"] > 0.99 > 0.5 > point["random"]


def test_a_mix_of_a_site_counts_its_layers_from_1(planted):
    overrides = [
        "backbone.site=head",
        f"backbone.head={HEAD}",
        "backbone.layer=mix",
        "probe.solver=adam",
    ]
    [results] = lightprobe.run("table", [*planted, *overrides, "trainer.max_epochs=8"]).results
    weights = {point["layer"]: point["weight"] for point in results["curves"]["mix"]}
    assert list(weights) == [1, 2, 3]
    assert max(weights, key=weights.get) == LAYER


@pytest.mark.parametrize(
    "overrides",
    [
        "task=upos backbone.site=attention scores=[conditional] controls=[word_type,shuffle]",
        "task=distance backbone.site=head grid.backbone.head=[0,2] controls=[random]",
        "task=deprel backbone.site=mlp.up_proj controls=[random_above_embeddings]",
        "task=character data.name=null data.level=word data.words=words.txt data.positions=1 "
        "data.folds=2 probe.hidden=8 backbone.site=head backbone.head=1",
    ],
)
def test_sites_serve_other_tasks_and_controls(planted, overrides):
    Path("words.txt").write_text("\n".join(sorted(set(" ".join(CORPUS).split()))))
    base = {"data": {"name": "sample", "limit": 30}, "scores": [], "wandb": {"mode": "disabled"}}
    overrides = [planted[1], "trainer.max_epochs=1", "trainer.min_steps=1", *overrides.split()]
    done = lightprobe.run(base, overrides)
    assert not done.failures
    assert len({results["training"]["dev_loss"] for results in done.results}) == len(done.results)
    for results, folder in zip(done.results, done.folders, strict=True):
        backbone = results["config"]["backbone"]
        assert results["provenance"]["backbone"]["site"] == backbone["site"]
        assert set(results["controls"]) == set(results["config"]["controls"])
        width = {"attention": 32, "head": HEAD_WIDTH, "mlp.up_proj": 64}[backbone["site"]]
        assert len(lightprobe.load_probe(folder).mean) == width


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("grid.backbone.head=all", "no effect unless backbone.site=head"),
        ("backbone.site=head backbone.head=4", "has heads 0 to 3"),
        ("backbone.site=mlp scores=[conditional]", "needs layer 0 to be as wide"),
    ],
)
def test_mistakes_are_refused_before_anything_is_extracted(planted, overrides, message):
    with pytest.raises(UserError, match=message):
        lightprobe.run("table", [*planted, *overrides.split()])
    assert not list_entries()


def test_only_a_cell_at_a_head_has_one(planted):
    grid = ["grid.backbone.site=[residual,head]", "grid.backbone.head=all", "backbone.layer=1"]
    cells = make_plan(load_experiment("table", [*planted, *grid])).cells
    assert [cell.config.backbone.head for cell in cells] == [None, *range(HEADS)]
    [plain] = make_plan(load_experiment("table", [*planted, "backbone.layer=1"])).cells
    assert cells[0].id == plain.id
