"""Which of the cells under a folder are current, which are outdated, and which are damaged."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from lightprobe.config.schema import NEUTRAL_KEYS, keys_holding
from lightprobe.store.files import (
    CELLS,
    FORMAT,
    Cell,
    damaged_files,
    load_results,
    read_stored,
    result_folders,
    write_text,
)
from lightprobe.store.result import Result, config_columns
from lightprobe.store.upgrade.results import upgrade_plan
from lightprobe_core.errors import FormatError, UserError
from lightprobe_core.storage import value_digest

DATA_PATHS = sorted(key for key in keys_holding("path") if key.startswith("data."))
MAX_NAMED = 20
PLANNED = "study.json"


@dataclass(frozen=True)
class Planned:
    """`study.json`: which cells a study's folder was last asked for, and which before that."""

    cells: list[str] = field(default_factory=list)
    """The ids of the last grid to be started."""
    outdated: list[str] = field(default_factory=list)
    """The stored cells that had the settings of one of these, and other inputs."""
    earlier: list[str] = field(default_factory=list)
    """The other ids ever planned, the latest first."""


def write_plan(output: Path, cells: Sequence[Cell]) -> None:
    """So that a report can tell a study that is partly done, and the cells that are outdated."""
    try:
        before = read_plan(output)
    except FormatError:
        raise
    except UserError:
        before = Planned()
    ids = dict.fromkeys(cell.id for cell in cells)
    outdated = [cell_id for cell in cells for cell_id in cell.outdates]
    earlier = [cell_id for cell_id in [*before.cells, *before.earlier] if cell_id not in ids]
    plan = Planned([*ids], outdated, earlier)
    write_text(output / PLANNED, json.dumps({"format": FORMAT, **asdict(plan)}))


def read_plan(output: Path, cells: Iterable[Result] = ()) -> Planned:
    """Only those among the study's `cells` are sure to be in `outdated`."""
    if not (path := output / PLANNED).exists():
        return Planned()
    stored = read_stored(path)
    lists = [value for name, value in stored.items() if name != "format"]
    if all(isinstance(ids, list) and all(isinstance(id_, str) for id_ in ids) for ids in lists):
        with suppress(KeyError):
            plan = upgrade_plan(stored, cells)
            return Planned(*(plan[part.name] for part in fields(Planned)))
    raise UserError(f"{path} is damaged.")


@dataclass
class StoredCells:
    """The mappings are by folder."""

    current: dict[Path, Result] = field(default_factory=dict)
    outdated: dict[Path, Result] = field(default_factory=dict)
    """Made from data, a model or a plugin that a later run of their study found changed."""
    damaged: dict[Path, str] = field(default_factory=dict)
    """What is wrong. A cell whose scores can still be read is among the others too."""
    planned: set[str] = field(default_factory=set)
    """The ids of the last grid to be started in each study."""

    @property
    def remarks(self) -> list[str]:
        """Sentences for a reader, about all that is not shown."""
        lines = list(self.damaged.values())[:MAX_NAMED]
        if len(self.damaged) > MAX_NAMED:
            lines.append(f"{len(self.damaged) - MAX_NAMED:,} more cells are damaged.")
        if count := len(self.outdated):
            cells = f"{count:,} outdated cells are" if count > 1 else "1 outdated cell is"
            lines.append(
                f"{cells} left out, such as {next(iter(self.outdated)).name}: the data, model or "
                "plugin has changed since. The study's outdated.csv has their scores."
            )
        return lines

    def lose_file(self, path: Path) -> None:
        self.damaged[path.parent] = (
            f"{path} is damaged, and is not used. To run that cell again, delete its folder."
        )


def read_cells(output: str | Path, only: Sequence[Path] = ()) -> StoredCells:
    """Every finished cell in a run's or a study's folder. At least one can be read.

    A cell that is asked for by its own folder, or among `only`, counts as current.
    """
    stored, errors, studies = StoredCells(), [], dict[Path, dict[Path, Result]]()
    for folder in only or result_folders(output):
        try:
            result = stored.current[folder] = load_results(folder)
        except UserError as error:
            errors.append(str(error))
            stored.damaged[folder] = f"{error} That cell is left out."
            continue
        for path in damaged_files(folder, result):
            stored.lose_file(path)
        if folder.parent.name == CELLS and folder != Path(output) and not only:
            studies.setdefault(folder.parent.parent, {})[folder] = result
    if not stored.current:
        raise UserError(*errors[:MAX_NAMED])
    for study in sorted({*studies, *(path.parent for path in Path(output).rglob(PLANNED))}):
        try:
            plan = read_plan(study, studies.get(study, {}).values())
        except FormatError:
            raise
        except UserError as error:
            plan = Planned()
            stored.damaged[study] = f"{error} The cells that finished last count as current."
        stored.planned.update(plan.cells)
        for folder in _outdated(studies.get(study, {}), plan):
            stored.outdated[folder] = stored.current.pop(folder)
    return stored


def read_current_cells(output: str | Path, only: Sequence[Path] = ()) -> StoredCells:
    """The same, for a view that needs at least one to be current."""
    if not (stored := read_cells(output, only)).current:
        raise UserError(
            f"{output} holds no current result: the data, model or plugin of its cells has "
            "changed, and no new cell has finished. Run the study again."
        )
    return stored


def _outdated(cells: Mapping[Path, Result], plan: Planned) -> list[Path]:
    """The cell that was planned last has the last word on what each of its inputs holds."""
    planned, outdated = set(plan.cells), set(plan.outdated)
    age = {cell_id: number for number, cell_id in enumerate([*plan.cells, *plan.earlier])}
    newest_first = sorted(cells.items(), key=lambda cell: cell[1].provenance.finished, reverse=True)
    newest_first.sort(key=lambda cell: age.get(cell[1].id, len(age)))
    latest, found = dict[str, object](), set()
    for folder, result in newest_first:
        differs = [latest.setdefault(name, held) != held for name, held in _inputs(result)]
        if result.id not in planned and (any(differs) or result.id in outdated):
            found.add(folder)
    return [folder for folder in cells if folder in found]


def _inputs(result: Result) -> Iterator[tuple[str, object]]:
    """A name for each thing that a cell read, and what it held."""
    config, origin, settings = result.config, result.provenance, config_columns(result)
    for file, digest in origin.data_hashes.items():
        yield repr([file, *(settings[key] for key in DATA_PATHS)]), digest
    model = {
        key: value
        for key, value in settings.items()
        if key.startswith("backbone.") and key not in NEUTRAL_KEYS and key != "backbone.layer"
    }
    seed = config.seed if config.backbone.init != "pretrained" else None
    # A model in memory has another kind of fingerprint than the same model by its name.
    yield value_digest([model, seed, origin.backbone.get("kind")]), origin.backbone
    # A plugin's digests are comparable only within one method.
    pieces = config.task, config.probe.kind, config.backbone.kind, sorted(config.scores)
    yield repr([pieces, origin.method]), origin.plugins
