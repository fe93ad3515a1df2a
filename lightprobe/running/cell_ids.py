"""Naming cells, so that one which has finished is known again."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightprobe import registry
from lightprobe.building.backbones import Backbones, Recipe
from lightprobe.building.blends import blend_of
from lightprobe.config.cells import Experiment
from lightprobe.config.schema import DEFAULTS, NEUTRAL_KEYS, Config, flatten
from lightprobe.core.storage import value_digest
from lightprobe.results.first_ids import keeps_first_id
from lightprobe.running.reads import Reads


class _Origin(NamedTuple):
    fingerprint: Mapping[str, object]
    plugins: Sequence[str]


class CellIds:
    """A study has many cells and few models and plugins, so each of those is looked at once."""

    def __init__(self, experiment: Experiment, backbones: Backbones) -> None:
        self.experiment, self.backbones = experiment, backbones
        self._known: dict[tuple[object, ...], tuple[_Origin, _Origin]] = {}

    def of(self, reads: Reads) -> str:
        """Today's id, unless release 1 stored the cell under another."""
        today, then = self._origins(reads.config, reads.probed[None][0].recipe)
        if then != today and keeps_first_id(self.experiment, id_ := _cell_id(reads, *then), *today):
            return id_
        return _cell_id(reads, *today)

    def _origins(self, config: Config, recipe: Recipe) -> tuple[_Origin, _Origin]:
        """As they are known today, and as release 1 knew them."""
        if (key := (recipe, config.task, config.probe.kind, *config.scores)) not in self._known:
            backbone = self.backbones[recipe]
            first_plugins = registry.plugin_digests(config, as_first_released=True)
            self._known[key] = (
                _Origin(backbone.fingerprint, registry.plugin_digests(config)),
                _Origin(backbone.fingerprint, first_plugins),
            )
        return self._known[key]


def _cell_id(reads: Reads, fingerprint: object, plugins: Sequence[str]) -> str:
    """A digest of all that decides a cell's numbers: its settings, data, model and plugins."""
    # Only what differs from the defaults counts, so that a later release's new keys do not.
    settings = {
        name: sorted(value) if name in ("scores", "controls", "interventions") else value
        for name, value in flatten(reads.config).items()
        if name not in NEUTRAL_KEYS and value != DEFAULTS[name]
    }
    inputs = [reads.data.task.files, plugins, value_digest(fingerprint)]
    layer = blend_of(reads.config).name(reads.probed[None][-1].number)
    return value_digest([settings | {"backbone.layer": layer}, inputs])[:12]
