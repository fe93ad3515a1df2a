"""Which cells train together."""

from collections.abc import Mapping, Sequence

from lightprobe.config import registry
from lightprobe.config.schema import flatten
from lightprobe.models import Layer
from lightprobe.running.reads import Reads
from lightprobe.store.files import Cell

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
