"""The inputs that a job's cells were named after, which may be edited before it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from backbones.base import Backbone
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.plugins import check_imports
from lightprobe.config.schema import Config
from lightprobe.tasks.base import AnyTask
from lightprobe_core.errors import UserError
from lightprobe_core.storage import value_digest


@dataclass(frozen=True)
class Pledge:
    """Digests, taken while planning. They travel with the job to its worker."""

    files: Mapping[str, str]
    plugins: Sequence[str]
    models: Sequence[str]
    """For each distinct backbone."""

    @classmethod
    def of(cls, config: Config, files: Mapping[str, str], sources: Sequence[Source]) -> Self:
        models = [value_digest(backbone.fingerprint) for backbone in _distinct(sources)]
        return cls(files, registry.plugin_digests(config), models)

    def check(self, task: AnyTask, sources: Sequence[Source]) -> None:
        """Refuse to go on with any others, here and now."""
        now = self.of(task.config, task.files, sources)
        if changed := [
            x for x in {**self.files, **now.files} if now.files.get(x) != self.files.get(x)
        ]:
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
    """Each cell is checked, so a bank's layers and heads must not each be looked up on disk."""
    wholes = (backbone.stored_with(layer)[0] for backbone, layer in sources)
    return list({id(whole): whole for whole in wholes}.values())
