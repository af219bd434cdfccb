"""Which ragged inputs meet entry by entry, as ids and their weights do. Those can only be split alike."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise

from sparcel.graph.feeds import feed_name
from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.ops.update import operands
from sparcel.graph.union_find import UnionFind


def paired_lengths(graph: Graph) -> list[set[str]]:
    """Groups of the feeds that hold their lengths. In doubt, they are taken to meet."""
    names, met = {name for value in graph.inputs if (name := value.node.attrs.get("lengths"))}, UnionFind()
    origins = {value: value.node.attrs.get("lengths", feed_name(value.node)) for value in graph.inputs}

    def lengths_of(values: Sequence[Value]) -> list[str]:
        return [name for value in values if (name := origins.get(value, "")) in names]

    for node in graph.nodes if len(names) > 1 else ():
        for values in _meeting_in(node):
            for first, second in pairwise(lengths_of(values)):
                met.union(first, second)
        for name in lengths_of(node.inputs)[:1]:
            origins |= {value: name for value in node.outputs if None in value.shape or len(node.inputs) == 1}
    groups = defaultdict[Hashable, set[str]](set)
    for name in sorted(names):
        groups[met.find(name)].add(name)
    return [group for group in groups.values() if len(group) > 1]


def _meeting_in(node: Node) -> Iterable[Sequence[Value]]:
    if node.op in ("MergeRows", "SparseApply"):  # they take one gradient after another
        pairs = operands(node.inputs, node.attrs["rule"])[2] if node.op == "SparseApply" else node.inputs
        return zip(pairs[0::2], pairs[1::2], strict=True)
    is_ragged = any(None in value.shape for value in (*node.inputs, *node.outputs))
    return [node.inputs] if is_ragged or node.op in ("If", "While") else []
