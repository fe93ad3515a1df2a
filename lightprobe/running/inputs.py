"""The backbones and data of a study, each read once in a process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from backbones.text import Text
from lightprobe.config.schema import Config
from lightprobe.interventions.running import check_interventions
from lightprobe.models import Backbones
from lightprobe.tasks.base import AnyTask, Tables, make_task
from lightprobe_core.errors import UserError


@dataclass(frozen=True)
class Reading:
    """A task whose data has been read and checked."""

    task: AnyTask
    texts: Mapping[str, Sequence[Text]]
    """By split, what the backbones must read."""


@dataclass
class Inputs:
    """A plan's jobs use what the planning has read. On a worker, it arrives empty."""

    backbones: Backbones = field(default_factory=Backbones)
    tables: Tables = field(default_factory=dict)
    _readings: dict[str, Reading | UserError] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type["Inputs"], tuple[()]]:
        return Inputs, ()

    def reading(self, config: Config) -> Reading:
        """Cells with the same data share one. So a bad file is read once, however many name it."""
        if (key := _data_key(config)) not in self._readings:
            try:
                source = self.backbones.source(self.backbones.layer(config))
                texts = (task := make_task(config, self.tables)).prepare([source])
                check_interventions(task, source)
                # Tasks on one treebank read the same texts, which are then held and digested once.
                seen = (own.texts for own in self._readings.values() if isinstance(own, Reading))
                self._readings[key] = Reading(task, next((t for t in seen if t == texts), texts))
            except UserError as error:
                self._readings[key] = error
        if isinstance(found := self._readings[key], UserError):
            raise UserError(*found.args)
        return found

    def task(self, config: Config) -> AnyTask:
        found = self._readings.get(_data_key(config))
        if isinstance(found, Reading) and found.task.config == config:
            return found.task
        return make_task(config, self.tables)


def _data_key(config: Config) -> str:
    backbone = config.backbone
    read = [
        config.task,
        config.protocol,
        config.data,
        config.prompt,
        config.scores,
        config.probe.solver,
        config.probe.kind,
        config.interventions,
        config.steer.answers,
    ]
    tokenising = [backbone.spacing, backbone.pooling, backbone.start_token, backbone.revision]
    return repr([*read, backbone.kind, backbone.name, backbone.adapter, *tokenising])
