"""The GPU benchmark runs, at its tiny size, on a host that lacks what only studies need."""

import json
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
ABSENT = ["omegaconf", "wandb", "gensim", "dask", "distributed", "pooch", "platformdirs"]
WITHOUT_THEM = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
sys.path.insert(0, "benchmarks")
runpy.run_path("benchmarks/gpu.py", run_name="__main__")
"""


def test_every_part_agrees_with_its_baseline(tmp_path):
    out = tmp_path / "gpu.json"
    command = [sys.executable, "-c", WITHOUT_THEM, "--tiny", "--out", out]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    del environment["LIGHTPROBE_CACHE"]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(out.read_text())
    for part in ("extraction", "shared_opening", "bank", "exact", "loading"):
        assert report[part]["agrees"] is True
    for side in ("lightprobe", "transformers"):
        assert report["extraction"][side]["tokens_per_second"] > 0
        assert report["extraction"][side]["error"] < 0.03
