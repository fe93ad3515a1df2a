import json
import os
import shutil
import socket
import time
from pathlib import Path

import pytest
import wandb
from synthetic import QUICK
from wandb_files import offline_runs

import lightprobe
from backbones import UserError
from lightprobe.views.curves import cell_figure
from lightprobe.views.wandb import runs as wandb_runs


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
        monkeypatch.setattr(wandb_runs, "_DOWN", {})
        wandb.teardown()
        yield
        wandb.teardown()


@pytest.mark.slow
def test_a_study_leaves_one_offline_run_per_cell_and_a_table():
    overrides = (
        "grid.backbone.layer=[0,2] scores=[dibs,online,curve] controls=[random] data.limit=40"
    )
    done = lightprobe.run(QUICK, [*overrides.split(), "wandb.mode=auto", "output=study"])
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

    def accuracies(name):
        [text] = {path.read_text() for path in Path("study/wandb").rglob(f"{name}_*.table.json")}
        table = json.loads(text)
        return [row[table["columns"].index("accuracy")] for row in table["data"]]

    scores = [results["metrics"]["accuracy"] for results in done.results]
    assert accuracies("cells") == pytest.approx(scores)
    assert accuracies("chosen") == pytest.approx([done.best["metrics"]["accuracy"]])

    from lightprobe.views.wandb.study import build_dashboard

    panels = [
        panel for section in build_dashboard("team", "project").sections for panel in section.panels
    ]
    axes = [axis for p in panels for axis in [p.x, *(p.y if isinstance(p.y, list) else [p.y])]]
    plotted = {getattr(axis, "name", axis) for axis in axes}
    assert plotted - logged == {
        "uuas",
        "selectivity",
        "control/random/uuas",
        *("steps/step", "steps/test_loss", "steps/random/test_loss"),
        *("dibs_bits/step", "dibs_bits/test_loss", "dibs_bits/random/test_loss"),
    }  # Other configs' scores.


def test_online_without_a_login_never_prompts(quick):
    assert "not logged in" in quick("wandb.mode=online output=out")["notes"][-1]
    assert [run["exit_code"] for run in offline_runs("out")] == [0]


@pytest.mark.slow
def test_a_server_that_is_down_is_waited_for_once_and_runs_are_kept_offline(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    modes, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **run: modes.append(run["mode"]) or init(**run))
    overrides = "wandb.mode=auto output=out grid.seed=[0,1] data.limit=20"
    done = lightprobe.run(QUICK, overrides.split()).results
    assert modes == ["online", *["offline"] * 3]
    logged = [run["summary"].get("accuracy") for run in offline_runs("out")]
    for results in done:
        assert "did not start in online mode" in results["notes"][-1]
        assert results["metrics"]["accuracy"] in logged


@pytest.mark.parametrize("login", ["host and port", "older host", "another server"])
def test_a_login_is_seen_wherever_wandb_would_see_it(monkeypatch, login):
    server = os.environ["WANDB_BASE_URL"].removeprefix("http://")
    # A loopback name stands in for the host that W&B has moved from.
    older = server.replace("127.0.0.1", "localhost")
    monkeypatch.setattr("wandb.sdk.lib.urls.forge_upstream_url", lambda url: f"http://{older}")
    machine = {"host and port": server, "older host": older, "another server": "127.0.0.1:1"}[login]
    Path(os.environ["NETRC"]).write_text(f"machine {machine}\n login user\n password {'0' * 40}\n")
    monkeypatch.setenv("WANDB_MODE", "offline")  # `wandb.mode=online` overrules it.
    started = time.monotonic()
    assert wandb_runs.is_logged_in() == (login != "another server")
    assert time.monotonic() - started < 10  # The server is not asked.
    assert wandb.setup().settings.mode == "offline"


@pytest.mark.parametrize("mode", ["auto", "offline"])
@pytest.mark.slow
def test_the_service_of_a_process_that_has_ended_is_replaced(quick, monkeypatch, mode):
    wandb.setup()
    stale = os.environ["WANDB_SERVICE"]
    wandb.teardown()
    monkeypatch.setenv("WANDB_SERVICE", stale)
    results = quick(f"wandb.mode={mode} output=out data.limit=20")
    assert not [note for note in results["notes"] if "W&B" in note]
    assert [run["exit_code"] for run in offline_runs("out")] == [0]


def test_a_malformed_key_ends_no_run(quick, monkeypatch):
    Path(os.environ["NETRC"]).write_text("default login user password short\n")
    assert "login failed" in quick("wandb.mode=auto output=out data.limit=20")["notes"][-1]
    assert [run["exit_code"] for run in offline_runs("out")] == [0]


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


def test_a_run_is_kept_in_its_output_after_the_working_folder_changes(quick, monkeypatch):
    wandb.setup()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    quick("wandb.mode=offline output=out data.limit=20")
    assert [run["exit_code"] for run in offline_runs("out")] == [0]


ONLINE = "wandb.mode=auto output=study data.limit=20 scores=[dibs] trainer.dibs_every_step=true"


@pytest.mark.slow
def test_a_server_gets_each_cell_once_with_its_curves_and_the_table(wandb_server):
    overrides = [*ONLINE.split(), "grid.backbone.layer=[0,2]"]
    done = lightprobe.run(QUICK, overrides)
    runs = dict(wandb_server.runs)
    kinds = sorted((run["groupName"], run["jobType"]) for run in runs.values())
    assert kinds == [("study", "cell"), ("study", "cell"), ("study", "summary")]
    for results in done.results:
        [name] = [name for name, run in runs.items() if results["id"] in run["config"]]
        rows = [row for row in wandb_server.history[name] if "steps/step" in row]
        sent = [{"step": row["steps/step"], "test_loss": row["steps/test_loss"]} for row in rows]
        assert sent == results["curves"]["steps"]
        assert [point["step"] for point in sent] == [1, 2, 3]
    [table] = [json.loads(body) for path, body in wandb_server.files.items() if "/cells_" in path]
    accuracies = [row[table["columns"].index("accuracy")] for row in table["data"]]
    assert accuracies == pytest.approx([cell["metrics"]["accuracy"] for cell in done.results])

    shutil.rmtree("study")
    wandb_server.runs.clear()
    wandb_server.deleted = {name}
    lightprobe.run(QUICK, overrides)
    assert len(wandb_server.runs) == 3
    assert runs.keys() - wandb_server.runs.keys() == {name}


@pytest.mark.slow
def test_a_server_that_fails_in_mid_run_loses_no_result(wandb_server, quick, monkeypatch):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "2")
    log = wandb_runs.Tracker.log

    def fail_and_log(tracker, values):
        wandb_server.is_failing = True
        log(tracker, values)

    monkeypatch.setattr(wandb_runs.Tracker, "log", fail_and_log)
    results = quick(ONLINE)
    assert len(wandb_server.runs) == 1
    assert not any(wandb_server.history.values())
    assert lightprobe.load_results("study")["metrics"] == results["metrics"]
    [unsent] = Path("study/wandb").glob("run-*/*.wandb")  # `wandb sync` can send it later.
    assert b"steps/test_loss" in unsent.read_bytes()


@pytest.mark.slow
def test_the_demonstration_draws_and_logs_its_test_loss_at_every_step():
    keys = ["data.limit=40", "trainer.max_epochs=3", "trainer.min_steps=1", "scores=[dibs]"]
    [result] = lightprobe.run("pos_lstm", [*keys, "wandb.mode=offline", "output=out"]).results
    losses = [point["test_loss"] for point in result["curves"]["steps"]]
    assert len(losses) == 3 * result["training"]["steps_per_epoch"]
    assert losses in [list(line.get_ydata()) for line in cell_figure(result).axes[0].lines]
    [run] = offline_runs("out")
    assert [row["steps/test_loss"] for row in run["history"] if "steps/step" in row] == losses
