"""The time of each node, as the runtime would run it.

The runtime makes one loop of a run of element-wise ops, passes looked-up rows by address, and reads the parts of an
update's gradient where they lie. What it never writes out costs neither time nor memory here.
"""

import math
from collections.abc import Mapping, Sequence

from sparcel.graph.alignment import has_gaps
from sparcel.graph.by_address import copies_its_table, gives_rows, under_views
from sparcel.graph.chains import Chain, chained, updating
from sparcel.graph.ir import Graph, Node, Value, read_inputs, results
from sparcel.graph.memory import gradient_of, use_counts
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.ops.lookup import SEGMENTS
from sparcel.graph.ops.update import operands
from sparcel.graph.registry import OPS
from sparcel.graph.spare import spare_operands
from sparcel.graph.strides import is_copied
from sparcel.graph.weighting import weightings
from sparcel.partition.devices import Host
from sparcel.partition.sizes import Sizes, distinct

_CACHE_BYTES = 8 << 20
_TABLE_CACHE_BYTES, _HOT_BYTES = 20 << 20, 1 << 18  # what stays cached of all of a device's tables, and of each

# For the ops that work by row: the calls that each table adds to those which all share, and how often it handles a row.
_BY_ROW: dict[str, tuple[float, float]] = {
    "CheckIds": (0, 0.1),
    "Gather": (1, 0.2),
    "Serve": (1, 0.2),
    "Stitch": (3, 0.3),
    "Route": (1, 1.5),
    "Deal": (1, 2.0),
    "MergeRows": (1, 1.6),
    "Scatter": (4, 1.5),
    "Repeat": (2, 0.8),
    "SparseApply": (1, 1.8),
}
# For each element: in `math_seconds` where one is too few, and in `row_seconds` for ops that use no vector unit.
_MATH = {"Log1p": 1.5, "Expm1": 1.5, "Pow": 8, "Tanh": 1.5, "LogAddExp": 3}
_SCALAR = {"Remainder": 0.7, "FloorDivide": 1, "Where": 0.25, "Random": 0.3}
_SCALAR |= {"TopK": 0.3, "ArgSort": 2, "Sort": 0.3, "CumSum": 0.5}
_TAKES_ROWS = ("Send", "Size", "Scatter", "ScatterMax", *SEGMENTS, "SparseApply")
_HANDS_ON = ("Carry", "Leave", "Choose")
_WEIGHTING_CALLS = 4
_LOOP_ROW = 0.5  # of `row_seconds`, for each operand and result of a compiled loop
_LANES = 8  # in a loop, a function of a narrow value takes a whole vector
_PRODUCT_PASSES = 5  # BLAS packs its operands, clears its result, and goes over that for each block
_RULE_FLOPS = 40  # what a root and a division for each element are worth, in a product's time


class Costs:
    """For one graph, or for the subgraphs that were cut from one."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.sizes = Sizes(graphs)
        self.loops: dict[Node, Chain] = {}  # the compiled loop that a node is part of
        self.weighted: set[Node] = set()
        self.unwritten: set[Value] = set()
        self.written_out: set[Value] = set()  # if they are rows, since something needs them as an array
        self.merged: dict[Node, Sequence[Value]] = {}  # the (ids, rows) pairs of each node that merges some
        self.pasted_in_place: set[Node] = set()
        self.copied: set[Node] = set()  # reshapes that cannot be views, and transposes that a loop reads
        self.held = max(sum(self.sizes.nbytes(n.outputs[0]) for n in g.nodes if n.op == "Variable") for g in graphs)
        for graph in graphs:
            uses = use_counts(graph)
            self._find_loops(graph, uses)
            self._find_merges(graph, uses)
            self.copied.update(n for n in filter(is_copied, graph.nodes) if not (gives_rows(n) or n in self.loops))
            reads = ((node, value) for node in graph.nodes for value in node.inputs)
            self.written_out.update(under_views(x) for node, x in reads if not self._reads_by_address(node, x))

    def seconds(self, node: Node, host: Host, threads: int = 1) -> float:
        """Before the commit, and in all rounds of the loops that the node stands in."""
        once = self._seconds(node, host, threads) if node.inputs else 0.0
        if copied := [value for value in node.outputs if value in self.written_out and gives_rows(node)]:
            once += moving(2 * sum(map(self.sizes.nbytes, copied)), host)
        return once * self.sizes.rounds(node.region)

    def code(self, node: Node) -> str:
        """Nodes with the same answer are run by much the same code."""
        return "loop" if node in self.loops else "view" if OPS[node.op].view else node.op

    def merged_ids(self, node: Node) -> int:
        return sum(map(self.sizes.count, self.merged.get(node, ())[0::2]))

    def commit_seconds(self, graph: Graph, host: Host) -> float:
        """Writing a device's updates, after every device has reported success."""
        seconds = 0.0
        for value in graph.updates.values():
            if value.node.op != "SparseApply":
                passes = 1 if value in self.unwritten else 2
                seconds += host.op_seconds + moving(passes * self.sizes.nbytes(value), host)
            elif not value.port:
                tables, _, pairs = operands(value.node.inputs, value.node.attrs["rule"])
                seconds += applying(self.sizes.draws(pairs[0::2]), tables, host, self.held)
        return seconds

    def _seconds(self, node: Node, host: Host, threads: int) -> float:
        op, nbytes = OPS[node.op], self.sizes.nbytes
        by_row = node.op in _BY_ROW and (node.op != "Gather" or gives_rows(node)) and node not in self.loops
        if by_row and node.outputs[0] not in self.unwritten:
            return self._by_row(node, host)
        if node in self.loops:
            loop = self.loops[node]
            moved = [v for v in read_inputs(node) if self.loops.get(v.node) != loop and not op.view]
            moved += [v for v in node.outputs if v not in self.unwritten and not op.view]
            rows = sum(math.prod(self.sizes.shape(value)[:-1]) for value in moved) * (len(loop.shape) > 1)
            seconds = host.op_seconds + moving(sum(map(nbytes, moved)), host) + rows * _LOOP_ROW * host.row_seconds
            return seconds + self._math_seconds(node, host) * (1 if loop.is_wide(node.outputs[0]) else _LANES)
        if node in self.weighted:
            written = 0 if node.outputs[0] in self.unwritten else nbytes(node.outputs[0])
            return _WEIGHTING_CALLS * host.op_seconds + moving(written, host)
        if node in self.copied:
            return host.op_seconds + moving(2 * nbytes(node.outputs[0]), host)
        if node.op == "Size":
            return host.op_seconds
        if op.view or not node.outputs or node.outputs[0] in self.unwritten:
            return host.op_seconds * op.view
        if gives_rows(node):
            return 2 * len(node.inputs) * host.op_seconds
        if node in self.pasted_in_place:
            return 2 * host.op_seconds + moving(3 * nbytes(node.inputs[0]), host)
        result, read = node.outputs[0], read_inputs(node)
        seconds = moving(sum(map(nbytes, read)) + sum(map(nbytes, node.outputs)), host)
        if op.flops:
            flops = op.flops(*map(self.sizes.type_of, node.inputs), **node.attrs) * max(1, result.dtype.itemsize // 4)
            return 2 * host.op_seconds + _PRODUCT_PASSES * seconds + flops / (host.flops * threads)
        largest = max(node.outputs[0], *read, key=self.sizes.count) if read else result
        if node.op in _SCALAR:
            seconds += self.sizes.count(largest) * _SCALAR[node.op] * host.row_seconds
        else:
            seconds += self._math_seconds(node, host)
        calls = max(1, len(read) / 2)
        if len(largest.shape) > 1 and any(value.shape not in ((), largest.shape) for value in (*read, result)):
            seconds += math.prod(self.sizes.shape(largest)[:-1]) * calls * host.row_seconds  # NumPy goes row by row
        return host.op_seconds * calls + seconds

    def _math_seconds(self, node: Node, host: Host) -> float:
        transcendental = not OPS[node.op].exact and OPS[node.op].axes is broadcast_axes
        return transcendental * self.sizes.count(node.outputs[0]) * _MATH.get(node.op, 1) * host.math_seconds

    def _by_row(self, node: Node, host: Host) -> float:
        (calls, passes), count = _BY_ROW[node.op], self.sizes.count
        inputs, extra = node.inputs, 0.0
        if node in self.merged:
            inputs, ids = tuple(self.merged[node]), self.merged_ids(node)
            rows = node.inputs[0].shape[0] if node.op == "SparseApply" else None
            left = distinct(ids, rows) if rows else sum(map(count, node.outputs[0::2]))
            extra = moving(sum(map(self.sizes.nbytes, inputs[1::2])) * max(0, 1 - left / max(1, ids)), host)
        elif node.op in ("Gather", "Serve"):
            ids = sum(map(count, inputs[1:]))
            extra = ids * reaching(self.sizes.nbytes(inputs[0]), self.held, host)
        elif node.op == "Scatter":
            ids, extra = count(inputs[1]), moving(sum(map(self.sizes.nbytes, (inputs[2], *node.outputs))), host)
        else:
            ids = self.sizes.shape(node.outputs[0])[0] if node.op == "Repeat" else count(inputs[0])
        calls += (len(inputs) + len(node.outputs)) / 2
        return calls * host.op_seconds + ids * passes * host.row_seconds + extra

    def _find_loops(self, graph: Graph, uses: Mapping[Value, int]) -> None:
        self.weighted.update(weighted := weightings(graph.nodes, uses))
        self.unwritten.update(node.outputs[0] for node, weighting in weighted.items() if not weighting.is_merged)
        items = list(chained(graph.nodes, lambda node: node not in weighted))
        chains = [item for item in items if isinstance(item, Chain)]
        self.loops |= {node: chain for chain in chains for node in chain.nodes}
        self.copied.update(value.node for chain in chains for value in chain.reads() if has_gaps(value))
        in_place = updating(chains, graph, uses)
        for chain in chains:
            self.unwritten |= chain.made if chain in in_place else chain.made.difference(chain.results(uses))
        if pastes := [node for node in graph.nodes if node.op == "Paste"]:
            spare = spare_operands(items, results(graph))
            self.pasted_in_place.update(node for node in pastes if node.inputs[1] in spare[node])

    def _find_merges(self, graph: Graph, uses: Mapping[Value, int]) -> None:
        for apply in (node for node in graph.nodes if node.op == "SparseApply"):
            gradient = gradient_of(apply, uses)
            self.merged[apply] = () if gradient.is_merged else gradient.pairs
            self.unwritten.update(value for node in gradient.absorbed for value in node.outputs)
        merges = (node for node in graph.nodes if node.op in ("Deal", "MergeRows"))
        self.merged |= {node: node.inputs for node in merges if node.outputs[0] not in self.unwritten}

    def _reads_by_address(self, node: Node, value: Value) -> bool:
        if node in self.loops:
            return self.loops[node].keeps_rows(value)
        if gives_rows(node):
            return not copies_its_table(node)
        if node.op == "Concat":
            axis = node.attrs["axis"]
            return node.outputs[0] in self.unwritten or (axis > 0 and set(value.shape[axis:-1]) <= {1})
        if node.op in _HANDS_ON:  # to readers that are not known here; tables pass by reference
            return not gives_rows(value.node)
        return node.op in _TAKES_ROWS or node in self.weighted


def moving(nbytes: float, host: Host) -> float:
    """Reading or writing that many bytes."""
    cached = min(nbytes, _CACHE_BYTES)
    return cached / host.cache_bandwidth + (nbytes - cached) / host.bandwidth


def row_bytes(table: Value) -> int:
    return math.prod(table.shape[1:]) * table.dtype.itemsize


def reaching(nbytes: float, held: float, host: Host) -> float:
    """The mean wait for a row of a table of `nbytes`, on a device that holds `held` in all. Two waits overlap."""
    cached = max(_HOT_BYTES / max(1, nbytes), _TABLE_CACHE_BYTES / max(1, held))
    return max(0, 1 - cached) * host.miss_seconds / 2


def applying(ids: float, tables: Sequence[Value], host: Host, held: float, shards: int = 1) -> float:
    """An update rule on the rows that `ids` touch, in one of `shards` shares of a table and its slots."""
    rows, each = tables[0].shape[0] / shards, math.prod(tables[0].shape[1:]) * _RULE_FLOPS / host.flops
    for table in tables:
        size = row_bytes(table)
        each += _LOOP_ROW * host.row_seconds + reaching(rows * size, held, host) + 2 * size / host.cache_bandwidth
    return host.op_seconds + distinct(ids, rows) * each
