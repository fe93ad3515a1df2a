"""Working out a whole study, once, before any of it runs.

A *cell* is one point of the grid. Cells that can share their batches form a *job*. Its probes are
fitted together, in one bank if they fit its memory, so users are shown each job as a bank.
An *extraction* fills the vector cache for all the jobs that read one backbone on one data set.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path

import torch

from backbones.devices import choose_device
from datamodules.vectors.cache import Lookup, bytes_per_dimension, count_tokens
from datamodules.vectors.spans import PooledTexts
from lightprobe.config import registry
from lightprobe.config.cells import Experiment
from lightprobe.config.rules import reads_layer, shard_of
from lightprobe.config.schema import DEFAULTS, PAPER_PROTOCOL, Config, flatten, keys_affecting
from lightprobe.models import Layer, Recipe, every_layer, recipe_of
from lightprobe.running.inputs import CellInputs, InputDigests, Inputs, inputs_of
from lightprobe.running.job import Job
from lightprobe.running.placing import identify, place_cells
from lightprobe.running.training import CellProbes
from lightprobe.store.files import OLDER, Cell, is_finished
from lightprobe.tasks.base import TrainedTask
from lightprobe_core.errors import UserError, each
from lightprobe_core.storage import value_digest

VARY_WITHIN_JOB = keys_affecting("member")
# Each step gathers from every source, and each cell holds a W&B run open.
MAX_SOURCES_IN_JOB = 16
MAX_CELLS_IN_JOB = 32
# A layer's heads together are as much to gather as the layer, and count as one source.
MAX_HEADS_IN_JOB = 160
# A smaller share of an extraction does not repay loading the model once more.
MIN_TOKENS_IN_PART = 30_000
# A job holds its pooled vectors in memory. Those of words are mapped, but best fit on its GPU.
MAX_POOLED_BYTES_IN_JOB = 4e9
MAX_WORD_BYTES_IN_JOB = 32e9
# Fewer do not repay another worker's reading of the data.
MIN_BYTES_IN_SHARE = 50e6


@dataclass(frozen=True)
class Plan:
    output: Path
    is_study: bool
    cells: list[Cell]
    """All of them, finished or not, in every shard."""
    finished: int
    jobs: list[Job]
    extractions: list["Extraction"]
    """Only those that the cache does not hold yet."""
    disk_bytes: int
    inputs: Inputs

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


def count_workers(config: Config) -> int:
    """As far as it is known before a cluster is open."""
    if isinstance(config.workers, int):
        return config.workers
    is_remote = config.cluster.address or config.cluster.slurm
    return 1 if is_remote or config.trainer.accelerator == "cpu" else torch.cuda.device_count() or 1


def make_plan(experiment: Experiment, inputs: Inputs | None = None) -> Plan:
    """Every mistake that shows without loading a model is raised here."""
    first, inputs = experiment.configs[0], inputs or Inputs()
    if runs_here(first):
        choose_device(first.trainer.accelerator)
    read = each(lambda config: inputs_of(config, inputs), _expand(experiment, inputs))
    _refuse_idle_keys(read, inputs)
    wanted = identify(read, inputs.backbones)
    output, cells = place_cells(experiment, wanted)
    by_id = {cell.id: named.inputs for cell, named in zip(cells, wanted, strict=True)}
    done = {cell.id for cell in cells if is_finished(cell)}
    # Jobs are dealt out before the finished are dropped, so that shards never trade cells.
    shard, shards = shard_of(first)
    sizes = _layer_bytes(by_id, inputs)
    dealt = _share_out(
        _cut_into_jobs(cells, by_id, sizes)[shard::shards], by_id, sizes, count_workers(first)
    )
    to_run = [left for job in dealt if (left := [cell for cell in job if cell.id not in done])]
    read_by_job = [[by_id[cell.id] for cell in job] for job in to_run]
    extractions, needs, disk_bytes = _extractions(read_by_job, inputs)
    jobs = [_job(job, by_id, inputs, needed) for job, needed in zip(to_run, needs, strict=True)]
    is_study = bool(experiment.axes)
    return Plan(output, is_study, cells, len(done), jobs, extractions, disk_bytes, inputs)


def _expand(experiment: Experiment, inputs: Inputs) -> Iterator[Config]:
    """`all` layers or heads can be counted only now, from each backbone."""
    for config in each(inputs.backbones.with_dtype, experiment.configs):
        layers = [config.backbone.layer]
        heads: Sequence[int | None] = [config.backbone.head]
        if experiment.all_layers and reads_layer(config):
            layers = [*every_layer(inputs.backbones[recipe_of(config)])]
        if experiment.all_heads and config.backbone.head is not None:
            heads = range(len(inputs.backbones[recipe_of(config).all_heads].split_into_heads()))
        for layer, head in product(layers, heads):
            yield replace(config, backbone=replace(config.backbone, layer=layer, head=head))


def _refuse_idle_keys(cells: Sequence[CellInputs], inputs: Inputs) -> None:
    """Those that only the model or the data shows to be ignored. As ever, one cell may use it."""

    def reason(cell: CellInputs, name: str) -> str | None:
        config, task = cell.config, cell.data.task
        if name == "start_token" and isinstance(task, TrainedTask) and task.reads_chats:
            # Only a text that was cut from a template's output may lack the token.
            other = replace(config.backbone, start_token=not config.backbone.start_token)
            if inputs.data(replace(config, backbone=other)).texts == cell.data.texts:
                return "on chats, which open as their template has it"
        return inputs.backbones[recipe_of(config)].idle_options.get(name)

    for name in ("start_token", "window"):
        key = f"backbone.{name}"
        defaults = {"sound": DEFAULTS[key], "paper": PAPER_PROTOCOL.get(key, DEFAULTS[key])}
        configs = (cell.config for cell in cells)
        is_set = any(getattr(one.backbone, name) != defaults[one.protocol] for one in configs)
        if is_set and all(reasons := [reason(cell, name) for cell in cells]):
            raise UserError(f"{key} has no effect {reasons[0]}. Remove it.")


def _layer_bytes(by_id: Mapping[str, CellInputs], inputs: Inputs) -> dict[str, int]:
    """By cell, what one of its layers takes in the cache."""
    by_data: dict[int, int] = {}
    sizes = {}
    for name, cell in by_id.items():
        recipe, layer = cell.stored[0]
        backbone, splits = inputs.backbones[recipe], cell.data.texts.values()
        if id(cell.data) not in by_data:
            by_data[id(cell.data)] = sum(bytes_per_dimension(backbone, texts) for texts in splits)
        sizes[name] = by_data[id(cell.data)] * backbone.widths[layer]
    return sizes


def _cut_into_jobs(
    cells: Sequence[Cell], by_id: Mapping[str, CellInputs], sizes: Mapping[str, int]
) -> list[list[Cell]]:
    """Cells train together if they can share their batches, up to the limits of a job."""
    groups: dict[str, list[list[Cell]]] = {}
    open_layers: dict[str, set[Layer]] = {}  # Those of each group's last job.
    for cell in cells:
        settings = flatten(cell.config).items()
        shared = [value for key, value in settings if key not in VARY_WITHIN_JOB]
        group, layers = repr([shared, by_id[cell.id].width]), set(by_id[cell.id].stored)
        jobs = groups.setdefault(group, [[]])
        open_layers[group] = open_layers.get(group, set()) | layers
        most_cells = MAX_CELLS_IN_JOB if cell.config.backbone.head is None else MAX_HEADS_IN_JOB
        most_layers = max(_most_layers(by_id[cell.id], sizes[cell.id]), len(layers))
        if len(jobs[-1]) >= most_cells or len(open_layers[group]) > most_layers:
            jobs.append([])
            open_layers[group] = layers
        jobs[-1].append(cell)
    return [job for jobs in groups.values() for job in jobs if job]


def _most_layers(cell: CellInputs, layer_bytes: int) -> int:
    """A table's few rows, solved without steps, bear more. Its baseline is then fitted once."""
    is_light = registry.task_entry(cell.config.task).labels_rows
    is_light &= not registry.solver_of(cell.config.probe.solver).takes_steps
    is_pooled = any(isinstance(texts, PooledTexts) for texts in cell.data.texts.values())
    room = MAX_POOLED_BYTES_IN_JOB if is_pooled else MAX_WORD_BYTES_IN_JOB
    return min(MAX_SOURCES_IN_JOB * (2 if is_light else 1), int(room // max(layer_bytes, 1)))


def _share_out(
    jobs: list[list[Cell]], by_id: Mapping[str, CellInputs], sizes: Mapping[str, int], workers: int
) -> list[list[Cell]]:
    """Cut the largest jobs between their layers, until each worker has one."""
    by_layers: list[list[list[Cell]]] = []
    for job in jobs:
        groups: dict[tuple[Layer, ...], list[Cell]] = {}
        for cell in job:
            groups.setdefault(tuple(by_id[cell.id].stored), []).append(cell)
        by_layers.append(list(groups.values()))
    shares = [1] * len(jobs)

    def load(place: int, shares: int) -> float:
        return len(by_layers[place]) * sizes[jobs[place][0].id] / shares

    while sum(shares) < workers and (
        divisible := [
            place
            for place, count in enumerate(shares)
            if count < len(by_layers[place]) and load(place, count + 1) >= MIN_BYTES_IN_SHARE
        ]
    ):
        shares[max(divisible, key=lambda place: load(place, shares[place]))] += 1
    return [
        job if count == 1 else [*chain(*cut[n * len(cut) // count : (n + 1) * len(cut) // count])]
        for job, cut, count in zip(jobs, by_layers, shares, strict=True)
        for n in range(count)
    ]


def _job(
    cells: list[Cell], by_id: Mapping[str, CellInputs], inputs: Inputs, needs: list[int]
) -> Job:
    read = [by_id[cell.id] for cell in cells]
    layers = list(dict.fromkeys(layer for cell in read for layer in cell.layers))
    probes = [_probes(cell, layers) for cell in read]
    sources = [inputs.backbones.source(layer) for layer in layers]
    digests = InputDigests.of(cells[0].config, read[0].data.task.files, sources)
    return Job(inputs, cells, probes, layers, digests, needs)


def _probes(cell: CellInputs, layers: list[Layer]) -> CellProbes:
    """A probe names each source by its place among the job's `layers`."""
    sources = {
        twin: {layer.number: layers.index(layer) for layer in probed}
        for twin, probed in cell.probed.items()
    }
    embeddings = {twin: layers.index(layer) for twin, layer in cell.embeddings.items()}
    return CellProbes.of(cell.config, sources, embeddings)


def _extractions(
    jobs: Sequence[Sequence[CellInputs]], inputs: Inputs
) -> tuple[list["Extraction"], list[list[int]], int]:
    """Those that the cache lacks; by job, the places of those that it needs; and their bytes."""
    # Two cells share an extraction if they want the same vectors, however those are split.
    names: dict[tuple[Recipe, int], str] = {}
    wanted: dict[str, tuple[Extraction, list[Lookup]]] = {}
    needs: list[set[str]] = [set() for _ in jobs]
    for job, needed in zip(jobs, needs, strict=True):
        for cell in job:
            for recipe, layer in cell.stored:
                key, splits = (recipe, id(cell.data.texts)), cell.data.texts.values()
                if key not in names:
                    found = [Lookup(inputs.backbones[recipe], texts) for texts in splits]
                    kept = {lookup.prefix + text for lookup in found for text in lookup.keys}
                    names[key] = value_digest(sorted(kept))
                    wanted.setdefault(names[key], (Extraction(inputs, recipe, cell.config), found))
                wanted[names[key]][0].layers.add(layer)
                needed.add(names[key])
    missing = {}
    lacking: dict[tuple[str, tuple[int, ...], str], int] = {}  # Data sets may overlap.
    for name, (extraction, found) in wanted.items():
        tokens = {}
        for lookup in found:
            for layers, spans in lookup.missing(extraction.layers).items():
                row_bytes = lookup.row_bytes(layers)
                for span in spans:
                    lacking[lookup.prefix, layers, span.key] = lookup.rows(span) * row_bytes
                    tokens[lookup.text_keys[span.text]] = count_tokens(lookup.texts[span.text])
        if tokens:
            missing[name] = replace(extraction, tokens=sum(tokens.values()))
    places = [[place for place, name in enumerate(missing) if name in needed] for needed in needs]
    return list(missing.values()), places, sum(lacking.values())


@dataclass
class Extraction:
    """The layers that a study wants of one backbone, on the data of a config."""

    inputs: Inputs
    recipe: Recipe
    config: Config
    layers: set[int] = field(default_factory=set)
    tokens: int = 0
    """Of the texts that the cache lacked when the plan was made."""

    def part_count(self, gpus: int) -> int:
        return max(min(gpus, self.tokens // MIN_TOKENS_IN_PART), 1)

    def run(self, part: int = 0, parts: int = 1) -> None:
        """Extract one part of each split. The parts are cut by tokens, and need no joining."""
        backbones, task = self.inputs.backbones, self.inputs.data(self.config).task
        assert isinstance(task, TrainedTask)  # No other has texts to extract.
        data = next(task.folds([backbones.source(backbones.layer(self.config))], ()))
        sources = [backbones.source(Layer(self.recipe, layer)) for layer in self.layers]
        data.prepare_data(sources, part, parts)
