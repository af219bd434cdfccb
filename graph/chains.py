"""Which ops share one loop over rows. The runtime compiles by these rules, and the planner costs by them.

Within a row a value is wide, with the row's length, or narrow, with one element, such as the row's sum.
A total is a sum across rows, which is not known until the loop ends.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sparcel.graph.alignment import (
    ANY,
    SHORTEST_VECTOR,
    TRANSCENDENTALS,
    Alignment,
    alignment,
    as_vector,
    broadcast_within,
    by_element,
    has_gaps,
    is_large,
    needs,
    sized,
    trimmed,
)
from sparcel.graph.by_address import gives_rows
from sparcel.graph.ir import Graph, Node, Value, read_inputs
from sparcel.graph.memory import may_lie_in_state
from sparcel.graph.ops.reduction import FULL_ROW
from sparcel.graph.registry import OPS
from sparcel.graph.types import Shape

_MOST_SUMS = 4  # each one goes over the row again
_ENOUGH_NODES, _MOST_NODES = 24, 64  # a longer loop goes over more arrays at once than the caches can follow
_ENOUGH_ARRAYS = 8  # to read side by side; one loop over more is slower than several
_SHORT_ROW = 256  # NumPy's call for each row no longer counts beside a longer one
_CHEAP_ROW = 32  # to read it again is quicker than to call a function such as exp for it alone
_FEWEST_CROSSED = 1 << 18  # elements; fewer stay in the cache
_SLOW_IN_NUMPY = ("Where", *TRANSCENDENTALS)
_PLACING = ("Unslice", "Paste")
MAY_WAIT = ("Send", "Recv", "If", "While")


@dataclass(eq=False)
class Chain:
    """Nodes that work on the rows of one `shape`. `aligned` has each value's shape as the loop sees it."""

    shape: Shape
    nodes: list[Node] = field(default_factory=list)
    made: set[Value] = field(default_factory=set)
    totals: set[Value] = field(default_factory=set)
    aligned: dict[Value, Shape] = field(default_factory=dict)
    sums: int = 0

    def reads(self) -> list[Value]:
        return [value for value in self.aligned if value not in self.made]

    def results(self, uses: Mapping[Value, int]) -> dict[Value, int]:
        """The values that are needed outside the loop, and how often."""
        inside = Counter(value for node in self.nodes for value in node.inputs)
        return {v: uses[v] - inside[v] for node in self.nodes for v in node.outputs if uses[v] > inside[v]}

    def is_wide(self, value: Value) -> bool:
        return self.aligned[value][-1] > 1

    def is_full(self, value: Value) -> bool:
        return self.aligned[value] == self.shape

    def keeps_rows(self, value: Value) -> bool:
        """Whether the loop's rows are the value's own, so that it can read them by address."""
        return self.aligned.get(value, value.shape)[-1:] == value.shape[-1:]

    def is_long(self, last_read: Mapping[Value, int], position: int) -> bool:
        """It ends sooner at a `position` past all its readers, such as between two variables' updates."""
        if len(self.nodes) < _ENOUGH_NODES:
            return False
        return len(self.nodes) >= _MOST_NODES or all(last_read.get(value, 0) < position for value in self.made)

    def is_crowded(self) -> bool:
        """Not if it may update variables, which it can do in place only if it ends past all its readers."""
        makers = [value.node.op for value in self.reads() if self.is_full(value)]
        return len(makers) >= _ENOUGH_ARRAYS and "Variable" not in makers

    def saves_memory_traffic(self, node: Node) -> bool:
        """Whether a node that needs none of the results shares a large operand, or has none."""
        large = [value for value in read_inputs(node) if math.prod(sized(value)) == math.prod(self.shape)]
        return not large or any(value in self.aligned for value in large)

    def may_go_on_with(self, node: Node, alone: Alignment) -> bool:
        """Whether the node only makes an entry for each row, which is no reason to end the loop."""
        is_column = sized(node.outputs[0]) == (*self.shape[:-1], 1) and by_element(node)
        return is_column or alone.shape == (math.prod(self.shape[:-1]),)

    def add(self, node: Node, alone: Alignment | None) -> bool:
        """False if the node does not fit."""
        if alone and alone.shape != self.shape and not alone.has_full_rows:
            whole = self._with_longer_rows()  # both may go on as one long row
            if len(whole.shape) == 1 and (flat := as_vector(node)) and flat.shape == whole.shape:
                self.shape, self.aligned, alone = whole.shape, whole.aligned, flat
        own = alone is not None and alone.shape == self.shape
        seen, result = alone.values if alone and own else self._narrow(node), node.outputs[0]
        if not seen or any(self.aligned.get(v, shape) != shape or v in self.totals for v, shape in seen.items()):
            return False
        if not self._has_the_sizes(seen):
            return False
        if own and seen[result][-1] == 1:
            if (sums := self.sums + (node.op != "Gather")) > _MOST_SUMS:
                return False
            self.sums = sums
        elif own and seen[result] != self.shape:
            self.totals.add(result)
        self.aligned.update(seen)
        self.nodes.append(node)
        self.made.add(result)
        return True

    def closed(self) -> Sequence["Node | Chain"]:
        """Itself, if that beats NumPy; else its nodes."""
        work = [node for node in self.nodes if not OPS[node.op].view]
        if any(map(has_gaps, self.reads())):  # NumPy goes along the long axis, and is quick to sum along it
            work = [node for node in work if self.shape[-1] >= FULL_ROW and node.outputs[0] not in self.totals]
        best = self._with_longer_rows()
        return [best] if len(work) > 1 or any(map(best._is_slow_alone, work)) else self.nodes

    def _with_longer_rows(self) -> "Chain":
        """Rows that do not fill a register take in the axes before them, as far as no op tells those apart."""
        if not self.nodes or self.shape[-1] >= FULL_ROW:
            return self

        def is_one_row(axis: int) -> bool:
            lengths = {math.prod(own[axis:]) for own in self.aligned.values()}
            # With the first axis, each batch size has a loop of its own to compile.
            is_worth_it = axis or (self.shape[0] != ANY and math.prod(self.shape) >= SHORTEST_VECTOR)
            return bool(is_worth_it) and lengths <= {1, math.prod(self.shape[axis:])}

        def merged(shape: Shape) -> Shape:
            return (*shape[:first], math.prod(shape[first:]))

        first = next(filter(is_one_row, range(len(self.shape))))
        return replace(self, shape=merged(self.shape), aligned={v: merged(own) for v, own in self.aligned.items()})

    def _has_the_sizes(self, seen: Mapping[Value, Shape]) -> bool:
        """Two sizes that depend on data are taken to be equal only where a node has both."""
        unknown = [value for value, shape in seen.items() if ANY in shape]
        if not all(seen[value][0] == self.shape[0] == ANY for value in unknown):
            return False
        return self.shape[0] != ANY or not self.nodes or any(value in self.aligned for value in unknown)

    def _is_slow_alone(self, node: Node) -> bool:
        """NumPy has no vector code for many ops. It also copies looked-up rows first, and may go row by row."""
        uneven = any(1 < math.prod(shape) < math.prod(self.shape) for shape in self.aligned.values())
        looked_up = any(gives_rows(value.node) and self.keeps_rows(value) for value in self.reads())
        by_row = uneven and self.shape[-1] <= _SHORT_ROW and not any(map(has_gaps, self.reads()))
        is_for_blas = len(self.shape) == 2 and bool(self.totals) and not all(map(self.is_wide, node.inputs))  # v @ x
        has_halves = any(value.dtype.name == "float16" for value in (*node.inputs, *node.outputs))
        return node.op in _SLOW_IN_NUMPY or has_halves or looked_up or (by_row and not is_for_blas) or self._crosses()

    def _crosses(self) -> bool:
        """Whether it joins a large array and a transpose, one of which NumPy would read across its rows."""
        layouts = {has_gaps(value) for value in self.reads() if self.is_full(value)}
        return len(layouts) > 1 and math.prod(self.shape) >= _FEWEST_CROSSED

    def _narrow(self, node: Node) -> Mapping[Value, Shape]:
        """The alignment of a node that goes on with narrow values."""
        result, narrow, reads = node.outputs[0], (*self.shape[:-1], 1), needs(node)
        if trimmed(sized(result)) != trimmed(narrow) or self.made.isdisjoint(reads):
            return {}
        if node.op in TRANSCENDENTALS and self.shape[-1] <= _CHEAP_ROW and is_large(result):
            return {}
        if node.op == "Reshape":
            return {reads[0]: narrow, result: narrow}
        return broadcast_within(node, len(narrow)) if by_element(node) else {}


def updating(items: Iterable[Node | Chain], graph: Graph, uses: Mapping[Value, int]) -> dict[Chain, dict[Value, Value]]:
    """The chains that can wait for the commit and write in place, with the variable that each result replaces."""
    replaces, found = {new: graph[name].outputs[0] for name, new in graph.updates.items()}, {}
    for chain in (item for item in items if isinstance(item, Chain) and any(map(replaces.get, item.made))):
        results = chain.results(uses)
        if all(count == 1 and new in replaces and chain.is_full(new) for new, count in results.items()):
            own = {new: replaces[new] for new in results}
            state = (value for value in chain.reads() if value.shape and may_lie_in_state(value))
            if all(value in own.values() and chain.is_full(value) for value in state):
                found[chain] = own
    return found


def chained(nodes: Sequence[Node], able: Callable[[Node], object] = bool) -> Iterator[Node | Chain]:
    """The nodes in an order that is still valid, with chains in place of some that the compiler is `able` to emit.

    What needs only a chain's smaller values, or places a result in a slice, is put off, so that the chain can go on.
    It goes on past a Recv too.
    """
    chain, put_off, late = Chain(()), list[Node](), set[Value]()
    last_read = {value: k for k, node in enumerate(nodes) for value in node.inputs}
    for k, node in enumerate(nodes):
        used, behind = [value for value in node.inputs if value in chain.made], not late.isdisjoint(node.inputs)
        candidate = not node.control and len(node.outputs) == 1
        alone = alignment(node) if candidate else None
        candidate = candidate and bool(alone or used) and bool(able(node))
        may_join = candidate and chain.nodes and not behind and not chain.is_long(last_read, k)
        gains = may_join and (used or not (put_off or chain.is_crowded()) or chain.saves_memory_traffic(node))
        if gains and chain.add(node, alone):
            continue
        is_narrow = alone and chain.may_go_on_with(node, alone)
        starts, waits = candidate and alone and not is_narrow, node.op in MAY_WAIT and (used or behind)
        if starts or waits or node.control or (any(map(chain.is_full, used)) and node.op not in _PLACING):
            yield from (*chain.closed(), *put_off)
            chain, put_off, late = Chain(alone.shape if alone else ()), [], set()
            if not (starts and chain.add(node, alone)):
                yield node
        elif used or behind:
            put_off.append(node)
            late.update(node.outputs)
        else:
            yield node
    yield from (*chain.closed(), *put_off)
