"""The real data that benchmarks read."""

import os
from pathlib import Path


def data_file(name: str) -> Path:
    path = Path(os.environ.get("LIGHTPROBE_DATA", ""), name)
    if not path.is_file():
        raise SystemExit(f"Point LIGHTPROBE_DATA at a folder that holds {name}.")
    return path.resolve()
