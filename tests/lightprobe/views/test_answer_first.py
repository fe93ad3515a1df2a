"""What every view opens with, on labels that are planted in known layers."""

from pathlib import Path

import pytest
from planted_rows import PLANTED_ROWS, write_rows

import lightprobe
from lightprobe.store.study import Study
from lightprobe.views.answer import answer_of_run, answers
from lightprobe.views.chart import chart
from lightprobe.views.report.findings import cautions
from lightprobe.views.report.methods import methods_paragraph
from lightprobe.views.report.table import latex_text
from lightprobe.views.terminal import plain_console, show_study, table_of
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


def test_the_methods_say_what_holds_for_only_some_cells(run):
    done = run("backbone.name=a_3", "grid.data.limit=[null,30]", "data.prompt='So{text}'")
    paragraph = methods_paragraph(Study(done.output))
    assert "In 1 of the 2 runs, each split or word list was cut to at most 30" in paragraph
    assert '. Each text was made from its row by the template "So{text}".' in paragraph


def test_the_chart_marks_the_chosen_layers_bar():
    assert chart({0: 0.5, 1: 0.5, 2: 1, 3: 0.75}, 2, (0.5, 1), height=2).splitlines() == [
        "1.00         ████▁▁▁▁",
        "0.50 ▁▁▁▁▁▁▁▁████████",
        "     0       ^ 2 3",
    ]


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
