import re
import runpy
import shlex

import pytest
from synthetic import REPOSITORY

import backbones
import datamodules
import lightprobe
import probes
from lightprobe.cli import build_parser, main
from lightprobe.config.cells import load_experiment

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
COMMANDS = sorted(
    {
        command
        for page in [*PAGES, *(REPOSITORY / "examples").glob("*.py")]
        for code in (page.read_text().split("```")[1::2] if page in PAGES else [page.read_text()])
        for command in re.findall(
            r"^(?:lightprobe |.*python train\.py ).*", code.replace("\\\n", ""), re.M
        )
    }
)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_in_the_docs_is_valid(command, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    words = shlex.split(re.sub(r".*python train\.py", "lightprobe train", command), comments=True)
    args, overrides = build_parser().parse_known_args(words[1:])
    if hasattr(args, "config"):
        config = args.config.replace("study.yaml", "sweep_layers")
        assert load_experiment(config, [*getattr(args, "settings", []), *overrides]).configs
    else:
        assert overrides == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert path.exists()
        assert anchor in [
            re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
        ]


def test_the_api_reference_is_that_of_the_docstrings():
    page = runpy.run_path(str(REPOSITORY / "scripts/api_reference.py"))["api_page"]()
    assert (REPOSITORY / "docs/api.md").read_text("utf-8") == page, "See the page's first lines."
    for package in (lightprobe, backbones, datamodules, probes):
        assert [name for name in package.__all__ if f"### `{name}`" not in page] == []


def test_the_papers_tables_are_those_of_the_stored_results():
    filled = runpy.run_path(str(REPOSITORY / "scripts/paper_tables.py"))["filled"]
    page = (REPOSITORY / "docs/papers.md").read_text("utf-8")
    emptied = re.sub(r"(-->\n)(\|.*\n)+", r"\1", page)
    assert filled(emptied) == page != emptied


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_the_python_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    names = {}
    for block in re.findall(
        r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.S
    ):
        exec(block, names)
    assert names["frame"]["accuracy"].min() > 0.7
    assert names["results"]["metrics"]["accuracy"] > 0.8
    assert names["online_code_of"](names["portions"]).compression > 1


def test_the_tutorial_shows_the_config_that_it_runs():
    config = (REPOSITORY / "examples/tutorial.yaml").read_text()
    assert f"```yaml\n{config}```" in (REPOSITORY / "docs/tutorial.md").read_text()


@pytest.mark.slow
def test_the_readmes_monitor_flags_the_bundled_chats(tiny_models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    readme = PAGES[0].read_text().replace("\\\n", "")
    train, predict = re.findall(r"^lightprobe .*runs/monitor.*", readme, re.M)
    small = [f"backbone.name={tiny_models['llama']}", "backbone.layer=1", "wandb.mode=disabled"]
    assert main([*shlex.split(train)[1:], *small, "trainer.max_epochs=1"]) == 0
    capsys.readouterr()
    assert main(shlex.split(predict)[1:]) == 0
    flags = re.findall(r'"flagged": (\w+)', capsys.readouterr().out)
    assert len(flags) == 240
    assert "null" not in flags
    assert (tmp_path / "tokens.html").exists()
