"""Working out a whole study, once, before any of it runs: cells, banks and extractions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import torch

from backbones.devices import choose_device
from backbones.text import Text
from datamodules.vectors.cache import cached_vectors, entry_folder, join_parts, missing_layers
from lightprobe.config import registry
from lightprobe.config.cells import Experiment
from lightprobe.config.rules import reads_layer, shard_of
from lightprobe.config.schema import Config, flatten
from lightprobe.models import Layer, Recipe, every_layer, recipe_of
from lightprobe.running.inputs import Inputs, Reads, reads_of
from lightprobe.running.job import Job
from lightprobe.running.placing import identify, place_cells
from lightprobe.running.training import CellProbes
from lightprobe.store.files import OLDER, Cell, is_finished
from lightprobe_core.errors import each

VARY_WITHIN_BANK = {"backbone.layer", "backbone.init", "backbone.init_seed", "controls"}
VARY_WITHIN_BANK |= {"backbone.head", "trainer.lr", "probe.weight_decay"}
# Each step gathers from every source, and each cell holds a W&B run open.
MAX_SOURCES_IN_BANK = 16
MAX_CELLS_IN_BANK = 32
# A layer's heads together are as much to gather as the layer, and count as one source.
MAX_HEADS_IN_BANK = 160


def banks_of(cells: Sequence[Cell], reads: Mapping[str, Reads]) -> list[list[Cell]]:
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


# A smaller share of the work does not repay loading the model once more.
MIN_WORDS_IN_PART = 25_000


@dataclass
class Extraction:
    """The layers that a study wants of one backbone, on the data of a config."""

    inputs: Inputs
    recipe: Recipe
    config: Config
    layers: set[int] = field(default_factory=set)

    @property
    def words(self) -> int:
        return sum(map(_count_words, self.inputs.reading(self.config).texts.values()))

    @property
    def missing_bytes(self) -> int:
        widths = self.inputs.backbones[self.recipe].widths
        return sum(
            4 * _count_words(texts) * widths[n] for _, texts, own in self._missing() for n in own
        )

    def part_count(self, gpus: int) -> int:
        return max(min(gpus, self.words // MIN_WORDS_IN_PART), 1)

    def run(self, part: int = 0, parts: int = 1) -> None:
        """Extract one part of each split. With several parts, `join` must follow them all."""
        device = choose_device(self.config.trainer.accelerator)
        backbone = self.inputs.backbones[self.recipe]
        try:
            for split, texts, layers in self._missing():
                if own := _cut(texts, parts)[part]:
                    cached_vectors(backbone, own, layers, device, split)
        finally:
            backbone.release()

    def join(self, parts: int) -> None:
        for split, texts, layers in self._missing():
            cut = [part for part in _cut(texts, parts) if part]
            join_parts(self.inputs.backbones[self.recipe], cut, layers, split)

    def _missing(self) -> Iterator[tuple[str, Sequence[Text], list[int]]]:
        """Each split of which the cache lacks some layers, with its texts and those layers."""
        backbone = self.inputs.backbones[self.recipe]
        for split, texts in self.inputs.reading(self.config).texts.items():
            shapes = {layer: (_count_words(texts), backbone.widths[layer]) for layer in self.layers}
            if layers := missing_layers(entry_folder(backbone, texts), shapes):
                yield split, texts, layers


def _count_words(texts: Sequence[Text]) -> int:
    return sum(len(text.words) for text in texts)


def _cut(texts: Sequence[Text], parts: int) -> list[Sequence[Text]]:
    return [texts[n * len(texts) // parts : (n + 1) * len(texts) // parts] for n in range(parts)]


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

    @property
    def renewal(self) -> str:
        """A sentence on the older results that this plan replaces, or nothing."""
        if not (count := sum(len(cell.replaces) for job in self.jobs for cell in job.cells)):
            return ""
        return (
            f"Results from an older method: {count:,}. They run again, and the former ones move to "
            f"{self.output / OLDER}. With rerun_older=false they count as finished."
        )

    def __str__(self) -> str:
        to_run = sum(len(job.cells) for job in self.jobs)
        small = f" ({self.disk_bytes / 1e6:.2f} MB)" if 0 < self.disk_bytes < 1e8 else ""
        return (
            f"Cells: {len(self.cells):,}, of which {self.finished:,} finished and {to_run:,} to "
            f"run here. Banks: {len(self.jobs):,}. Extractions: {len(self.extractions):,}, which "
            f"need {self.disk_bytes / 1e9:,.2f} GB of disk{small}.\n{self.renewal}"
        ).rstrip()


def runs_here(config: Config) -> bool:
    """Whether one process does all the work, so that no cluster is needed."""
    alone = config.workers == 1 or (config.workers == "auto" and torch.cuda.device_count() < 2)
    return alone and not (config.cluster.address or config.cluster.slurm)


def make_plan(experiment: Experiment, inputs: Inputs | None = None) -> Plan:
    """Every mistake that shows without loading a model is raised here."""
    first, inputs = experiment.configs[0], inputs or Inputs()
    if runs_here(first):
        choose_device(first.trainer.accelerator)
    wanted_reads = each(lambda config: reads_of(config, inputs), _expand(experiment, inputs))
    identified = identify(wanted_reads, inputs.backbones)
    output, cells = place_cells(experiment, identified)
    reads = {cell.id: wanted.reads for cell, wanted in zip(cells, identified, strict=True)}
    is_study = bool(experiment.axes)
    done = {cell.id for cell in cells if is_finished(cell)}
    # Banks are dealt out before the finished are dropped, so that shards never trade cells.
    shard, shards = shard_of(first)
    dealt = banks_of(cells, reads)[shard::shards]
    banks = [left for bank in dealt if (left := [cell for cell in bank if cell.id not in done])]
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


def _extractions(
    banks: Sequence[Sequence[Reads]], inputs: Inputs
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
            extraction = wanted.setdefault(folders[key], Extraction(inputs, recipe, cell.config))
            extraction.layers.add(layer)
            needed.add(folders[key])
    return wanted, needs


def _job(cells: list[Cell], reads: Mapping[str, Reads], inputs: Inputs, needs: list[int]) -> Job:
    bank = [reads[cell.id] for cell in cells]
    layers = list(dict.fromkeys(layer for own in bank for layer in own.layers))
    places = {layer: place for place, layer in enumerate(layers)}
    probes = [_probes(own, places) for own in bank]
    return Job(inputs, cells, probes, layers, bank[0].data.task.files, needs)


def _probes(reads: Reads, places: Mapping[Layer, int]) -> CellProbes:
    return CellProbes.reading(
        reads.config,
        {twin: {x.number: places[x] for x in own} for twin, own in reads.probed.items()},
        {twin: places[layer] for twin, layer in reads.embeddings.items()},
    )
