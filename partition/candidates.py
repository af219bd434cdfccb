"""The few ways of distributing a graph that are worth comparing."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import product

from sparcel.graph.feeds import batch_size
from sparcel.partition.families import Family
from sparcel.partition.sketch import Sketch
from sparcel.partition.strategy import LAYOUTS, Candidate, Home, Strategy

LARGEST_MIRRORED = 64 << 20  # a larger table is copied only if the strategy asks for that
_MANY = 8


def candidates(sketch: Sketch, strategy: Strategy, homes: Mapping[str, Home]) -> list[Candidate]:
    """The first is plain data parallelism: a replica on each device, large tables by rows and the rest mirrored."""
    found: list[Candidate] = []
    others = [("mirrored", "mirrored"), ("single", "single")]  # for other variables, and those that meet a table
    if any(family.meets_a_table for family in sketch.families):
        others += [("mirrored", "rows"), ("single", "rows")]
    for grid in _grids(sketch, strategy, homes):
        for (dense, beside), for_tables in product(others, _policies(sketch, grid)):
            are_whole = (not table.fixed and for_tables(table) != "rows" for table in sketch.tables)
            if beside == "rows" and sketch.tables and all(are_whole):  # its pieces would travel to meet a whole table
                continue
            layouts = {}
            for family in sketch.families:
                otherwise = beside if family.meets_a_table and sketch.devices > 1 else dense
                layout = family.fixed or (for_tables(family) if family.lookups and sketch.devices > 1 else otherwise)
                if not family.fixed and (layout == "mirrored" or not any(value.shape for value in family.values)):
                    layout = "mirrored" if grid.replicas > 1 else "single"
                for node in family.nodes:
                    layouts[node.name] = "single" if layout == "rows" and not node.outputs[0].shape else layout
            if (candidate := replace(grid, layouts=layouts)) not in found:
                found.append(candidate)
    return found


def _grids(sketch: Sketch, strategy: Strategy, homes: Mapping[str, Home]) -> Iterator[Candidate]:
    """Candidates with no layouts yet. Among very many devices, tables may do better on only some."""
    shards = next((len(home.devices) for home in homes.values() if home.layout == "rows"), None)
    for count in _replica_counts(sketch, strategy, homes):
        fewer = [count] * (_MANY <= count < sketch.devices and not homes and not strategy.layouts)
        for devices in [shards] if shards else [sketch.devices, *fewer]:
            yield Candidate(devices, min(count, devices), count * strategy.microbatches, {})


def _replica_counts(sketch: Sketch, strategy: Strategy, homes: Mapping[str, Home]) -> list[int]:
    if strategy.replicas:
        return [strategy.replicas]
    mirrored = [family for family in sketch.families if family.fixed == "mirrored"]
    if mirrored:
        copies = (len(homes[node.name].devices) for family in mirrored for node in family.nodes if node.name in homes)
        return [next(copies, sketch.devices)]
    if not batch_size(sketch.graph):
        return [1]
    most = min((len(home.devices) for home in homes.values() if home.layout == "rows"), default=sketch.devices)
    return [most >> halvings for halvings in range(most.bit_length())]


def _policies(sketch: Sketch, grid: Candidate) -> list[Callable[[Family], str]]:
    """Ways to give each table a layout. The last two save memory, and can meet more pins."""
    batch = batch_size(sketch.graph) or 0

    @cache
    def cheapest(family: Family) -> str:
        allowed = [name for name in LAYOUTS if name != "mirrored" or family.nbytes <= LARGEST_MIRRORED]
        return min(allowed, key=lambda layout: sketch.table_seconds(family, layout, grid))

    def plain(family: Family) -> str:
        return "rows" if family.rows > batch or family.nbytes > LARGEST_MIRRORED else "mirrored"

    def large_by_rows(family: Family) -> str:
        return "rows" if family.nbytes > LARGEST_MIRRORED else cheapest(family)

    return [plain, large_by_rows, cheapest, lambda family: "rows", lambda family: "single"]
