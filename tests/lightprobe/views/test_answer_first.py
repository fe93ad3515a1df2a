"""What every view opens with, on labels that are planted in known layers."""

import json
import re
import warnings
from pathlib import Path

import pandas as pd
import pytest
from planted_rows import PLANTED_ROWS, write_rows

import lightprobe
from backbones import UserError
from lightprobe.cli import main
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.store.study import Study
from lightprobe.views.answer import answer_of_run, answers
from lightprobe.views.chart import chart, layer_charts
from lightprobe.views.report.findings import cautions
from lightprobe.views.report.methods import methods_paragraph
from lightprobe.views.report.table_formats import latex_text
from lightprobe.views.report.tables import cell_table
from lightprobe.views.terminal import plain_console, show_results, show_study, table_of
from lightprobe.views.text import with_interval


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("cities.csv", 80)
    Path("cities.csv").write_text(Path("cities.csv").read_text().replace(",label", ",truth"))
    settings = f"{PLANTED_ROWS} data.train=cities.csv data.label_column=truth data.folds=2"
    return lambda *more: lightprobe.run("table", [*settings.split(), "output=out", *more])


def test_31_layers_take_few_lines_and_other_layers_warn_of_nothing(run, capsys):
    done = run("backbone.name=m" + "_0" * 17 + "_5" + "_0" * 13, "text_only=true")
    study = Study(done.output)
    capsys.readouterr()
    show_study(study, plain_console())
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) <= 25
    assert shown.startswith('\ntruth, cities.csv\n"truth" can be read from m_0')
    for part in ("clearly beats words and characters", "fell on layer 17.", "^ 17", "not measured"):
        assert part in shown
    assert any(cell.warnings for cell in done.results)
    assert "Warning" not in shown
    assert not cautions(study)
    assert "was not clearly found" in answer_of_run(done.results[0])
    assert repr(done).startswith("truth, cities.csv\n")
    assert done._repr_html_().index("can be read") < done._repr_html_().index("<img")


def test_models_share_a_panel_and_the_better_is_named_first(run):
    done = run("grid.backbone.name=[a_0_0,b_0_5]")
    [axes] = done.plot("truth-layers").axes
    assert {"a_0_0", "b_0_5"} <= {line.get_label() for line in axes.lines}
    [(first, second, _)] = answers(Study(done.output)).values()
    assert "can be read from b_0_5" in first
    assert "was not clearly found in a_0_0" in second


def test_every_model_is_drawn_on_each_transfer_file(run):
    write_rows("others.csv", 80, "other")
    Path("others.csv").write_text(Path("others.csv").read_text().replace(",label", ",truth"))
    done = run("grid.backbone.name=[a_0_4:-4,b_0_5:5]", "data.transfer=[others.csv]")
    tops = {
        (axes.get_title(), line.get_label()): round(line.get_ydata()[-1])
        for axes in done.plot("truth-transfer").axes
        for line in axes.lines
        if line.get_label() != "chance"
    }
    assert tops == {
        ("own test", "a_0_4:-4"): 1,
        ("own test", "b_0_5:5"): 1,
        ("others.csv", "a_0_4:-4"): 0,
        ("others.csv", "b_0_5:5"): 1,
    }


def test_the_table_of_cells_has_the_digits_of_the_intervals(run):
    table = cell_table(Study(run("backbone.name=m_0_0").output))
    for row in (dict(zip(table.columns, row, strict=True)) for row in table.rows):
        assert float(row["high"]) - float(row["low"]) > 0.1
        assert all(re.fullmatch(r"0\.\d\d", row[key]) for key in ("score", "low", "baseline"))


def test_a_warning_that_two_models_share_names_both(run):
    [warning] = cautions(Study(run("grid.backbone.name=[a_0,b_0]").output))
    assert warning.startswith("For a_0, and likewise for b_0: ")


def test_the_methods_say_what_holds_for_only_some_cells(run):
    done = run("backbone.name=a_3", "grid.data.limit=[null,30]", "data.prompt='So{text}'")
    paragraph = methods_paragraph(Study(done.output))
    assert "In 1 of the 2 runs, each split or word list was cut to at most 30" in paragraph
    assert '. The columns of each row filled the template "So{text}".' in paragraph


def test_the_chart_marks_the_chosen_layers_bar():
    scale = {0.5: "0.50", 1: "1.00"}
    assert chart({0: 0.5, 1: 0.5, 2: 1, 3: 0.75}, 2, scale, height=2).splitlines() == [
        "1.00         ████▁▁▁▁",
        "0.50 ▁▁▁▁▁▁▁▁████████",
        "     0       ^ 2 3",
    ]


def test_layers_that_score_the_same_get_a_line_in_place_of_a_chart(run):
    [line] = layer_charts(Study(run("backbone.name=m_9_9_9_9").output))
    assert re.fullmatch(r"AUROC by layer of m_9_9_9_9: 1\.0+ at all 4 layers", line)


def test_every_view_gives_a_score_the_same_name_and_digits(run, capsys):
    done = run("backbone.name=m_0_0_0_0")
    low, high = done.best.interval("auroc")
    assert high - low > 0.1
    capsys.readouterr()
    show_study(study := Study(done.output), plain_console())
    show_results(done.best, plain_console())
    assert main(["compare", "out"]) == 0
    shown = capsys.readouterr().out + repr(done)
    assert f"The AUROC of {done.best.score:.2f} is not clearly better" in shown
    assert f"{done.best.score:.3f}" not in shown
    assert not re.search(r"auroc|0\.500", shown)
    assert "Differences that are clear (p_corrected under 0.05): 0 of 3.\n\nfirst" in shown
    assert 'for the label "truth"' in methods_paragraph(study)


def test_a_column_has_the_digits_of_its_widest_interval(run, capsys):
    done = run("backbone.name=m_0_1_9", "scores=[online]")
    capsys.readouterr()
    show_study(Study(done.output), plain_console())
    rows = re.findall(r"^\d +\d\.(\d+) +\d+\.(\d+) ", capsys.readouterr().out, re.M)
    assert [[*map(len, row)] for row in rows] == [[2, 2]] * 3


def test_a_studys_folder_stands_for_its_chosen_probe(run):
    done = run("backbone.name=m_0_5_0")
    probe = lightprobe.load_probe("out")
    assert probe.record.model.layer == 1
    assert probe.direction.equal(done.probe.direction)
    probe.save("out")
    with pytest.raises(UserError, match="several probes"):
        lightprobe.load_probe("out")


def test_files_of_classes_name_the_question(run):
    rows = pd.read_csv("cities.csv")
    for name, truth in zip(("calm", "angry"), sorted(set(rows["truth"])), strict=True):
        rows.loc[rows["truth"] == truth, ["text"]].to_csv(f"{name}.csv", index=False)
    files = "data.train={calm: calm.csv, angry: angry.csv}"
    done = run("backbone.name=m_0_5", files, "data.label_column=label")
    assert repr(done).startswith('angry vs calm, angry.csv+calm.csv\n"angry vs calm" can be read')


def test_predict_prints_no_escape_code(run, monkeypatch, capsys):
    run("backbone.name=m_5")
    odd = "a\x1b[2J\x9b\x7fb"
    row = {"id": odd, "text": pd.read_csv("cities.csv")["text"][0]}
    Path("new.jsonl").write_text(json.dumps(row))
    predict = SavedProbe.predict

    def warning(*arguments, **options):
        warnings.warn(odd, stacklevel=1)
        return predict(*arguments, **options)

    monkeypatch.setattr(SavedProbe, "predict", warning)
    capsys.readouterr()
    with warnings.catch_warnings(action="always"):
        assert main(["predict", "out", "new.jsonl"]) == 0
    out, err = capsys.readouterr()
    assert r"Warning: a\x1b[2J\x9b\x7fb" in err
    assert json.loads(out)["id"] == odd
    assert (out + err).replace("\n", "").isprintable()


def test_escape_codes_stay_text(capsys):
    odd = "a\x1b[2J\x9b\x07b"
    console = plain_console()
    console.print(odd, table_of([odd], [[odd]]))
    assert capsys.readouterr().out.count(r"a\x1b[2J\x9b\x07b") == 3
    assert latex_text("a\x1bb") == r"a\textbackslash{}x1bb"


def test_digits_follow_the_width_of_the_interval():
    assert with_interval(0.86444, 0.7912, 0.9377) == "0.86 (0.79 to 0.94)"
    assert with_interval(0.86444, 0.8612, 0.8677) == "0.8644 (0.8612 to 0.8677)"
    assert with_interval(1234.5678, 1100.2, 1300.9) == "1,235 (1,100 to 1,301)"
    assert with_interval(1.0, 1.0, 1.0) == "1.0000 (1.0000 to 1.0000)"
