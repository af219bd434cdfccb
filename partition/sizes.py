"""Likely values for what depends on data: sizes, and the rounds of loops. Ids are taken to be spread evenly."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from sparcel.graph.feeds import feed_name
from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.registry import OPS
from sparcel.graph.types import INDEX, Shape, Type, known_size
from sparcel.partition.counts import Counts
from sparcel.partition.regions import MARKS, Construct, Region, around
from sparcel.partition.rounds import Counters

_MERGING = ("Route", "Deal", "MergeRows")


def distinct(ids: float, rows: float) -> int:
    """How many rows that many ids touch."""
    return math.ceil(min(ids, rows * -math.expm1(-ids / rows)) if 0 < rows < math.inf else ids)


class Sizes:
    """For one graph, or for the subgraphs that were cut from one."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._shapes: dict[Value, Shape] = {}
        self._ranges: dict[Value, float] = {}  # for ids, the number of rows that they point into
        ragged = (value.node for graph in graphs for value in graph.inputs if "expected" in value.node.attrs)
        self._ragged = {(n.attrs.get("lengths", feed_name(n)), n.attrs.get("rows")): n for n in ragged}
        self._counts = Counts([value for graph in graphs for value in graph.inputs], self._shapes)
        self._sent: dict[int, Sequence[Value]] = {}
        self._rounds: dict[Construct, float] = {}  # how often a body runs once it is reached
        counters = Counters(self._maker)
        for node in _senders_first(graphs):
            if node.op in MARKS:
                construct = node.attrs["construct"]
                self._rounds[construct] = (counters.rounds(node) or 1) if construct.is_loop else 0.5
            if node.op == "Send":
                self._sent[node.attrs["key"]] = node.inputs
            elif node.op == "Recv":
                self._pass_on(self._sent[node.attrs["key"]], node.outputs)
            else:
                for value in node.outputs:
                    if value.dtype == INDEX or None in value.shape:
                        self._guess(node)
                        break
                self._counts.note(node)

    def shape(self, value: Value) -> Shape:
        return self._shapes.get(value, value.shape)

    def type_of(self, value: Value) -> Type:
        return Type(self.shape(value), value.dtype)

    def count(self, value: Value) -> int:
        return math.prod(self._shapes.get(value, value.shape))

    def nbytes(self, value: Value) -> int:
        return math.prod(self._shapes.get(value, value.shape)) * value.dtype.itemsize

    def rounds(self, region: Region) -> float:
        """How often it is expected to run in a step. A branch is taken half the time."""
        return math.prod(map(self._rounds.__getitem__, around(region))) if region else 1

    def looked_up(self, nodes: Iterable[Node]) -> int:
        """The bytes that the lookups among these nodes read."""
        return sum(self.nbytes(node.outputs[0]) for node in nodes if node.op == "Gather")

    def draws(self, ids: Sequence[Value]) -> int:
        """How many ids there are in these arrays, of which one that comes twice touches no more rows."""
        parts = (part for value in ids for part in (value.node.inputs if value.node.op == "Concat" else [value]))
        return sum(map(self.count, set(parts)))

    def _pass_on(self, given: Iterable[Value], taken: Iterable[Value]) -> None:
        for old, new in zip(given, taken, strict=False):
            self._shapes[new] = self.shape(old)
            self._counts.pass_on(old, new)
            if old in self._ranges:
                self._ranges[new] = self._ranges[old]

    def _guess(self, node: Node) -> None:
        rows = max((self._ranges[value] for value in node.inputs if value in self._ranges), default=math.inf)
        if node.op == "CheckIds" and node.inputs[1].node.op == "Const":
            rows = node.inputs[1].node.attrs["value"].item()
        size, share = self._dynamic_size(node, rows), rows / node.attrs.get("shards", 1)
        for port, value in enumerate(node.outputs):
            if None in value.shape:
                mine = size
                if node.op == "Serve" or (node.op == "Route" and not port):  # as many as were asked for
                    mine = self._inherited([node.inputs[port + (node.op == "Serve")]])
                self._shapes[value] = tuple([mine if n is None else n for n in self._by_labels(node, value)])
            if value.dtype == INDEX and rows < math.inf:
                self._ranges[value] = share

    def _dynamic_size(self, node: Node, rows: float) -> int:
        if node.op == "Input":
            examples = max(1, node.attrs.get("examples", 1))
            start, stop = node.attrs.get("rows", (0, examples))
            return node.attrs.get("expected", 1) * (stop - start) // examples
        counts = node.inputs[1].node if node.op == "Repeat" else None
        if counts and (values := self._ragged.get((feed_name(counts), counts.attrs.get("rows")))):
            return self._dynamic_size(values, rows)
        if counts and (total := self._counts.total(node.inputs[1])) is not None:
            return total
        if is_collected(node):
            before, each = (self.shape(value)[0] for value in node.inputs[1].node.inputs)
            return before + each * int(self._rounds[node.attrs["construct"]])
        if appended := self._recalled(node):
            return self.shape(appended)[0]
        if node.op in _MERGING:
            return math.ceil(distinct(self.draws(node.inputs[0::2]), rows) / node.attrs.get("shards", 1))
        if node.op == "Reshape":
            return math.ceil(self.count(node.inputs[0]) / max(1, known_size(node.outputs[0].shape)))
        if node.op == "Concat" and node.outputs[0].shape[node.attrs["axis"]] is None:
            return sum(self.shape(value)[node.attrs["axis"]] for value in node.inputs)
        return self._inherited(node.inputs[:1] if node.op == "Stitch" else node.inputs)

    def _by_labels(self, node: Node, value: Value) -> Shape:
        """With the sizes that it shares with an input. A lookup has as many rows as ids, whatever its table has."""
        rule = OPS[node.op].axes
        if len(node.inputs) < 2 or rule is None or node.op == "Repeat" or self._recalled(node):
            return value.shape
        axes, sizes = rule(*node.inputs, **node.attrs), dict[Hashable, int]()
        for given, labels in zip(node.inputs, axes.inputs, strict=True):
            for label, declared, size in zip(labels, given.shape, self.shape(given), strict=True):
                if label is not None and declared is None:
                    sizes[label] = max(size, sizes.get(label, 0))
        if axes.counts is not None:
            sizes[0] = self.shape(node.inputs[axes.counts])[0]
        own = zip(axes.outputs[value.port], value.shape, strict=True)
        return tuple(sizes.get(label) if size is None else size for label, size in own)

    def _recalled(self, node: Node) -> Value | None:
        """What each round of a loop kept, if the node reads one round's ragged rows on the way back."""
        if node.op != "Gather" or not is_collected(stack := self._maker(node.inputs[0])):
            return None
        return appended if (appended := stack.inputs[1].node.inputs[1]).shape[0] is None else None

    def _inherited(self, inputs: Sequence[Value]) -> int:
        sizes = [n for v in inputs for n, given in zip(self.shape(v), v.shape, strict=False) if given is None]
        return max(sizes or [math.prod(self.shape(value)[:1]) for value in inputs], default=1)

    def _maker(self, value: Value) -> Node:
        """On whichever device."""
        return self._maker(self._sent[value.node.attrs["key"]][value.port]) if value.node.op == "Recv" else value.node


def is_collected(node: Node) -> bool:
    """Whether it gives the rows of all a loop's rounds."""
    return node.op == "Leave" and node.inputs[1].node.op == "Append" and node.inputs[1].node.inputs[0] is node.inputs[0]


def _senders_first(graphs: Sequence[Graph]) -> Iterator[Node]:
    """Every node, in an order in which each Send comes before its Recv."""
    positions, runnable, sent = [0] * len(graphs), list(range(len(graphs))), set()
    while runnable:
        device = runnable.pop()
        nodes, position = graphs[device].nodes, positions[device]
        while position < len(nodes) and (nodes[position].op != "Recv" or nodes[position].attrs["key"] in sent):
            yield (node := nodes[position])
            if node.op == "Send":
                sent.add(node.attrs["key"])
                runnable.append(node.attrs["peer"])
            position += 1
        positions[device] = position
