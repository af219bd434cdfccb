"""Variables that share a layout: each with its optimiser's slots."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from sparcel.graph.errors import PlacementError
from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.registry import OPS
from sparcel.graph.types import size_of
from sparcel.graph.union_find import UnionFind
from sparcel.partition.strategy import Home, Strategy, matches

_HANDS_ON = ("Carry", "Leave", "Choose")
_TABLE = "whatever is looked up"
_WORTH_DIVIDING = 4 << 20  # bytes


@dataclass(eq=False)
class Family:
    """`lookups` are the nodes that read its rows; a family that has some is a table."""

    nodes: list[Node] = field(default_factory=list)
    lookups: list[Node] = field(default_factory=list)
    applies: list[Node] = field(default_factory=list)
    read_whole: bool = False
    meets_a_table: bool = False  # it is none itself, but their element-wise work could run on the shards of both
    fixed: str | None = None  # the layout that it has already, or that the strategy asks for

    @property
    def values(self) -> list[Value]:
        return [node.outputs[0] for node in self.nodes]

    @property
    def nbytes(self) -> int:
        return sum((size_of(value.shape) or 0) * value.dtype.itemsize for value in self.values)

    @property
    def rows(self) -> int:
        return max((lookup.inputs[0].shape[0] or 0 for lookup in self.lookups), default=0)


def families(graph: Graph, strategy: Strategy, homes: Mapping[str, Home]) -> list[Family]:
    sets, variable = UnionFind(), dict[Value, str]()  # the variable that a value is some version of
    uses: list[tuple[str, Node]] = []
    for node in graph.nodes:
        if node.op == "Variable":
            variable[node.outputs[0]] = node.name
            sets.union(node.name, node.attrs.get("follows", node.name))
            continue
        uses += [(variable[value], node) for value in node.inputs if value in variable]
        if node.op == "SparseApply" or node.op in _HANDS_ON:
            for old, new in zip(node.inputs, node.outputs, strict=False):
                if old in variable:
                    variable[new] = variable[old]
                    sets.union(variable[old], variable.get(node.inputs[0], variable[old]))
    found: dict[Hashable, Family] = {}
    for node in graph.nodes:
        if node.op == "Variable":
            found.setdefault(sets.find(node.name), Family()).nodes.append(node)
    for name, node in dict.fromkeys(uses):
        family, is_first = found[sets.find(name)], variable.get(node.inputs[0]) == name
        if node.op == "Gather" and is_first and not node.attrs.get("batch"):
            family.lookups.append(node)
        elif node.op == "SparseApply":
            family.applies += [node] * is_first
        elif node.op not in _HANDS_ON:
            family.read_whole = True
    if large := [family for family in found.values() if not family.lookups and family.nbytes >= _WORTH_DIVIDING]:
        alike = _alike(graph)
        for family in large:
            family.meets_a_table = any(alike.find(value) == alike.find(_TABLE) for value in family.values)
    for family in found.values():
        family.fixed = _fixed_layout(family, strategy, homes)
    return list(found.values())


def _alike(graph: Graph) -> UnionFind:
    """Joins the values that meet element by element, and those that are looked up with `_TABLE`."""
    sets = UnionFind()
    for node in graph.nodes:
        if node.op == "Gather" and not node.attrs.get("batch"):
            sets.union(node.inputs[0], _TABLE)
        elif OPS[node.op].axes is broadcast_axes or node.op in (*_HANDS_ON, "Scatter", "SparseApply"):
            for x in node.inputs:
                if x.shape and x.shape == node.outputs[0].shape:
                    sets.union(x, node.outputs[0])
    return sets


def _fixed_layout(family: Family, strategy: Strategy, homes: Mapping[str, Home]) -> str | None:
    asked: dict[str, str] = {}
    for node in family.nodes:
        if node.name in homes:
            return homes[node.name].layout
        path = node.attrs.get("follows", node.name)
        if layout := asked_layout(path, strategy):
            asked.setdefault(layout, path)
    if len(asked) > 1:
        wishes = " and ".join(f"{path!r} {layout}" for layout, path in asked.items())
        raise PlacementError(f"the strategy wants {wishes}, but they are updated together and so share a layout")
    return next(iter(asked), None)


def asked_layout(path: str, strategy: Strategy) -> str | None:
    return next((layout for pattern, layout in (strategy.layouts or {}).items() if matches(path, pattern)), None)
