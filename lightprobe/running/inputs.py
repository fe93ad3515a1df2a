"""What cells read: their backbones and data, each read once in a process, and their digests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Self

from backbones.base import Backbone
from backbones.text import Text
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.plugins import check_imports
from lightprobe.config.schema import Config, keys_affecting
from lightprobe.interventions.base import check_interventions
from lightprobe.models import Backbones, Layer
from lightprobe.tasks.base import AnyTask, Tables, make_task
from lightprobe_core.errors import UserError
from lightprobe_core.storage import value_digest

_data_settings = attrgetter(*sorted(keys_affecting("data", "execution")))


@dataclass(frozen=True)
class TaskData:
    """A task whose data has been read and checked."""

    task: AnyTask
    texts: Mapping[str, Sequence[Text]]
    """By split, what the backbones must read."""


@dataclass
class Inputs:
    """A plan's jobs use what the planning has read. On a worker, it arrives empty."""

    backbones: Backbones = field(default_factory=Backbones)
    tables: Tables = field(default_factory=dict)
    _data: dict[str, TaskData | UserError] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type["Inputs"], tuple[()]]:
        return Inputs, ()

    def data(self, config: Config) -> TaskData:
        """Cells with the same data share one. So a bad file is read once, however many name it."""
        key = _data_key(config)
        if key not in self._data:
            try:
                self._data[key] = self._read(config)
            except UserError as error:
                self._data[key] = error
        if isinstance(found := self._data[key], UserError):
            raise UserError(*found.args)
        return found

    def _read(self, config: Config) -> TaskData:
        source = self.backbones.source(self.backbones.layer(config))
        task = make_task(config, self.tables)
        texts = task.prepare([source])
        check_interventions(task, source)
        # Tasks on one treebank read the same texts, which are then held and digested once.
        for known in self._data.values():
            if isinstance(known, TaskData) and known.texts == texts:
                return TaskData(task, known.texts)
        return TaskData(task, texts)

    def task(self, config: Config) -> AnyTask:
        found = self._data.get(_data_key(config))
        if isinstance(found, TaskData) and found.task.config == config:
            return found.task
        return make_task(config, self.tables)


def _data_key(config: Config) -> str:
    return repr(_data_settings(config))


@dataclass(frozen=True)
class CellInputs:
    """All that one cell reads. The mappings are by twin, None being the cell's backbone."""

    config: Config
    data: TaskData
    probed: Mapping[str | None, Sequence[Layer]]
    """One, or those of a mix."""
    embeddings: Mapping[str | None, Layer]
    width: int

    @property
    def layers(self) -> list[Layer]:
        return [*chain(*self.probed.values()), *self.embeddings.values()]

    @property
    def stored(self) -> list[Layer]:
        """As the cache keeps them, with all of a layer's heads together."""
        return [Layer(recipe.all_heads, number) for recipe, number in self.layers]


def inputs_of(config: Config, inputs: Inputs) -> CellInputs:
    backbones = inputs.backbones
    probed = {twin: backbones.layers(config, twin) for twin in (None, *registry.twins_of(config))}
    scores = registry.scores_of(config.scores)
    needy = [name for name, score in scores.items() if score.needs_embeddings]
    embeddings = {
        twin: Layer(layers[0].recipe.residual, 0) for twin, layers in probed.items() if needy
    }
    width = backbones.width(probed[None][0])
    if needy and backbones.width(embeddings[None]) != width:
        raise UserError(f"scores: {needy[0]} needs layer 0 to be as wide as what is probed.")
    return CellInputs(config, inputs.data(config), probed, embeddings, width)


@dataclass(frozen=True)
class InputDigests:
    """Of the inputs that a job's cells were named after. They travel with it to its worker."""

    files: Mapping[str, str]
    plugins: Sequence[str]
    models: Sequence[str]
    """For each distinct backbone."""

    @classmethod
    def of(cls, config: Config, files: Mapping[str, str], sources: Sequence[Source]) -> Self:
        models = [value_digest(backbone.fingerprint) for backbone in _distinct(sources)]
        return cls(files, registry.plugin_digests(config), models)

    def check(self, task: AnyTask, sources: Sequence[Source]) -> None:
        """Raise if any has been edited since, so that nothing is stored under the wrong name."""
        now = self.of(task.config, task.files, sources)
        paths = {**self.files, **now.files}
        if changed := [path for path in paths if now.files.get(path) != self.files.get(path)]:
            raise UserError(f"The data has changed since this study began: {', '.join(changed)}.")
        if now.plugins != self.plugins:
            names = ", ".join(task.config.plugins) or "your script"
            raise UserError(f"A plugin has changed since this study began: {names}.")
        for code in self.plugins:
            check_imports(code)
        for backbone, was, found in zip(_distinct(sources), self.models, now.models, strict=True):
            if found != was:
                raise UserError(f"The model has changed since this study began: {backbone.name}.")
            backbone.built_from.check(backbone.fingerprint)


def _distinct(sources: Sequence[Source]) -> list[Backbone]:
    """Each write is checked, so a job's layers and heads must not each be looked up on disk."""
    wholes = (backbone.stored_with(layer)[0] for backbone, layer in sources)
    return list({id(whole): whole for whole in wholes}.values())
