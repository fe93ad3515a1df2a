"""From dotted keys to one checked `Config` for each point of the grid."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightprobe.config import registry
from lightprobe.config.checkpoints import matching_paths
from lightprobe.config.parsing import (
    Overrides,
    apply_overrides,
    convert,
    dotted,
    find_config,
    read_config,
)
from lightprobe.config.plugins import load_plugins
from lightprobe.config.rules import (
    check,
    check_inputs,
    ignored_keys,
    layered_defaults,
    reads_layer,
    with_solvers,
)
from lightprobe.config.schema import DEFAULTS, MIX, SECTIONS, STUDY_KEYS, Config, assemble, keys_of
from lightprobe_core.errors import UserError, each

MAX_CELLS = 200_000
DEMONSTRATION = "pos_lstm"
"""The config with which anything is tried, so its extras give way to what an override needs."""
EVERY_STEP = "trainer.dibs_every_step"
ONE_OF_ALL = {"backbone.layer": -1, "backbone.head": 0}
"""The axes that may say `all`, each with the value that stands for it until a plan is made."""

ConfigSource = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class Experiment:
    """What the user asked for: one cell, or a study of many."""

    name: str
    configs: list[Config]
    axes: list[str]
    """The keys that the grid sets. Without any, the experiment is a single run."""
    all_layers: bool
    """Whether each config stands for every layer of its backbone, which takes torch to count."""
    overridden: bool
    """Whether an override changes any cell of the config as it is written."""
    all_heads: bool = False
    """Whether each config that has a head stands for every head."""
    given: frozenset[str] = frozenset()
    """The keys that the config or an override sets. The others have their defaults."""

    @property
    def only_config(self) -> Config:
        if len(self.configs) > 1 or self.all_layers or self.all_heads:
            advice = "backbone.layer=N" if self.axes == ["backbone.layer"] else "grid=null"
            raise UserError(f"This needs a single run, and the config has a grid. Add {advice}.")
        return self.configs[0]


def load_experiment(
    source: ConfigSource,
    overrides: Overrides = (),
    *,
    names_inputs: bool = True,
    fixed: Mapping[str, Any] | None = None,
) -> Experiment:
    """Read a file, a shipped config by name, or a mapping, and check every cell.

    Without `names_inputs`, the caller holds the data and vectors, so no file or model is asked for.
    `fixed` keys describe what the caller holds in memory. They win over the config's own.
    """
    if isinstance(source, Mapping):
        name, written = "experiment", dotted(source)
    else:
        path = find_config(source)
        name, written = path.stem, read_config(path)
    flat, pinned = _overridden(written, overrides, fixed or {})
    changed = {key for key in flat | written if flat.get(key) != written.get(key)}
    axes, slurm = _pop_under(flat, "grid."), _pop_under(flat, "cluster.slurm.")
    load_plugins(convert("plugins", flat.get("plugins")))

    counted = {key: [one] for key, one in ONE_OF_ALL.items() if axes.get(key) in ("all", ["all"])}
    points = _points(axes | counted, pinned)
    cells = [_typed(flat | point) | {"cluster.slurm": slurm} for point in points]
    overridden = {key.removeprefix("grid.") for key in pinned}
    if name == DEMONSTRATION and written.get("backbone.name") == "demo":
        cells = [_without_unsuited_extras(cell, overridden) for cell in cells]

    configs = _complete(cells)
    each(check_inputs, configs if names_inputs else ())
    each(check, configs)
    varied = list(dict.fromkeys(chain(*points)))
    if "backbone.layer" in axes and not any(map(reads_layer, configs)):
        raise UserError(
            "grid.backbone.layer has no effect: prompts use the whole model, and "
            "data.level=subword only its embeddings. Remove it, or set data.level=word."
        )
    _refuse_idle_overrides(configs, overridden)
    if configs[0].shard and not varied:
        raise UserError("shard divides a study, and this config has no grid.")
    return Experiment(
        name,
        configs,
        axes=varied,
        all_layers="backbone.layer" in counted,
        all_heads="backbone.head" in counted,
        overridden=bool(changed - STUDY_KEYS),
        given=frozenset(chain(*cells)),
    )


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """The checked config of a single run, with every default filled in.

    `source` is a file, the name of a shipped config, or a mapping. `overrides` are as for `run`.
    """
    return load_experiment(source, overrides).only_config


def _overridden(
    written: dict[str, Any], overrides: Overrides, fixed: Mapping[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """The merged keys, and those among them that the caller set, which no grid may vary."""
    given = apply_overrides({}, overrides)
    for key, value in fixed.items():
        if given.get(key, value) != value or f"grid.{key}" in given:
            raise UserError(f"{key} follows from the model or table that you passed. Remove it.")
    return apply_overrides(apply_overrides(written, overrides), fixed), {*given, *fixed}


def _refuse_idle_overrides(configs: list[Config], overridden: set[str]) -> None:
    """In a config these keys may lie idle, so that it can be tried on a table or with no twin."""
    first = configs[0]
    reads_tables = all(registry.task_entry(config.task).reads_table for config in configs)
    if "data.name" in overridden and first.data.name and reads_tables:
        raise UserError(f"data.name has no effect with task={first.task}. Remove it.")
    has_twin = any(c.backbone.init != "pretrained" or registry.twins_of(c) for c in configs)
    if "backbone.init_seed" in overridden and first.backbone.init_seed is not None and not has_twin:
        raise UserError(
            "backbone.init_seed has no effect without a random twin. Remove it, or set "
            "controls=[random]."
        )


def _pop_under(flat: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): flat.pop(key) for key in list(flat) if key.startswith(prefix)}


def _points(axes: dict[str, Any], pinned: set[str]) -> list[dict[str, Any]]:
    choices = []
    # Whole sections come first, so that an axis over one of their keys wins.
    for name in sorted(axes, key=lambda name: name not in SECTIONS):
        values = matching_paths(axes[name]) if name == "backbone.name" else axes[name]
        if name in STUDY_KEYS or (name in SECTIONS and keys_of(SECTIONS[name]) <= STUDY_KEYS):
            raise UserError(f"grid.{name}: {name} holds for the whole study, and cannot vary.")
        if not isinstance(values, list | tuple | range) or not values:
            raise UserError(f"grid.{name} must be a list of one or more values, not {values!r}.")
        settings = [dotted({name: value}).items() for value in values]
        choices.append([[pair for pair in pairs if pair[0] not in pinned] for pairs in settings])
    if (cells := math.prod(map(len, choices))) > MAX_CELLS:
        raise UserError(f"grid: {cells:,} cells are over the limit of {MAX_CELLS:,}.")
    return [dict(chain(*point)) for point in product(*choices)]


def _typed(flat: dict[str, Any]) -> dict[str, Any]:
    if any("${" in str(value) for value in flat.values()):
        flat = _interpolated(flat)
    return dict(each(lambda name: (name, convert(name, flat[name])), flat))


def _without_unsuited_extras(cell: dict[str, Any], overridden: set[str]) -> dict[str, Any]:
    """The demonstration's twin needs a backbone that has one, and its steps need the small sample.

    A test after every step takes seconds on that, and hours on a real treebank.
    """
    extras = {"controls", EVERY_STEP} - overridden
    [plain] = with_solvers([{key: value for key, value in cell.items() if key not in extras}])
    flat = layered_defaults(plain) | plain
    is_sample = flat["data.name"] == "sample" and not (flat["data.train"] or flat["data.test"])
    takes_init = "init" in registry.backbone_entry(flat["backbone.kind"]).options
    suits = {
        "controls": takes_init and flat["backbone.init"] == "pretrained",
        EVERY_STEP: is_sample and EVERY_STEP not in ignored_keys(flat),
    }
    return {key: value for key, value in cell.items() if key not in extras or suits[key]}


def _interpolated(flat: dict[str, Any]) -> dict[str, Any]:
    """Resolve OmegaConf's `${backbone.name}` and `${oc.env:HOME}`."""
    tree, resolved = OmegaConf.create(), {}
    try:
        for name, value in (DEFAULTS | flat).items():
            OmegaConf.update(tree, name, str(value) if isinstance(value, Path) else value)
        for name in flat:
            value = OmegaConf.select(tree, name)
            resolved[name] = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        raise UserError(f"{name}: {str(error).splitlines()[0]}") from None
    return resolved


def _complete(cells: list[dict[str, Any]]) -> list[Config]:
    """Fill in defaults. A setting must matter to some cell, and the others go without it."""
    configs, used, refusals = [], set(), {}
    for given in with_solvers(cells):
        defaults = layered_defaults(given)
        flat = defaults | given
        ignored = ignored_keys(flat)
        for name, value in given.items():
            if name not in ignored:
                used.add(name)
            elif value != defaults[name]:
                refusals[name], flat[name] = ignored[name], defaults[name]
        if flat["backbone.layer"] == MIX:  # It brings a score of its name.
            flat["scores"] = list(dict.fromkeys([*flat["scores"], MIX]))
        configs.append(assemble(flat))
    if unused := sorted(refusals.keys() - used):
        raise UserError(*(f"{name} has no effect {refusals[name]}. Remove it." for name in unused))
    return configs
