"""Working out a whole study, once, before any of it runs: cells, banks and extractions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, product
from pathlib import Path

import torch

from backbones.lightning_setup import choose_device
from datamodules.vectors.cache import entry_folder
from lightprobe import registry
from lightprobe.building.backbones import Layer, Recipe, recipe_of
from lightprobe.building.blends import blend_of, every_layer
from lightprobe.config.cells import Experiment
from lightprobe.config.rules import reads_layer, shard_of
from lightprobe.config.schema import DEFAULTS, NEUTRAL_KEYS, Config, flatten
from lightprobe.core.errors import UserError, each
from lightprobe.core.storage import value_digest
from lightprobe.results.first_ids import keeps_first_id
from lightprobe.results.store import Cell, choose_output, is_finished, place_cells
from lightprobe.running.extraction import Extraction
from lightprobe.running.inputs import Inputs, Reading
from lightprobe.running.job import Job
from lightprobe.running.training import CellProbes

VARY_WITHIN_BANK = {"backbone.layer", "backbone.init", "backbone.init_seed", "controls"}
VARY_WITHIN_BANK |= {"backbone.head", "trainer.lr", "probe.weight_decay"}
# Each step gathers from every source, and each cell holds a W&B run open.
MAX_SOURCES_IN_BANK = 16
MAX_CELLS_IN_BANK = 32
# A layer's heads together are as much to gather as the layer, and count as one source.
MAX_HEADS_IN_BANK = 160


@dataclass(frozen=True)
class Plan:
    output: Path
    is_study: bool
    cells: list[Cell]
    """All of them, finished or not, in every shard."""
    finished: int
    jobs: list[Job]
    extractions: list[Extraction]
    """Only those that the cache does not hold yet."""
    disk_bytes: int

    def __str__(self) -> str:
        to_run = sum(len(job.cells) for job in self.jobs)
        small = f" ({self.disk_bytes / 1e6:.2f} MB)" * (0 < self.disk_bytes < 1e8)
        return (
            f"Cells: {len(self.cells):,}, of which {self.finished:,} finished and {to_run:,} to "
            f"run here. Banks: {len(self.jobs):,}. Extractions: {len(self.extractions):,}, which "
            f"need {self.disk_bytes / 1e9:,.2f} GB of disk{small}."
        )


@dataclass(frozen=True)
class _Reads:
    """All that one cell reads. The mappings are by twin, None being the cell's own backbone."""

    config: Config
    data: Reading
    probed: Mapping[str | None, Sequence[Layer]]
    """One, or those of a blend."""
    embeddings: Mapping[str | None, Layer]
    width: int

    @property
    def layers(self) -> list[Layer]:
        return [*chain(*self.probed.values()), *self.embeddings.values()]

    @property
    def stored(self) -> list[Layer]:
        """As the cache keeps them, with all of a layer's heads together."""
        return [Layer(recipe.all_heads, number) for recipe, number in self.layers]


def runs_here(config: Config) -> bool:
    """Whether one process does all the work, so that no cluster is needed."""
    alone = config.workers == 1 or (config.workers == "auto" and torch.cuda.device_count() < 2)
    return alone and not (config.cluster.address or config.cluster.slurm)


def make_plan(experiment: Experiment, inputs: Inputs | None = None) -> Plan:
    """Every mistake that shows without loading a model is raised here."""
    first, inputs = experiment.configs[0], inputs or Inputs()
    if runs_here(first):
        choose_device(first.trainer.accelerator)
    fingerprint = cache(lambda recipe: inputs.backbones[recipe].fingerprint)
    as_first_read = cache(lambda recipe: inputs.backbones[recipe].as_read_by(1).fingerprint)

    def identified(config: Config) -> tuple[str, _Reads]:
        own = _reads_of(config, inputs)
        recipe = own.probed[None][0].recipe
        today = fingerprint(recipe), registry.plugin_digests(config)
        then = as_first_read(recipe), registry.plugin_digests(config, as_first_released=True)
        if then != today and keeps_first_id(experiment, first_id := _cell_id(own, *then), *today):
            return first_id, own
        return _cell_id(own, *today), own

    reads = dict(each(identified, _expand(experiment, inputs)))
    is_study = bool(experiment.axes)
    output = choose_output(experiment, next(iter(reads)), is_study)
    cells = place_cells({id_: own.config for id_, own in reads.items()}, output, experiment.axes)
    done = {cell.id for cell in cells if is_finished(cell)}
    # Banks are dealt out before the finished are dropped, so that shards never trade cells.
    shard, shards = shard_of(first)
    banks = [[c for c in bank if c.id not in done] for bank in _banks(cells, reads)[shard::shards]]
    banks = [bank for bank in banks if bank]
    wanted, needs = _extractions([[reads[cell.id] for cell in bank] for bank in banks], inputs)
    missing = {key: size for key, own in wanted.items() if (size := own.missing_bytes)}
    places = {key: place for place, key in enumerate(missing)}
    jobs = [
        _job(bank, reads, inputs, sorted(places[key] for key in own & places.keys()))
        for bank, own in zip(banks, needs, strict=True)
    ]
    extractions = [wanted[key] for key in missing]
    return Plan(output, is_study, cells, len(done), jobs, extractions, sum(missing.values()))


def _expand(experiment: Experiment, inputs: Inputs) -> Iterator[Config]:
    for config in experiment.configs:
        own, backbones = config.backbone, inputs.backbones
        layers = [own.layer]
        heads: Sequence[int | None] = [own.head]
        if experiment.all_layers and reads_layer(config):
            layers = [*every_layer(backbones[recipe_of(config)])]
        if experiment.all_heads and own.head is not None:
            heads = range(len(backbones[recipe_of(config).all_heads].split_into_heads()))
        for layer, head in product(layers, heads):
            yield replace(config, backbone=replace(own, layer=layer, head=head))


def _reads_of(config: Config, inputs: Inputs) -> _Reads:
    backbones = inputs.backbones
    probed = {twin: backbones.layers(config, twin) for twin in (None, *registry.twins_of(config))}
    needy = [name for name, s in registry.scores_of(config.scores).items() if s.needs_embeddings]
    embeddings = {twin: Layer(own[0].recipe.residual, 0) for twin, own in probed.items() if needy}
    width = backbones.width(probed[None][0])
    if needy and backbones.width(embeddings[None]) != width:
        raise UserError(f"scores: {needy[0]} needs layer 0 to be as wide as what is probed.")
    return _Reads(config, inputs.reading(config), probed, embeddings, width)


def _cell_id(reads: _Reads, fingerprint: object, plugins: Sequence[str]) -> str:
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


def _banks(cells: Sequence[Cell], reads: Mapping[str, _Reads]) -> list[list[Cell]]:
    groups: dict[str, list[list[Cell]]] = {}
    layers_of: dict[str, set[Layer]] = {}
    for cell in cells:
        shared = [v for k, v in flatten(cell.config).items() if k not in VARY_WITHIN_BANK]
        key, own = repr([shared, reads[cell.id].width]), set(reads[cell.id].stored)
        banks, layers_of[key] = groups.setdefault(key, [[]]), layers_of.get(key, set()) | own
        most = MAX_CELLS_IN_BANK if cell.config.backbone.head is None else MAX_HEADS_IN_BANK
        if len(banks[-1]) >= most or len(layers_of[key]) > max(_most_layers(cell), len(own)):
            banks.append([])
            layers_of[key] = own
        banks[-1].append(cell)
    return [bank for banks in groups.values() for bank in banks if bank]


def _most_layers(cell: Cell) -> int:
    """A table's few rows, solved without steps, bear more. Its baseline is then fitted once."""
    is_light = registry.task_entry(cell.config.task).labels_rows
    is_light &= not registry.solver_of(cell.config.probe.solver).takes_steps
    return MAX_SOURCES_IN_BANK * (2 if is_light else 1)


def _extractions(
    banks: Sequence[Sequence[_Reads]], inputs: Inputs
) -> tuple[dict[tuple[Path, ...], Extraction], list[set[tuple[Path, ...]]]]:
    """By its folders in the cache, each extraction; and for each bank, those that it needs."""
    folders: dict[tuple[Recipe, int], tuple[Path, ...]] = {}
    wanted: dict[tuple[Path, ...], Extraction] = {}
    needs: list[set[tuple[Path, ...]]] = [set() for _ in banks]
    for bank, needed in zip(banks, needs, strict=True):
        for cell, (recipe, layer) in ((own, layer) for own in bank for layer in own.stored):
            if (key := (recipe, id(texts := cell.data.texts))) not in folders:
                folders[key] = tuple(
                    entry_folder(inputs.backbones[recipe], x) for x in texts.values()
                )
            wanted.setdefault(folders[key], Extraction(inputs, recipe, cell.config)).layers.add(
                layer
            )
            needed.add(folders[key])
    return wanted, needs


def _job(cells: list[Cell], reads: Mapping[str, _Reads], inputs: Inputs, needs: list[int]) -> Job:
    bank = [reads[cell.id] for cell in cells]
    layers = list(dict.fromkeys(layer for own in bank for layer in own.layers))
    places = {layer: place for place, layer in enumerate(layers)}
    probes = [_probes(own, places) for own in bank]
    return Job(inputs, cells, probes, layers, bank[0].data.task.files, needs)


def _probes(reads: _Reads, places: Mapping[Layer, int]) -> CellProbes:
    return CellProbes.reading(
        reads.config,
        {twin: {x.number: places[x] for x in own} for twin, own in reads.probed.items()},
        {twin: places[layer] for twin, layer in reads.embeddings.items()},
    )
