"""What follows from a key's one declaration."""

import pytest

from lightprobe import load_config
from lightprobe.config import registry
from lightprobe.config.schema import FIELDS
from lightprobe_core.errors import UserError

TABLE = {"task": "label", "data.train": "rows.csv", "backbone.name": "model"}


def test_each_key_of_a_piece_is_read_by_a_piece_of_that_kind():
    for name, declared in FIELDS.items():
        if declared.read_by:
            pieces = registry.pieces_chosen_by(declared.read_by).values()
            assert any(name in piece.keys for piece in pieces), name


@pytest.mark.parametrize(
    ("setting", "without", "reason", "needed"),
    [
        ("data.feature=Number", "", "with task=label", "task=feature"),
        ("backbone.lowercase=true", "", "with backbone.kind=hf", "backbone.kind=static"),
        ("probe.hidden=8", "", "with probe.kind=linear", "probe.kind=mlp"),
        ("probe.penalty=2", "probe.solver=adam", "with probe.solver=adam", "probe.solver=exact"),
        ("trainer.lr=0.5", "probe.solver=exact", "with probe.solver=exact", "probe.solver=adam"),
        ("trainer.sdl_threshold=2", "", "unless scores holds sdl", "scores=[sdl]"),
        ("steer.strengths=[2]", "", "unless interventions holds steer", None),
    ],
)
def test_a_key_is_refused_without_the_piece_that_reads_it(setting, without, reason, needed):
    with pytest.raises(UserError, match=f"{setting.partition('=')[0]} has no effect {reason}"):
        load_config(TABLE, [setting, *without.split()])
    if needed:
        load_config(TABLE, [setting, needed])
