"""The package as users get it: built, installed away from the checkout, and run there."""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from synthetic import REPOSITORY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (REPOSITORY / ".git").exists(), reason="needs a git checkout"),
]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_from_the_sdist_runs_the_demonstration_beside_a_users_own_configs(tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=REPOSITORY, text=True).splitlines():
        if (REPOSITORY / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, source / name)
    python("-m", "build", "--no-isolation", source)  # It builds the sdist, and the wheel from that.
    python("-m", "pip", "install", "--no-deps", "--target", site, *source.glob("dist/*.whl"))
    shutil.rmtree(source)

    (work / "configs").mkdir(parents=True)
    (work / "configs" / "pos_lstm.yaml").write_text("not: ours")
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    for package in ("backbones", "datamodules", "probes", "lightprobe", "lightprobe_core"):
        modules = {path.relative_to(REPOSITORY) for path in (REPOSITORY / package).rglob("*.py")}
        assert modules == {path.relative_to(site) for path in (site / package).rglob("*.py")}
    found = python(
        "-c", "from lightprobe.config.parsing import *; print(find_config('pos_lstm'))", **options
    )
    assert found.startswith(str(site))
    assert "MODEL FILE" in python(site / "bin" / "lightprobe", "probe", "--help", **options)
    train = "train --config pos_lstm scores=[] output=out"
    probe = "probe demo sample/subjects.csv backbone.kind=lstm backbone.layer=2 output=probed"
    # One process for both, since importing torch takes longer than either.
    program = (
        f"from lightprobe.cli import main; exit(main({train.split()}) or main({probe.split()}))"
    )
    python("-c", program, **options)
    assert (work / "probed" / "probe.safetensors").is_file()
    assert json.loads((work / "out" / "results.json").read_text())["metrics"]["accuracy"] > 0.7


def test_every_imported_library_is_declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [group for name, group in project["optional-dependencies"].items() if name != "dev"]
    declared = {Requirement(line).name for line in chain(project["dependencies"], *extras)}
    ours = {path.parent.name for path in REPOSITORY.glob("*/__init__.py")}
    imported = set()
    for path in chain(*((REPOSITORY / package).rglob("*.py") for package in ours)):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    for module in imported - ours - sys.stdlib_module_names:
        assert declared & set(map(canonicalize_name, providers.get(module, [module]))), module
