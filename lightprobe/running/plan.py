"""Working out a whole study before any of it runs: cells, banks and extractions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from backbones.lightning_setup import choose_device
from backbones.text import Text
from datamodules.vectors.cache import entry_folder, missing_layers
from datamodules.vectors.sources import Source
from lightprobe import registry
from lightprobe.building.backbones import Backbones, source_key
from lightprobe.config.cells import Experiment
from lightprobe.config.rules import reads_layer, shard_of
from lightprobe.config.schema import DEFAULTS, NEUTRAL_KEYS, Config, flatten
from lightprobe.core.errors import UserError, each
from lightprobe.core.storage import value_digest
from lightprobe.results.store import Cell, choose_output, is_finished, place_cells
from lightprobe.running.extraction import Extraction
from lightprobe.running.job import make_task

VARY_WITHIN_BANK = {"backbone.layer", "backbone.init", "backbone.init_seed", "controls"}
VARY_WITHIN_BANK |= {"trainer.lr", "probe.weight_decay"}
# Each step gathers from every source, and each cell holds a W&B run open.
MAX_SOURCES_IN_BANK = 16
MAX_CELLS_IN_BANK = 32


@dataclass
class Job:
    """A bank's unfinished cells, and the places in `Plan.extractions` that they wait for."""

    cells: list[Cell]
    needs: list[int]


@dataclass
class Plan:
    output: Path
    is_study: bool
    cells: list[Cell]
    """All of them, finished or not, in every shard."""
    finished: int
    jobs: list[Job] = field(default_factory=list)
    extractions: list[Extraction] = field(default_factory=list)
    """Only those that the cache does not hold yet."""

    @property
    def disk_bytes(self) -> int:
        return sum(extraction.missing_bytes for extraction in self.extractions)


@dataclass
class _Data:
    """What the plan needs of a task. Cells with the same data share one."""

    files: Mapping[str, str]
    texts: Mapping[str, Sequence[Text]]
    code: list[str]


def runs_here(config: Config) -> bool:
    """Whether one process does all the work, so that no cluster is needed."""
    alone = config.workers == 1 or (config.workers == "auto" and torch.cuda.device_count() < 2)
    return alone and not (config.cluster.address or config.cluster.slurm)


def make_plan(experiment: Experiment) -> Plan:
    """Every mistake that shows without loading a model is raised here."""
    planner = _Planner()
    first = experiment.configs[0]
    if runs_here(first):
        choose_device(first.trainer.accelerator)
    by_id = dict(each(lambda own: (planner.identify(own), own), planner.expand(experiment)))
    is_study = bool(experiment.axes)
    output = choose_output(experiment, next(iter(by_id)), is_study)
    cells = place_cells(by_id, output, experiment.axes)
    done = {cell.id for cell in cells if is_finished(cell)}
    plan = Plan(output, is_study, cells, len(done))
    # Banks are dealt out before the finished are dropped, so that shards never trade cells.
    shard, shards = shard_of(first)
    banks = [[c for c in bank if c.id not in done] for bank in planner.banks(cells)[shard::shards]]
    planner.schedule([bank for bank in banks if bank], plan)
    return plan


def describe_plan(plan: Plan) -> str:
    to_run = sum(len(job.cells) for job in plan.jobs)
    return (
        f"Cells: {len(plan.cells):,}, of which {plan.finished:,} finished and {to_run:,} to run "
        f"here. Banks: {len(plan.jobs):,}. Extractions: {len(plan.extractions):,}, which need "
        f"{plan.disk_bytes / 1e9:,.2f} GB of disk."
    )


class _Planner:
    def __init__(self) -> None:
        self.backbones = Backbones()
        self._data: dict[str, _Data] = {}
        self._mistakes: dict[str, tuple[str, ...]] = {}
        self._fingerprints: dict[int, str] = {}

    def expand(self, experiment: Experiment) -> Iterator[Config]:
        for config in experiment.configs:
            if not (experiment.all_layers and reads_layer(config)):
                yield config
                continue
            for layer in range(len(self.backbones.source(config).backbone.widths)):
                yield replace(config, backbone=replace(config.backbone, layer=layer))

    def identify(self, config: Config) -> str:
        """A digest of all that decides a cell's numbers: its settings, data, model and plugins."""
        sources = self.backbones.sources(config)
        if len({backbone.widths[layer] for backbone, layer in sources}) > 1:
            raise UserError("scores: conditional needs layer 0 to be as wide as backbone.layer.")
        data, (backbone, layer) = self.data(config, sources[0]), sources[0]
        if id(backbone) not in self._fingerprints:
            self._fingerprints[id(backbone)] = value_digest(backbone.fingerprint)
        # Only what differs from the defaults counts, so that a later release's new keys do not.
        settings = {
            name: sorted(value) if name in ("scores", "controls") else value
            for name, value in flatten(config).items()
            if name not in NEUTRAL_KEYS and value != DEFAULTS[name]
        }
        inputs = [data.files, data.code, self._fingerprints[id(backbone)]]
        return value_digest([settings | {"backbone.layer": layer}, inputs])[:12]

    def data(self, config: Config, source: Source) -> _Data:
        backbone = config.backbone
        read = [config.task, config.data, config.prompt, config.scores, config.probe.kind]
        key = repr([*read, backbone.kind, backbone.name, backbone.spacing])
        if key in self._mistakes:  # So that a bad file is read once, however many cells name it.
            raise UserError(*self._mistakes[key])
        if key not in self._data:
            try:
                task = make_task(config)
                texts = task.prepare([source])
            except UserError as error:
                self._mistakes[key] = error.args
                raise
            # Tasks on one treebank read the same texts, which are then held and digested once.
            texts = next((seen.texts for seen in self._data.values() if seen.texts == texts), texts)
            self._data[key] = _Data(task.files, texts, registry.plugin_digests(config))
        return self._data[key]

    def banks(self, cells: Sequence[Cell]) -> list[list[Cell]]:
        groups: dict[str, list[list[Cell]]] = {}
        sources_of: dict[str, set[tuple[int, int]]] = {}
        for cell in cells:
            sources = self.backbones.sources(cell.config)
            shared = [v for k, v in flatten(cell.config).items() if k not in VARY_WITHIN_BANK]
            key = repr([shared, sources[0].backbone.widths[sources[0].layer]])
            banks, own = groups.setdefault(key, [[]]), set(map(source_key, sources))
            sources_of[key] = sources_of.get(key, set()) | own
            if len(banks[-1]) == MAX_CELLS_IN_BANK or len(sources_of[key]) > MAX_SOURCES_IN_BANK:
                banks.append([])
                sources_of[key] = own
            banks[-1].append(cell)
        return [bank for banks in groups.values() for bank in banks]

    def schedule(self, banks: Sequence[list[Cell]], plan: Plan) -> None:
        found: dict[tuple[int, int], tuple[Path, ...]] = {}
        wanted: dict[tuple[Path, ...], tuple[Extraction, Any, list[int]]] = {}
        needs: list[set[tuple[Path, ...]]] = [set() for _ in banks]
        for bank, own in zip(banks, needs, strict=True):
            for config in (cell.config for cell in bank):
                for twin in (None, *registry.twins_of(config)):
                    backbone, layer = source = self.backbones.source(config, twin)
                    texts = self.data(config, source).texts
                    key = id(backbone), id(texts)
                    if key not in found:
                        found[key] = tuple(entry_folder(backbone, part) for part in texts.values())
                    if found[key] not in wanted:
                        words = [sum(len(text.words) for text in part) for part in texts.values()]
                        wanted[found[key]] = Extraction(config, twin, sum(words)), backbone, words
                    wanted[found[key]][0].layers |= {layer, *[0] * ("conditional" in config.scores)}
                    own.add(found[key])
        places = {}
        for folders, (extraction, backbone, words) in wanted.items():
            for folder, count in zip(folders, words, strict=True):
                shapes = {layer: (count, backbone.widths[layer]) for layer in extraction.layers}
                for layer in missing_layers(folder, shapes):
                    extraction.missing_bytes += 4 * count * backbone.widths[layer]
            if extraction.missing_bytes:
                places[folders] = len(plan.extractions)
                plan.extractions.append(extraction)
        for bank, own in zip(banks, needs, strict=True):
            plan.jobs.append(Job(bank, sorted(places[key] for key in own if key in places)))
