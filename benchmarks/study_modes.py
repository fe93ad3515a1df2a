"""One study on EWT in every way that it can run: its numbers, and what workers gain.

python benchmarks/study_modes.py backbone.kind=lstm backbone.name=models/wikitext-lstm-0
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from distributed import Client

import lightprobe
from lightprobe_core.progress import console

STUDY = [
    *("data.limit=600", "scores=[dibs]", "trainer.max_epochs=8", "wandb.mode=disabled"),
    *("grid.backbone.layer=[1,2]", "grid.trainer.lr=[0.001,0.01]", "grid.seed=[0,1,2,3,4,5]"),
    "grid.task=[upos,distance]",
]
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@contextmanager
def dask(*arguments: str) -> Iterator[None]:
    command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def warm_up() -> None:
    """Imports are paid once in a worker's life, and so are left out of the timing."""
    import matplotlib.figure  # noqa: F401

    import lightprobe.running.job  # noqa: F401


def main(folder: Path, settings: list[str], workers_only: bool) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    console.quiet = True

    def run(name: str, *overrides: str) -> tuple[float, dict[str, dict[str, float]]]:
        started = time.perf_counter()
        arguments = [*STUDY, *settings, *overrides, f"output={folder / name}"]
        done = lightprobe.run("pos_distilgpt2", arguments)
        return time.perf_counter() - started, {cell["id"]: cell["metrics"] for cell in done.results}

    runs = {}
    if not workers_only:
        runs |= {"in this process": run("here"), "workers=2": run("local", "workers=2")}
        first_shard = run("shards", "shard=0/2")[0]
        seconds, cells = run("shards", "shard=1/2")
        runs["2 shards in turn"] = first_shard + seconds, cells
    record = folder / "scheduler.json"
    with ExitStack() as stack:
        stack.enter_context(dask("scheduler", "--port", "0", "--scheduler-file", str(record)))
        client = stack.enter_context(Client(scheduler_file=str(record), timeout=60))
        address = json.loads(record.read_text())["address"]
        for count in (1, 2):
            stack.enter_context(dask("worker", address, "--nthreads", "1", "--memory-limit", "0"))
            client.wait_for_workers(count)
            client.run(warm_up)
            runs[f"{count} dask worker"] = run(f"dask{count}", f"cluster.address={address}")

    reference = next(iter(runs.values()))[1]
    for name, (seconds, cells) in runs.items():
        gap = max(
            abs(cells[id_][key] - value)
            for id_, scores in reference.items()
            for key, value in scores.items()
        )
        print(f"{name:<18} {len(cells)} cells  {seconds:6.1f} s  largest difference {gap:g}")
        if gap > 0.005:
            raise SystemExit("The numbers differ.")
    gain = runs["1 dask worker"][0] / runs["2 dask worker"][0]
    print(f"2 workers against 1: {gain:.2f}x")
    if gain < 1.7:
        raise SystemExit("Below the floor of 1.7x.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--workers-only", action="store_true", help="only time 2 workers against 1")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
