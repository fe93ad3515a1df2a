import json
import socket
from pathlib import Path

import pytest
import wandb
from synthetic import QUICK
from wandb_files import offline_runs

import lightprobe
from backbones import UserError


@pytest.fixture(autouse=True)
def logged_out(quick, tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    # Should a run try to go online, it finds a port of this test's that takes no connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        wandb.teardown()
        yield
        wandb.teardown()


@pytest.mark.slow
def test_a_study_leaves_one_offline_run_per_cell_and_a_table():
    own = "grid.backbone.layer=[0,2] scores=[dibs,online,curve] controls=[random] data.limit=40"
    done = lightprobe.run(QUICK, [*own.split(), "wandb.mode=auto", "output=study"])
    runs = offline_runs("study")
    assert {(run["group"], run["exit_code"]) for run in runs} == {("study", 0)}
    cells = {run["config"]["cell"]: run for run in runs if run["job_type"] == "cell"}
    assert (len(runs), len(cells)) == (3, 2)
    logged = set()
    for results in done.results:
        run, curves = cells[results["id"]], results["curves"]
        assert run["config"]["backbone.layer"] == results["config"]["backbone"]["layer"]
        assert results["metrics"].items() <= run["summary"].items()

        def line(name, x, y, run=run):
            assert run["axes"][f"{name}/*"] == f"{name}/{x}"
            return {
                row[f"{name}/{x}"]: row[f"{name}/{y}"]
                for row in run["history"]
                if f"{name}/{y}" in row
            }

        assert line("dibs", "step", "test_loss") == {
            p["step"]: p["test_loss"] for p in curves["dibs"]
        }
        assert line("online", "examples", "total_bits") == {
            p["examples"]: p["total_bits"] for p in curves["online"]
        }
        twin = results["controls"]["random"]["curves"]["curve"]
        assert line("curve", "examples", "random/test_loss") == {
            p["examples"]: p["test_loss"] for p in twin
        }
        live = list(line("train", "epoch", "dev_loss").values())
        assert live[-3:] == [point["dev_loss"] for point in curves["training"]]
        logged |= {key for row in run["history"] for key in row}

    [path] = {path.resolve() for path in Path("study/wandb").rglob("*.table.json")}
    table = json.loads(path.read_text())
    accuracies = [row[table["columns"].index("accuracy")] for row in table["data"]]
    assert accuracies == pytest.approx([results["metrics"]["accuracy"] for results in done.results])

    from lightprobe.tracking.dashboard import build_dashboard

    panels = [
        panel for section in build_dashboard("team", "project").sections for panel in section.panels
    ]
    axes = [axis for p in panels for axis in [p.x, *(p.y if isinstance(p.y, list) else [p.y])]]
    plotted = {getattr(axis, "name", axis) for axis in axes}
    assert plotted - logged == {
        "uuas",
        "selectivity",
        "control/random/uuas",
    }  # Other configs' scores.


def test_online_without_a_login_never_prompts(quick):
    assert "not logged in" in quick("wandb.mode=online output=out")["notes"][-1]
    assert [run["exit_code"] for run in offline_runs("out")] == [0]


@pytest.mark.slow
def test_with_the_server_down_training_ends_and_the_run_is_kept_offline(quick, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    results = quick("wandb.mode=auto output=out")
    assert "did not start in online mode" in results["notes"][-1]
    assert results["metrics"]["accuracy"] in [
        run["summary"].get("accuracy") for run in offline_runs("out")
    ]


def test_under_an_agent_a_call_is_one_run_even_if_it_has_finished_before(quick, monkeypatch):
    results = quick("--backbone.layer=1 --probe.bottleneck=None output=out")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "agents")
    quick("--backbone.layer=1 --probe.bottleneck=None output=out wandb.mode=offline")
    [run] = offline_runs("out")
    assert run["folder"].name.endswith("-agents")
    assert run["summary"]["dev_loss"] == results["training"]["dev_loss"]
    with pytest.raises(UserError, match="grid=null"):
        quick("grid.seed=[0,1]")
