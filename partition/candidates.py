"""The few ways of distributing a graph that are worth comparing."""

from collections.abc import Callable, Iterator, Mapping

from sparcel.graph.feeds import batch_size
from sparcel.partition.families import Family
from sparcel.partition.sketch import Sketch
from sparcel.partition.strategy import LAYOUTS, Candidate, Home, Strategy

LARGEST_MIRRORED = 64 << 20  # a larger table is copied only if the strategy asks for that


def candidates(sketch: Sketch, strategy: Strategy, homes: Mapping[str, Home]) -> list[Candidate]:
    """The first is plain data parallelism: a replica on each device, large tables by rows and the rest mirrored."""
    found: list[Candidate] = []
    for count in _replica_counts(sketch, strategy, homes):
        replicas = min(count, sketch.devices)
        for for_tables, dense in _policies(sketch, replicas, count * strategy.microbatches / replicas):
            layouts = {}
            for family in sketch.families:
                layout = family.fixed or (for_tables(family) if family.lookups and sketch.devices > 1 else dense)
                if layout == "mirrored" and replicas == 1 and not family.fixed:
                    layout = "single"
                for node in family.nodes:
                    layouts[node.name] = "single" if layout == "rows" and not node.outputs[0].shape else layout
            if (candidate := Candidate(sketch.devices, replicas, count * strategy.microbatches, layouts)) not in found:
                found.append(candidate)
    return found


def _replica_counts(sketch: Sketch, strategy: Strategy, homes: Mapping[str, Home]) -> list[int]:
    if strategy.replicas:
        return [strategy.replicas]
    mirrored = [family for family in sketch.families if family.fixed == "mirrored"]
    if mirrored:
        copies = (len(homes[node.name].devices) for family in mirrored for node in family.nodes if node.name in homes)
        return [next(copies, sketch.devices)]
    if not batch_size(sketch.graph):
        return [1]
    return [sketch.devices >> halvings for halvings in range(sketch.devices.bit_length())]


def _policies(sketch: Sketch, replicas: int, waves: float) -> Iterator[tuple[Callable[[Family], str], str]]:
    """A layout for each table, and one for all other variables."""
    batch = batch_size(sketch.graph) or 0

    def cheapest(family: Family) -> str:
        allowed = [name for name in LAYOUTS if name != "mirrored" or family.nbytes <= LARGEST_MIRRORED]
        return min(allowed, key=lambda layout: sketch.table_seconds(family, layout, replicas, waves))

    def plain(family: Family) -> str:
        return "rows" if family.rows > batch or family.nbytes > LARGEST_MIRRORED else "mirrored"

    def large_by_rows(family: Family) -> str:
        return "rows" if family.nbytes > LARGEST_MIRRORED else cheapest(family)

    yield plain, "mirrored"
    yield large_by_rows, "mirrored"
    yield cheapest, "mirrored"
    for dense in ("mirrored", "single"):  # these save memory, and can meet more pins
        yield lambda family: "rows", dense
        yield lambda family: "single", dense
