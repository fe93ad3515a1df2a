"""A result is typed for us, and still a dict for its users."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pandas as pd
import pytest
import yaml

import lightprobe
from lightprobe.store import result as records
from lightprobe.store.json_record import JsonRecord
from lightprobe_core.errors import UserError

ROOT = Path(__file__).parents[3]
STORED = ROOT / "tests/promises/format-1-tables"


@pytest.fixture
def result():
    return lightprobe.load_results(STORED / "eraser")


def test_attributes_are_the_keys_to_any_depth(result):
    stored = json.loads((STORED / "eraser/results.json").read_text())
    assert result.score == result["metrics"][result["headline"]]
    assert result.metrics == stored["metrics"]
    assert result.provenance.layer == stored["provenance"]["layer"]
    assert result.config.backbone.pooling == stored["config"]["backbone"]["pooling"]
    assert result.interventions["erase"].verdict == stored["interventions"]["erase"]["verdict"]
    assert result.nested is None
    assert "nested" not in result
    with pytest.raises(AttributeError, match="no metric"):
        _ = result.metric


def test_a_result_does_what_a_dict_does(result):
    plain = json.loads(json.dumps(result))
    assert result == plain == yaml.safe_load(yaml.safe_dump(result.to_dict()))
    assert pd.json_normalize(result).equals(pd.json_normalize(plain))
    assert pd.DataFrame([result]).equals(pd.DataFrame([plain]))
    for copied in (pickle.loads(pickle.dumps(result)), deepcopy(result), result.copy()):
        assert copied == result
        assert copied.config.backbone.layer == plain["config"]["backbone"]["layer"]
        copied["headline"] = "another"
        assert copied.headline == "another" != result.headline


def rewritten(folder, **changes):
    shutil.copytree(STORED / "eraser", folder)
    path = folder / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_a_key_of_a_later_release_is_kept(tmp_path):
    assert lightprobe.load_results(rewritten(tmp_path / "run", extra=[1]))["extra"] == [1]


@pytest.mark.parametrize(
    "change", [{"folds": {}}, {"controls": {"random": {}}}, {"warnings": ["text"]}, {"id": 7}]
)
def test_a_part_of_another_shape_is_damage(tmp_path, change):
    with pytest.raises(UserError, match="damaged"):
        lightprobe.load_results(rewritten(tmp_path / "run", **change))


def test_the_docs_name_every_key():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/outputs.md").read_text()))
    kinds = [kind for kind in vars(records).values() if isinstance(kind, type)]
    keys = {key for kind in kinds if JsonRecord in kind.__mro__[1:] for key in kind.__annotations__}
    assert {"nested", "rivals"} <= keys
    assert not keys - named


def test_reading_results_needs_no_torch():
    program = f"""
import sys, lightprobe
from pathlib import Path
from lightprobe.store.study import Study

study = {str(STORED / "paper")!r}
lightprobe.load_study(study), lightprobe.compare(study), Study(Path(study)).overview
print("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr
