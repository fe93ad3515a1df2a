"""Which pairs `compare` tests, and on which scores."""

import pytest
from planted_rows import PLANTED_ROWS, write_rows

import lightprobe
from lightprobe.cli import main
from probes.metrics.intervals import holm

pytestmark = pytest.mark.usefixtures("quick")


def study(model, output, *overrides, **options):
    write_rows("rows.csv", 100)
    keys = [*PLANTED_ROWS.split(), *overrides]
    return lightprobe.probe(model, "rows.csv", output=output, overrides=keys, **options)


def test_models_meet_at_their_chosen_layers_and_on_the_transfer_file(capsys):
    """Both read the table, and only one of them the other file."""
    write_rows("other.csv", 100, source="other")
    name = "a" + "_2:-2" * 8  # So many equal layers that the folds choose different ones.
    base = study(name, "base", transfer="other.csv").best
    tuned = study("b_2:3_0_0", "tuned", transfer="other.csv").best
    held_out, other = lightprobe.compare("base", "tuned").to_dict("records")
    assert held_out["first"] == f"{name}, layer {base['provenance']['layer']}"
    assert held_out["second"] == "b_2:3_0_0, layer 0"
    assert (held_out["test"], other["test"]) == ("rows.csv", "other.csv")
    assert base["metrics"]["auroc"] != base["nested"]["saved_metrics"]["auroc"]
    assert held_out["difference"] == pytest.approx(
        base["metrics"]["auroc"] - tuned["metrics"]["auroc"]
    )
    first, second = (cell["other_tests"]["transfer:other.csv"]["metrics"] for cell in (base, tuned))
    assert other["difference"] == pytest.approx(first["auroc"] - second["auroc"])
    assert other["low"] < other["difference"] < other["high"] < -0.5
    assert other["p_corrected"] < 0.001 < 0.05 < held_out["p_corrected"]
    assert [*lightprobe.compare("base", "tuned", metric="accuracy")["test"]] == ["rows.csv"]

    capsys.readouterr()
    for flags, rows in (([], 2), (["--all-pairs"], 55)):
        assert main(["compare", "base", "tuned", *flags]) == 0
        assert capsys.readouterr().out.count("AUROC") == rows


def test_the_chosen_layer_meets_the_rest_and_pays_for_its_choice():
    study("a_0_3_1_0", "out")
    rows, every = lightprobe.compare("out"), lightprobe.compare("out", all_pairs=True)
    assert [*rows["first"]] == ["layer 1"] * 3
    assert [*rows["second"]] == ["layer 0", "layer 2", "layer 3"]
    same = every[(every[["first", "second"]] == "backbone.layer=1").any(axis=1)]
    assert [*rows["difference"]] == pytest.approx([*same["difference"].abs()])
    assert [*rows["p"]] == pytest.approx([*same["p"]], rel=1e-4)
    assert (rows["p_corrected"] > holm([*rows["p"]])).all()
    assert (rows["p_corrected"].to_numpy() >= same["p_corrected"].to_numpy() * 0.999).all()


def test_seeds_are_averaged_unless_nothing_else_varies():
    keys = "grid.seed=[0,1]", "probe.solver=adam", "trainer.max_epochs=1"
    done = study("a_3_0", "out", *keys, "data.cross_validate=false", "trainer.min_steps=2")
    means = lightprobe.load_study("out").groupby("backbone.layer")["auroc"].mean()
    [row] = lightprobe.compare("out").to_dict("records")
    assert (row["first"], row["difference"]) == ("layer 0", pytest.approx(means[0] - means[1]))
    of_layer = [folder for folder in done.folders if "layer=0" in folder.name]
    [row] = lightprobe.compare(*of_layer).to_dict("records")
    assert (row["first"], row["second"]) == ("layer 0, seed=0", "layer 0, seed=1")
