"""Giving each cell its id and its folder, and knowing again those that are stored."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from glob import escape
from pathlib import Path
from typing import NamedTuple

from lightprobe.config import registry
from lightprobe.config.cells import Experiment
from lightprobe.config.rules import ignored_keys
from lightprobe.config.schema import Config, flatten
from lightprobe.models import Backbones, Recipe, layer_name
from lightprobe.running.inputs import CellInputs
from lightprobe.store.files import (
    CELLS,
    OLDER,
    RESULTS,
    Cell,
    load_results,
    stored_id,
    taken,
)
from lightprobe.store.identity import Identity
from lightprobe.store.upgrade.results import former_settings, has_same_inputs
from lightprobe_core.errors import UserError, each
from lightprobe_core.storage import value_digest


class _Stored(NamedTuple):
    folder: Path
    id: str
    identity: Identity
    method: int
    is_older: bool


class _Settings(NamedTuple):
    unread: frozenset[str]
    """The keys that such a cell ignores."""
    digest: str
    """Of the others."""


class Wanted(NamedTuple):
    id: str
    inputs: CellInputs
    identity: Identity
    settings: _Settings


@dataclass
class _Matches:
    """The stored results with the settings of a wanted cell."""

    same: list[_Stored] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)
    """The ids of those that read other data, or another model or plugin."""


def identify(cells: Iterable[CellInputs], backbones: Backbones) -> list[Wanted]:
    """Each distinct cell once: a grid may name one twice, as layer -1 and by its number."""

    @cache
    def fingerprint(recipe: Recipe) -> Mapping[str, object]:
        return backbones[recipe].fingerprint

    def identified(inputs: CellInputs) -> Wanted:
        config, layers = inputs.config, inputs.probed[None]
        flat, layer = flatten(config), layer_name(config, layers[-1].number)
        digested = (
            inputs.data.task.files,
            fingerprint(layers[0].recipe),
            registry.plugin_digests(config),
        )
        identity, settings = Identity.of(flat, layer, *digested), _settings(flat, layer)
        cell_id = value_digest([settings.digest, identity.inputs])[:12]
        return Wanted(cell_id, inputs, identity, settings)

    return list({wanted.id: wanted for wanted in each(identified, cells)}.values())


def _settings(flat: dict[str, object], layer: int | str | None) -> _Settings:
    unread = _shared(frozenset(ignored_keys(flat)) - {"backbone.layer"})
    return _Settings(unread, Identity.of(flat, layer, {}, {}, []).digest_of_settings(unread))


@cache
def _shared(keys: frozenset[str]) -> frozenset[str]:
    """A study has many cells and few distinct sets."""
    return keys


def place_cells(experiment: Experiment, wanted: Sequence[Wanted]) -> tuple[Path, list[Cell]]:
    """The output folder, and a cell for each that is wanted.

    A stored result that needs no new run keeps its id and its folder, whatever grid made it.
    """
    output, axes = _choose_output(experiment, wanted[0]), experiment.axes
    folders = sorted((output / CELLS).glob("*")) if axes else [output]
    # An unfinished or damaged cell is known by the id that ends its folder's name.
    begun = {folder.name.rpartition("-")[2]: folder for folder in folders}
    study, cells = output if axes else None, []
    for cell, matches in zip(wanted, _match(experiment, wanted, folders), strict=True):
        config, cell_id, folder = cell.inputs.config, cell.id, output
        if axes:
            folder = begun.get(cell_id, output / CELLS / f"{_name(config, axes)}-{cell_id}")
        replaced = [stored for stored in matches.same if stored.is_older and config.rerun_older]
        if usable := [stored for stored in matches.same if stored not in replaced]:
            current = min(usable, key=lambda stored: (stored.is_older, stored.folder != folder))
            cell_id, folder = current.id, current.folder
        former = tuple(stored.folder for stored in replaced)
        cells.append(Cell(config, cell_id, folder, study, former, tuple(matches.outdated)))
    return output, cells


def _name(config: Config, axes: Sequence[str]) -> str:
    flat = flatten(config)
    name = ",".join(f"{key.rpartition('.')[2]}={Path(str(flat[key])).name}" for key in axes)
    return re.sub(r"[^\w=,.-]+", "_", name, flags=re.ASCII)[:80]


def _read(folders: Iterable[Path]) -> Iterable[_Stored]:
    """Those that hold a whole result."""
    for folder in folders:
        with suppress(UserError):
            results = load_results(folder / RESULTS)
            method, identity = results["provenance"]["method"], Identity.of_results(results)
            yield _Stored(folder, results["id"], identity, method, "older" in results)


def _match(
    experiment: Experiment, wanted: Sequence[Wanted], folders: Iterable[Path]
) -> list[_Matches]:
    """For each that is wanted. No stored result is given to two."""
    matches = [_Matches() for _ in wanted]

    def assign(cells: Iterable[_Stored], places: Mapping[_Settings, int]) -> list[_Stored]:
        """Returns those that have none of these settings."""
        unreads, left = dict.fromkeys(settings.unread for settings in places), []
        for stored in cells:
            tried = (_Settings(keys, stored.identity.digest_of_settings(keys)) for keys in unreads)
            place = next((places[settings] for settings in tried if settings in places), None)
            if place is None:
                left.append(stored)
            elif has_same_inputs(stored.identity, stored.method, wanted[place].identity):
                matches[place].same.append(stored)
            else:
                matches[place].outdated.append(stored.id)
        return left

    left = assign(_read(folders), {cell.settings: place for place, cell in enumerate(wanted)})
    # The same command may have meant other settings, before a default changed.
    older = [stored for stored in left if stored.is_older]
    for method in {stored.method for stored in older}:
        places = {}
        for place, cell in enumerate(wanted):
            former = former_settings(flatten(cell.inputs.config), experiment, method)
            places[_settings(former, cell.identity.settings["backbone.layer"])] = place
        assign((stored for stored in older if stored.method == method), places)
    return matches


def _choose_output(experiment: Experiment, first: Wanted) -> Path:
    """The folder that the config names, or one under `runs/` that holds nothing else."""
    is_study = bool(experiment.axes)

    def holds_it(*folders: Path) -> bool:
        return bool(_match(experiment, [first], folders)[0].same)

    def is_taken(folder: Path) -> bool:
        if folder.is_file() or (not is_study and (folder / CELLS).exists()):
            return True
        if not (folder / RESULTS).exists():
            return False
        return is_study or not (stored_id(folder) == first.id or holds_it(folder))

    def with_short_id(plain: Path) -> Path:
        """A run keeps its folder even when its id has changed since that was named."""
        named = plain.with_name(f"{plain.name}-{first.id[:8]}")
        pattern = f"{escape(plain.name)}-{'[0-9a-f]' * 8}"
        for folder in [] if named.exists() else sorted(plain.parent.glob(pattern)):
            if holds_it(folder, *folder.glob(f"{OLDER}/*")) and not is_taken(folder):
                return folder
        return named

    if chosen := experiment.configs[0].output:
        output = Path(chosen).expanduser()
    else:
        output = Path("runs", experiment.name)
        if is_study and is_taken(output):
            output = output.with_name(f"{output.name}-study")
        # A sweep's runs may start together, so overrides never compete for the plain name.
        elif not is_study and (experiment.overridden or is_taken(output)):
            output = with_short_id(output)
    if is_taken(output):
        raise taken(output)
    return output
