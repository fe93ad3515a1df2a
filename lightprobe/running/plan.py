"""Working out a whole study, once, before any of it runs: cells, banks and extractions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch

from backbones.devices import choose_device
from datamodules.vectors.cache import entry_folder
from lightprobe.config.cells import Experiment
from lightprobe.config.rules import reads_layer, shard_of
from lightprobe.config.schema import Config
from lightprobe.models import Layer, Recipe, every_layer, recipe_of
from lightprobe.running.banks import banks_of
from lightprobe.running.extraction import Extraction
from lightprobe.running.inputs import Inputs
from lightprobe.running.job import Job
from lightprobe.running.placing import identify, place_cells
from lightprobe.running.reads import Reads, reads_of
from lightprobe.running.training import CellProbes
from lightprobe.store.files import OLDER, Cell, is_finished
from lightprobe_core.errors import each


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
