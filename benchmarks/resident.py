"""The resident memory of a process that no file backs. It takes Linux: elsewhere it is 0."""

import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

LOOK_SECONDS = 0.02


def unmapped_gigabytes(pid: int | str = "self") -> float:
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return sum(map(int, re.findall(r"(?:RssAnon|RssShmem):\s+(\d+)", status))) * 1024 / 1e9
    return 0


def peak_until_exit(process: subprocess.Popen[bytes]) -> float:
    """In gigabytes."""
    peak = 0.0
    while process.poll() is None:
        peak = max(peak, unmapped_gigabytes(process.pid))
        time.sleep(LOOK_SECONDS)
    return peak
