import os
from pathlib import Path

import pytest
import torch

pytest_plugins = ["tiny_models", "architectures", "chats", "wandb_server"]

REPOSITORY = Path(__file__).parents[1]
REAL_DATA = Path(os.environ.get("LIGHTPROBE_DATA") or REPOSITORY.parent / "shared" / "data")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test starts with an empty cache and no local data folder."""
    monkeypatch.setenv("LIGHTPROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LIGHTPROBE_DATA", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def real_data(cache, monkeypatch):
    """The folder of real treebanks, word lists, corpora and vectors."""
    if not REAL_DATA.is_dir():
        pytest.skip("needs real data: point LIGHTPROBE_DATA at it (see docs/data.md)")
    monkeypatch.setenv("LIGHTPROBE_DATA", str(REAL_DATA))
    return REAL_DATA


@pytest.fixture
def quick(tmp_path, monkeypatch):
    """Runs a small experiment in this test's folder, and returns its results."""
    from synthetic import QUICK, SpellingOracle, TreeOracle

    import lightprobe

    monkeypatch.chdir(tmp_path)
    lightprobe.register_backbone("trees", TreeOracle)
    lightprobe.register_backbone("spelling", SpellingOracle)

    def run(*overrides):
        [results] = lightprobe.run(QUICK, " ".join(overrides).split()).results
        return results

    return run


@pytest.fixture
def solved(quick):
    """As `quick`, with the exact solver."""
    from synthetic import SOLVED

    import lightprobe

    def run(*overrides):
        [results] = lightprobe.run(SOLVED, " ".join(overrides).split()).results
        return results

    return run
