"""The shipped config `table`, from a file to its scores, warnings and report."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, r2_score, roc_auc_score
from synthetic import QUICK, NoiseLayers

import lightprobe
from backbones import UserError
from lightprobe.cli import main
from lightprobe.views.report.predictions import roc_curve

STEMS = ["".join(letters) for letters in itertools.product("bcdfghjk", "aeiou", "lmnpr")]
MODEL = f"plugins={QUICK['plugins'][0]} backbone.kind=suffix backbone.name=s wandb.mode=disabled"
pytestmark = pytest.mark.usefixtures("quick")


def write_tenses(name, flipped=False, seed=0):
    """The ending tells the class, but for one label in seven."""
    wrong = iter(np.random.default_rng(seed).random(2 * len(STEMS)) < 1 / 7)
    rows = [
        (f"{name[0]} {stem}{end}", ["no", "yes"][int((end == "ted") ^ flipped ^ next(wrong))], stem)
        for stem in STEMS
        for end in ("ted", "ing")
    ]
    pd.DataFrame(rows, columns=["text", "label", "stem"]).to_csv(name, index=False)


def table(overrides):
    [results] = lightprobe.run("table", f"{MODEL} backbone.layer=2 {overrides}".split()).results
    return results


def lines(name="out/predictions.jsonl"):
    return list(map(json.loads, Path(name).read_text().splitlines()))


def auroc(records):
    said = [line["probabilities"]["yes"] for line in records]
    return roc_auc_score([line["gold"] == "yes" for line in records], said)


def codes(results):
    return {(warning["code"], warning.get("test")) for warning in results["warnings"]}


def test_scores_follow_from_the_predictions_and_a_reversed_transfer_is_named():
    write_tenses("a.csv")
    write_tenses("b.csv", flipped=True)
    splits = "data.group_column=stem data.cross_validate=false"
    results = table(f"data.train=a.csv {splits} data.transfer=[b.csv] output=out")
    records, other = lines(), lines("out/transfer_predictions.jsonl")
    assert results["headline"] == "auroc"
    assert results["metrics"]["auroc"] == pytest.approx(auroc(records), abs=0.01)
    assert np.trapezoid(*roc_curve(records, "yes")[::-1]) == pytest.approx(auroc(records), abs=0.01)
    gold, said = ([line[key] for line in records] for key in ("gold", "predicted"))
    assert results["metrics"]["f1_macro"] == pytest.approx(f1_score(gold, said, average="macro"))
    bits = [-np.log2(line["probabilities"][line["gold"]]) for line in records]
    assert results["metrics"]["log_loss"] == pytest.approx(np.mean(bits), abs=1e-3)
    transfer = results["other_tests"]["transfer:b.csv"]
    assert transfer["metrics"]["auroc"] == pytest.approx(auroc(other), abs=0.01)
    assert transfer["metrics"]["auroc"] < 0.3 < 0.7 < results["metrics"]["auroc"]
    # The ending is in the text, so the model adds nothing to it.
    assert codes(results) == {
        ("reversed_ranking", "transfer:b.csv"),
        ("near_duplicates", "transfer:b.csv"),
        ("not_above_text", None),
        ("small_test_set", None),
    }
    assert results["baselines"]["text_only"] == results["text_only"]["metrics"]["auroc"] > 0.7
    assert lightprobe.load_probe("out").label([line["text"] for line in records]) == said


def test_the_threshold_is_set_on_dev_alone():
    write_tenses("a.csv")
    write_tenses("b.csv", seed=1)
    # Other texts than dev's, with the same endings and so the same vectors.
    Path("c.csv").write_text(Path("b.csv").read_text().replace("\nb ", "\nb z"))
    write_tenses("d.csv", seed=2)
    settings = "data.train=a.csv data.dev=b.csv data.false_positive_rate=0.2"
    on_dev, other = table(f"{settings} data.test=c.csv"), table(f"{settings} data.test=d.csv")
    assert 0.1 < on_dev["metrics"]["false_positive_rate"] <= 0.2
    assert on_dev["training"]["threshold"] == other["training"]["threshold"]
    assert not any("threshold" in note for note in on_dev["notes"])


@pytest.mark.slow
def test_cross_validation_tests_every_row_once_as_one_test_set():
    write_tenses("a.csv")
    settings = "data.cross_validate=true data.folds=4 data.group_column=stem controls=[shuffle]"
    results = table(f"data.train=a.csv {settings} data.transfer=[a.csv] output=out")
    assert sorted(line["text"] for line in lines()) == sorted(pd.read_csv("a.csv")["text"])
    by_fold = [auroc([line for line in lines() if line["fold"] == n]) for n in range(4)]
    assert results["metrics"]["auroc"] == pytest.approx(np.mean(by_fold), abs=0.002)
    assert results["units"]["accuracy"] == len(STEMS)
    low, high = results["intervals"]["auroc"]
    assert high - low < 0.7 * np.mean(
        [np.ptp(fold["intervals"]["auroc"]) for fold in results["folds"]]
    )
    assert results["controls"]["shuffle"]["difference"]["interval"][0] > 0.1
    with pytest.raises(UserError, match=r"data.folds has no effect unless data.cross_validate"):
        table("data.train=a.csv data.cross_validate=false data.folds=4")


@pytest.mark.parametrize("solver", ["exact", "adam trainer.lr=0.05 trainer.max_epochs=3"])
@pytest.mark.slow
def test_several_quantities_each_keep_their_own_scale(solver):
    endings = {"ted": (1900, 0.001), "ing": (2000, 0.004), "est": (1950, 0.002)}
    rows = [(stem + end, *values) for stem in STEMS for end, values in endings.items()]
    pd.DataFrame(rows, columns=["text", "year", "dose"]).to_csv("a.csv", index=False)
    settings = f"data.train=a.csv data.label_column=[year,dose] probe.solver={solver} output=out"
    results = table(f"{settings} data.folds=2")
    by_column = [results["heads"][name]["metrics"]["r2"] for name in ("year", "dose")]
    gold, said = (pd.DataFrame(line[key] for line in lines()) for key in ("gold", "predicted"))
    assert by_column == pytest.approx(r2_score(gold, said, multioutput="raw_values"), abs=1e-3)
    assert results["metrics"][results["headline"]] == pytest.approx(np.mean(by_column))
    assert min(by_column) > 0.95
    assert results["training"]["dev_loss"] < 0.05  # In units of each one's variance.
    [answer] = lightprobe.load_probe("out").label(["sing"])
    assert answer == pytest.approx({"year": 2000, "dose": 0.004}, rel=0.1)
    assert answer["year"] == pytest.approx(2000, abs=15)
    assert "Each quantity at that layer" in lightprobe.write_report("out").read_text()


def test_near_duplicates_stay_together_and_are_a_warning_only_if_declared_independent():
    rows = [
        (f"the town of {stem}a {stem}o lies in the {side}", side, stem)
        for stem in STEMS
        for side in ("north", "south")
    ]
    pd.DataFrame(rows, columns=["text", "label", "town"]).to_csv("a.csv", index=False)
    found = table("data.train=a.csv output=out")
    named = table("data.train=a.csv data.group_column=town")
    assert ("near_duplicates", None) not in codes(found)
    assert found["units"]["accuracy"] == len(STEMS)
    assert found["provenance"]["test_set"] == named["provenance"]["test_set"]
    assert any("400 rows of the table make 200 groups" in note for note in found["notes"])
    assert "were mutual nearest neighbours" in lightprobe.write_report("out").read_text()
    assert ("near_duplicates", None) in codes(table("data.train=a.csv data.group_column=''"))


@pytest.mark.slow
def test_several_files_give_a_matrix_in_the_terminal_and_the_report(capsys):
    write_tenses("a.csv")
    write_tenses("b.csv", flipped=True)
    settings = f"{MODEL} grid.data.train=[a.csv,b.csv] data.transfer=[a.csv,b.csv] output=out"
    assert main(["train", "--config", "table", *settings.split(), "data.folds=2"]) == 0
    printed = capsys.readouterr().out.partition("Transfer:")[2]
    first, second = ([*map(float, row.split()[2:])] for row in printed.splitlines()[4:6])
    assert first[0] == first[1] > 0.7 > 0.3 > first[2]  # The diagonal is the held-out test.
    assert second[0] == second[2] > 0.7 > 0.3 > second[1]
    assert "On a.csv: The probe is reversed" in printed
    assert "On b.csv: The probe is reversed" in printed
    page = Path("out/report/index.html").read_text()
    assert page.index('id="answer"') < page.index("<figure") < page.index('id="findings"')
    assert "so it is reversed there" in page
    drawn = {path.stem.removeprefix("label-a-csv-") for path in Path().rglob("*.pdf")}
    assert {"transfer-matrix-1", "layers", "transfer", "roc", "calibration", "confusion"} < drawn
    errors = pd.read_csv("out/report/tables/errors-1.csv")
    assert (errors["Gold"] != errors["Predicted"]).all()
    assert errors["Probability"].is_monotonic_decreasing
    assert set(errors["Text"]) < set(pd.read_csv("a.csv")["text"])


@pytest.mark.parametrize("command", ["check", "extract backbone.layer=0 --out vectors"])
def test_a_cross_validated_table_is_checked_and_exported(command):
    write_tenses("a.csv")
    name, *settings = f"{command} {MODEL} data.train=a.csv data.cross_validate=true".split()
    assert main([name, "--config", "table", *settings]) == 0
    assert name == "check" or Path("vectors/table.safetensors").is_file()


def test_compare_does_not_call_a_few_lucky_rows_a_difference():
    write_tenses("a.csv")
    rows = [
        f"{stem}{end},{label}\n"
        for stem in STEMS[:2]
        for end, label in (("ted", "yes"), ("ing", "no"))
    ]
    Path("few.csv").write_text("text,label\n" + "".join(rows))
    write_tenses("b.csv", flipped=True)
    for name in "ab":
        table(f"data.train={name}.csv data.test=few.csv output=out/{name}")
    [row] = lightprobe.compare("out", metric="accuracy").to_dict("records")
    assert row["difference"] == 1
    assert row["p"] > 0.05  # All four rows differ, as a coin's would once in eight times.


def write_noise(groups, size, label_of):
    """Texts whose vectors, at every layer of the backbone `noise`, know nothing of their labels."""
    rows = [(f"t{g}x{n}", label_of(g, n), g) for g in range(groups) for n in range(size)]
    pd.DataFrame(rows, columns=["text", "label", "g"]).to_csv("a.csv", index=False)
    lightprobe.register_backbone("noise", NoiseLayers)
    return "data.train=a.csv data.cross_validate=true backbone.kind=noise text_only=false"


def test_noise_in_groups_of_one_class_is_not_reversed_by_cross_validation():
    settings = write_noise(20, 10, lambda group, _: "ab"[group % 3 == 0])
    results = table(f"{settings} data.group_column=g data.folds=7")
    low, high = results["intervals"]["auroc"]
    assert low < 0.5 < high


def test_a_baseline_counts_rows_as_the_score_does_when_folds_are_uneven():
    rows = [
        (f"t{g}x{n}", "ab"[g > 0 and n < 2], g) for g in range(6) for n in range(5 if g else 80)
    ]
    pd.DataFrame(rows, columns=["text", "label", "g"]).to_csv("a.csv", index=False)
    results = table("data.train=a.csv data.cross_validate=true data.folds=3 data.group_column=g")
    assert results["baselines"]["majority"] == pytest.approx(95 / 105)


def test_a_transfer_file_of_one_class_is_named_with_its_accuracy():
    write_tenses("a.csv")
    Path("b.csv").write_text("text,label\n" + "".join(f"{stem}ted,yes\n" for stem in STEMS))
    results = table("data.train=a.csv data.transfer=[b.csv]")
    [message] = [w["message"] for w in results["warnings"] if w.get("test")]
    assert message.startswith("On b.csv: There is no AUROC")
    assert "accuracy is 1.00" in message


@pytest.mark.slow
def test_runs_with_other_groups_are_not_paired_and_any_penalties_are_reported():
    write_tenses("a.csv")
    write_tenses("b.csv")
    settings = "data.train=a.csv data.test=b.csv text_only=false"
    table(f"{settings} output=out/a data.group_column=''")
    table(f"{settings} output=out/b data.group_column=stem")
    with pytest.raises(UserError, match="none can be paired"):
        lightprobe.compare("out")
    grid = f"{MODEL} {settings} backbone.layer=2 grid.probe.penalty=[auto,0.1,[1,10]] output=grid"
    lightprobe.run("table", grid.split())
    assert "(0.1, 1.0 10.0 or auto)" in lightprobe.write_report("grid").read_text()


def test_a_transfer_that_only_memory_reverses_is_at_chance_on_unseen_groups():
    labels = np.random.default_rng(0).integers(2, size=len(STEMS))
    for name, column in (("a", labels), ("b", 1 - labels)):
        rows = {"text": [f"{name} {stem}" for stem in STEMS], "label": column, "stem": STEMS}
        pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)
    settings = "data.train=a.csv data.group_column=stem data.transfer=[b.csv] probe.penalty=0.01"
    results = table(f"{settings} data.cross_validate=false")  # A final fit would know every group.
    whole, unseen = (results["other_tests"][f"{kind}:b.csv"] for kind in ("transfer", "unseen"))
    assert whole["intervals"]["auroc"][1] < 0.5
    assert unseen["intervals"]["auroc"][0] < 0.5 < unseen["intervals"]["auroc"][1]
    [message] = [w["message"] for w in results["warnings"] if w["code"] == "near_duplicates"]
    assert "90% of the rows share a group with training" in message
    assert f"On the other 20, the AUROC is {unseen['metrics']['auroc']:.2f} (" in message
