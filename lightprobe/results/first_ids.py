"""Finding a cell that release 1 stored under another id than it would get today.

That id knew neither what a plugin imports, nor that a model was misread.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lightprobe.config.cells import Experiment
from lightprobe.core.errors import UserError
from lightprobe.results.store import CELLS, load_results


def keeps_first_id(
    experiment: Experiment, first_id: str, fingerprint: Mapping[str, object], plugins: Sequence[str]
) -> bool:
    """Whether that release's result is there, or one that today's very inputs put in its place."""
    today = json.loads(json.dumps([fingerprint, plugins]))
    for folder in _folders(experiment, first_id):
        with suppress(UserError):
            origin = (results := load_results(folder))["provenance"]
            is_same = "method" not in origin or [origin["backbone"], origin["plugins"]] == today
            if results["id"] == first_id and is_same:
                return True
    return False


def _folders(experiment: Experiment, first_id: str) -> Iterator[Path]:
    if chosen := experiment.configs[0].output:
        outputs = [Path(chosen).expanduser()]
    else:
        outputs = [
            Path("runs", experiment.name + end) for end in ("", "-study", f"-{first_id[:8]}")
        ]
    for output in outputs:
        yield from (output / CELLS).glob(f"*-{first_id}") if experiment.axes else [output]
