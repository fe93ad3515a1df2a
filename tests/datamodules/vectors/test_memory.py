"""A long evaluation does not hold on to the memory that its batches have freed."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from synthetic import CPU

from datamodules.vectors.examples import EVALUATION_WORDS, EvaluationBatches, Examples
from datamodules.vectors.gathering import Vectors


def resident_megabytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's heap")
def test_holes_between_what_is_kept_go_back_to_the_system():
    words = 100 * EVALUATION_WORDS
    rows, ones = np.arange(words), np.ones(words, int)
    examples = Examples(Vectors([torch.zeros(words, 1)], None, CPU), rows, ones[None], ones)
    blocks = [b"." * 100_000 for _ in range(3000)]
    whole = resident_megabytes()
    blocks = blocks[19::20]
    assert resident_megabytes() > whole - 50, "freeing alone must not give the memory back"
    ids = [batch["ids"] for batch in EvaluationBatches(examples, keep=False)]
    assert resident_megabytes() < whole - 200
    assert torch.cat(ids).tolist() == rows.tolist()
