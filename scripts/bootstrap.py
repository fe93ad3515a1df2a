"""Make .venv with lightprobe in it, then run any further arguments with its Python.

python scripts/bootstrap.py train.py --config configs/pos_lstm.yaml
python scripts/bootstrap.py -m pytest

The test tools are installed only for pytest, or if the first argument is --dev.
"""

import hashlib
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
STAMP = VENV / "lightprobe-installed"
CPU_TORCH = "torch==2.13.0+cpu"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def succeeds(*command: str, quiet: bool = False) -> bool:
    return subprocess.run(command, capture_output=quiet, check=False).returncode == 0


def pip_install(*arguments: str, quiet: bool = False) -> bool:
    install = (str(PYTHON), "-m", "pip", "install", "--disable-pip-version-check", "-q")
    return succeeds(*install, *arguments, quiet=quiet)


def install_cpu_torch() -> None:
    """PyPI's torch for Linux brings several GB of CUDA libraries, of no use without a GPU."""
    has_gpu = shutil.which("nvidia-smi") and succeeds("nvidia-smi", "-L", quiet=True)
    has_torch = succeeds(str(PYTHON), "-m", "pip", "show", "torch", quiet=True)
    if platform.system() != "Linux" or has_gpu or has_torch:
        return
    print("No GPU found: installing the CPU build of torch.", flush=True)
    # Your own index or mirror comes first.
    for source in ([], ["--index-url", CPU_INDEX]):
        if pip_install("--no-deps", "--retries", "1", *source, CPU_TORCH, quiet=True):
            return
    print("No CPU build could be had, so torch comes from the default index.", flush=True)


def main() -> int:
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        sys.exit(f"lightprobe needs Python 3.11 to 3.13, and this is {platform.python_version()}.")
    arguments = sys.argv[2:] if sys.argv[1:2] == ["--dev"] else sys.argv[1:]
    extras = "[dev]" if sys.argv[1:2] == ["--dev"] or arguments[:2] == ["-m", "pytest"] else ""
    version = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not (STAMP.exists() and STAMP.read_text().startswith(version + extras)):
        if not PYTHON.exists():
            venv.create(VENV, with_pip=True, symlinks=sys.platform != "win32")
        install_cpu_torch()
        what = "lightprobe and its test tools" if extras else "lightprobe"
        print(f"Installing {what} into .venv. This takes a few minutes, once.", flush=True)
        if not pip_install("-e", f"{ROOT}{extras}"):
            return 1
        STAMP.write_text(version + extras)
    return subprocess.call([PYTHON, *arguments]) if arguments else 0


if __name__ == "__main__":
    sys.exit(main())
