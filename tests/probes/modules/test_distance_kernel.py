import os
import shutil
import subprocess
import sys

import pytest

from probes.kernels import distance_kernel

SCRIPT = """
import torch
from distance_kernel import _add_block, by_loops

points, gold = torch.tensor([[[0.0], [3.0]]]), torch.tensor([[[0.0, 1], [1, 0]]])
total, _ = by_loops(points, [gold], torch.tensor([2]), False)
print(total.item(), len(_add_block.stats.cache_hits))
"""


def loss_and_cache_hits(folder):
    """In a new process, whose home cannot be written to."""
    (folder / "home").touch()
    home = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(folder / "home"))
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.check_output(command, cwd=folder, env=os.environ | home, text=True).split()


@pytest.mark.slow
def test_a_second_process_does_not_compile_again(tmp_path):
    shutil.copy(distance_kernel.__file__, tmp_path)
    assert loss_and_cache_hits(tmp_path) == ["4.0", "0"]
    assert loss_and_cache_hits(tmp_path) == ["4.0", "1"]


@pytest.mark.slow
def test_a_read_only_installation_works(tmp_path):
    shutil.copy(distance_kernel.__file__, tmp_path)
    (tmp_path / "__pycache__").touch()  # Unlike permissions, a file in the way stops root too.
    assert loss_and_cache_hits(tmp_path) == ["4.0", "0"]
