"""The few ways of distributing a graph that are worth building and comparing."""

from collections.abc import Iterator, Mapping

from sparcel.graph.errors import PlacementError
from sparcel.graph.feeds import batch_size
from sparcel.graph.ir import Graph, Node
from sparcel.partition.place import UnionFind
from sparcel.partition.strategy import Candidate, Home, Strategy, matches


def families(graph: Graph) -> list[list[Node]]:
    """Variables that share a layout: each with its optimiser's slots."""
    sets, variables = UnionFind(), [node for node in graph.nodes if node.op == "Variable"]
    for node in graph.nodes:
        if node.op == "Variable" and "follows" in node.attrs:
            sets.union(node.name, node.attrs["follows"])
        elif node.op == "SparseApply":
            for old, new in zip(node.inputs, node.outputs, strict=False):
                sets.union(old.name, node.inputs[0].name)
                sets.union(new.name, old.name)
    found: dict[object, list[Node]] = {}
    for node in variables:
        found.setdefault(sets.find(node.name), []).append(node)
    return list(found.values())


def candidates(graph: Graph, devices: int, strategy: Strategy, homes: Mapping[str, Home]) -> Iterator[Candidate]:
    """In order of preference."""
    tables = {node.inputs[0].node for node in graph.nodes if node.op == "Gather" and not node.attrs.get("batch")}
    batch, groups = batch_size(graph), families(graph)
    fixed = [_fixed_layout(family, strategy, homes) for family in groups]
    copies = {len(home.devices) for home in homes.values() if home.layout == "mirrored"}
    everyone = [devices] if batch or "mirrored" in fixed else []
    counts = [strategy.replicas] if strategy.replicas else list(copies) or dict.fromkeys([*everyone, 1])
    seen = []
    for count in counts:
        replicas = min(count, devices)
        dense = "mirrored" if replicas > 1 else "single"
        # Tables with more rows than this go by rows; then other variables, or smaller tables too, give way.
        for small, other in ((batch or 0, dense), (0, dense), (0, "single"), (None, "single")):
            layouts = {}
            for family, layout in zip(groups, fixed, strict=True):
                rows = max((node.outputs[0].shape[0] for node in family if node in tables), default=0)
                by_rows = devices > 1 and small is not None and rows > small
                for node in family:
                    chosen = layout or ("rows" if by_rows else other)
                    layouts[node.name] = dense if chosen == "rows" and not node.outputs[0].shape else chosen
            candidate = Candidate(devices, replicas, count * strategy.microbatches, layouts)
            if candidate not in seen:
                seen.append(candidate)
                yield candidate


def _fixed_layout(family: list[Node], strategy: Strategy, homes: Mapping[str, Home]) -> str | None:
    asked: dict[str, str] = {}
    for node in family:
        if node.name in homes:
            return homes[node.name].layout
        path = node.attrs.get("follows", node.name)
        for pattern, layout in (strategy.layouts or {}).items():
            if matches(path, pattern):
                asked.setdefault(layout, path)
                break
    if len(asked) > 1:
        wishes = " and ".join(f"{path!r} {layout}" for layout, path in asked.items())
        raise PlacementError(f"the strategy wants {wishes}, but they are updated together and so share a layout")
    return next(iter(asked), None)
