"""Studies in real worker processes, some of which are killed."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest
import yaml
from synthetic import QUICK, REPOSITORY
from wandb_files import offline_runs

import lightprobe

SUPPORT = REPOSITORY / "tests" / "support"
STUDY = QUICK | {
    "plugins": [str(SUPPORT / "pausing_plugin.py")],
    "backbone": {"kind": "pausing"},
    "probe": {"kind": "pausing"},
    "grid": {"backbone.name": ["a", "b"], "seed": [0, 1], "backbone.layer": "all"},
}
pytestmark = pytest.mark.slow


def numbers(folder):
    cells = map(lightprobe.load_results, Path(folder).rglob("results.json"))
    return {results["id"]: results["metrics"] for results in cells}


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("out").rglob("results.json")}


@pytest.fixture
def unbroken(quick, tmp_path, monkeypatch):
    """The study's numbers from this process. The test then starts from an empty cache."""
    lightprobe.run(STUDY, ["output=unbroken"])
    monkeypatch.setenv("LIGHTPROBE_CACHE", str(tmp_path / "second cache"))
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    Path("passes").unlink()
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | {"output": "out"}, sort_keys=False))
    return numbers("unbroken")


@pytest.fixture
def start():
    """Starts Python in a process group of its own, which ends with the test."""

    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    with ExitStack() as stack:

        def run(*arguments, **options):
            process = subprocess.Popen(
                [sys.executable, *arguments], start_new_session=True, **options
            )
            stack.callback(end, process)
            return process

        yield run


def train(*overrides):
    return str(REPOSITORY / "train.py"), "--config", "study.yaml", *overrides


def content_of(name, process):
    deadline = time.monotonic() + 300
    while not (Path(name).exists() and Path(name).read_text()):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return Path(name).read_text()


def test_two_workers_give_the_same_numbers_though_one_is_killed(unbroken, start):
    Path("pause-training-1").touch()
    process = start(*train("workers=2"))
    worker = int(content_of("paused-training-1", process))
    assert worker != process.pid
    finished = stamps()
    os.kill(worker, signal.SIGKILL)
    assert process.wait(300) == 0
    assert numbers("out") == unbroken
    assert finished.items() <= stamps().items()
    assert len(Path("passes").read_text().splitlines()) == 2 * 3  # Each split of each backbone.


@pytest.mark.parametrize(("place", "kept"), [("extracting-b", 4), ("training-1", 2)])
def test_a_killed_study_goes_on_where_it_stopped(unbroken, start, place, kept):
    Path(f"pause-{place}").touch()
    process = start(*train())
    content_of(f"paused-{place}", process)
    process.kill()
    process.wait()
    finished = stamps()
    assert len(finished) == kept
    lightprobe.run("study.yaml")
    assert numbers("out") == unbroken
    assert finished.items() < stamps().items()
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_a_fit_is_a_failure_and_closes_the_wandb_runs(unbroken, start, sent):
    Path("pause-training-0").touch()
    # A shell's background jobs, such as this test may be, inherit an ignored SIGINT.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = start(*train("wandb.mode=offline"), preexec_fn=listen)
    content_of("paused-training-0", process)
    process.send_signal(sent)
    assert process.wait(120) == 128 + sent
    assert [run["exit_code"] for run in offline_runs("out")] == [1, 1]
    assert not stamps()


@pytest.mark.parametrize(("place", "workers"), [("extracting-a", 1), ("training-1", 2)])
def test_sigterm_in_extraction_or_with_workers_is_a_failure_too(unbroken, start, place, workers):
    Path(f"pause-{place}").touch()
    process = start(*train(f"workers={workers}", "wandb.mode=offline"))
    content_of(f"paused-{place}", process)
    process.terminate()
    assert process.wait(120) in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert len(stamps()) < len(unbroken)
    codes = {run["exit_code"] for run in offline_runs("out")}
    assert codes - {0} == ({1} if workers > 1 else set())  # None would be a run left open.


def test_a_separately_started_scheduler_and_worker_give_the_same_numbers(unbroken, start):
    local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    scheduler = start(
        "-m", "dask", "scheduler", *local, "--port", "0", "--scheduler-file", "scheduler.json"
    )
    address = json.loads(content_of("scheduler.json", scheduler))["address"]
    Path("elsewhere").mkdir()
    start("-m", "dask", "worker", address, *local, "--nthreads", "1", cwd="elsewhere")
    assert lightprobe.run("study.yaml", [f"cluster.address={address}"]).failures == {}
    assert numbers("out") == unbroken
