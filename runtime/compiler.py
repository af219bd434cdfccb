"""Choosing a kernel for each node of a device's subgraph."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, Protocol

import numpy as np

from sparcel.graph.by_address import copies_its_table, gives_rows
from sparcel.graph.chains import Chain, chained, updating
from sparcel.graph.ir import Graph, Node, Value, bodies_of, results
from sparcel.graph.memory import applied_in_place, gradient_of, use_counts
from sparcel.graph.ops.update import operands
from sparcel.graph.registry import OPS
from sparcel.graph.spare import spare_operands
from sparcel.graph.strides import is_copied
from sparcel.graph.types import size_of
from sparcel.graph.weighting import weightings
from sparcel.runtime import draws, extremes, fusion, lookups, ordering, products, running_sums, runs, views
from sparcel.runtime.instructions import Instruction, Kernel, in_portions
from sparcel.runtime.lanes import HALF, instructions_for
from sparcel.runtime.parcels import Parcels
from sparcel.runtime.reuse import overwriting
from sparcel.runtime.transcendentals import by_vector
from sparcel.runtime.updates import CompiledRule
from sparcel.runtime.weighted import weighted_kernel

_FAMILIES = (draws, extremes, fusion, lookups, ordering, products, running_sums, runs, views)
_FAST = {op: fast for family in _FAMILIES for op, fast in family.FAST.items()}
_ROUNDS_UNWATCHED = 16
_MOST_COPIED = 1 << 15  # elements; to copy more takes much longer than a call does


class Peers(Protocol):
    """The other devices, during one step."""

    def send(self, peer: int, key: int, arrays: Sequence[Any]) -> None: ...
    def receive(self, peer: int, key: int) -> Sequence[np.ndarray]: ...
    def wait(self, timeout: float) -> None:
        """Raises if the step has been cancelled."""


class Compiler:
    """`compile_body` makes a function of a branch or of a loop's body."""

    def __init__(self, graph: Graph, peers: Peers, compile_body: Callable[[Graph, Peers], Kernel]) -> None:
        self.graph, self.peers, self.compile_body = graph, peers, compile_body
        self.in_place = applied_in_place(graph.nodes, graph.updates, graph.outputs)
        self.users = use_counts(graph)
        self.gradients = {node: gradient_of(node, self.users) for node in graph.nodes if node.op == "SparseApply"}
        self.weightings = weightings(graph.nodes, self.users)
        self.known: dict[Value, Any] = {}  # worked out now, as they depend on constants alone
        self.lazy: set[Value] = set()  # these may be Deferred
        self.borrowed: set[Value] = set()  # these may point into a variable

    def instructions(self) -> Iterator[Instruction]:
        absorbed = {node for gradient in self.gradients.values() for node in gradient.absorbed}
        nodes = [node for node in self.graph.nodes if not self._settled(node)]
        items = list(chained(nodes, lambda node: node not in self.weightings and instructions_for(node, by_vector())))
        late = updating(items, self.graph, self.users)
        kept = [*results(self.graph), *(weighting.rows for weighting in self.weightings.values())]
        spare = spare_operands(items, [*kept, *(value for chain in late for value in chain.reads())])
        for item in items:
            if isinstance(item, Chain) and item in late:
                yield self._update(item, late[item])
            elif item not in absorbed:
                yield self._chain(item, spare[item]) if isinstance(item, Chain) else self._single(item, spare[item])

    def _settled(self, node: Node) -> bool:
        op = OPS[node.op]
        if node.op == "Variable":
            self.borrowed.update(node.outputs)
        elif node.op == "_Arg":
            self.lazy.update(node.outputs)
        cheap = not node.inputs or (op.view and node.op != "CheckIds" and not is_copied(node))
        if cheap and op.kernel and not op.several and all(value in self.known for value in node.inputs):
            self.known[node.outputs[0]] = op.kernel(*map(self.known.get, node.inputs), **node.attrs)
        return node.op in ("Variable", "Input", "_Arg") or (bool(node.outputs) and node.outputs[0] in self.known)

    def _single(self, node: Node, spare: Sequence[Value]) -> Instruction:
        op, reads = OPS[node.op], list(node.inputs)
        kernel: Kernel | None = None
        accepts, batches = range(0), False
        if node.op in ("Send", "Recv"):
            kernel, accepts = self._exchange(node), range(len(reads))
        elif node.op == "SparseApply":
            return self._apply(node)
        elif node.op in ("If", "While", "_Retval"):  # tables pass through by reference
            kernel, accepts = self._control(node), range(len(reads))
            self.lazy.update(node.outputs)
            self.borrowed.update(node.outputs)
        elif node in self.weightings:
            return self._weighted(node)
        elif (fast := _FAST.get(node.op)) and (kernel := fast.make(node)):
            accepts, batches = range(len(reads))[fast.accepts], fast.batches
            self.lazy.update(node.outputs[fast.gives] if gives_rows(node) else ())
        else:
            kernel = overwriting(node, spare)
        if (op.view or gives_rows(node)) and not self.borrowed.isdisjoint(reads):
            self.borrowed.update(node.outputs)
        arrays = [k for k, value in enumerate(reads) if value in self.lazy and k not in accepts]
        shares_a_call = batches and not arrays and self._can_be_put_off(node)
        kind = _kind(reads, node.op, *node.attrs.items(), self._weighs(reads)) if shares_a_call else None
        kernel = _converting(kernel or op.bound(node.attrs), arrays, np.asarray)
        ids = None if arrays else _ids_made_by(node)
        return Instruction([node], kernel, reads, node.outputs, op.several or batches, kind, ids, spare)

    def _weighted(self, node: Node) -> Instruction:
        weighting = self.weightings[node]
        self.lazy.update(node.outputs)
        kind = _kind(node.inputs, "Weighted", *((value.shape, weighting.aligned[value]) for value in node.inputs))
        return Instruction([node], weighted_kernel(node, weighting), node.inputs, node.outputs, True, kind)

    def _control(self, node: Node) -> Kernel:
        bodies = {key: self.compile_body(body, self.peers) for key, body in bodies_of(node).items()}

        def loop(*inputs: Any) -> list[Any]:
            values, size = list(inputs), len(node.outputs)
            for round_ in count(1):
                if not np.asarray(bodies["cond"](*values)[0]):
                    break
                values[:size] = bodies["body"](*values)
                if not round_ % _ROUNDS_UNWATCHED:
                    self.peers.wait(0)
            return values[:size]

        def choose(pred: Any, *operands: Any) -> list[Any]:
            return bodies["then_branch" if np.asarray(pred) else "else_branch"](*operands)

        return {"While": loop, "If": choose}.get(node.op, lambda value: value)

    def _exchange(self, node: Node) -> Kernel:
        def send(*arrays: Any) -> tuple[()]:
            peers.send(peer, key, parcels.pack(arrays))
            return ()

        peers, peer, key = self.peers, node.attrs["peer"], node.attrs["key"]
        parcels = Parcels([*node.inputs, *node.outputs])
        return send if node.op == "Send" else lambda: parcels.unpack(peers.receive(peer, key))

    def _apply(self, node: Node) -> Instruction:
        rule = CompiledRule(node.attrs["rule"])
        (tables, others, _), pairs = operands(node.inputs, rule.graph), self.gradients[node].pairs
        reads = [*tables, *others, *pairs]
        ids = range(len(reads) - len(pairs), len(reads), 2)
        plain = [*range(len(tables), ids.start), *ids]
        arrays = [k for k in plain if reads[k] in self.lazy]
        if node in self.in_place:  # its gradient is read during the commit, when tables change
            copied = [k for k in range(len(tables), len(reads)) if reads[k] in self.borrowed and k not in plain]
            form = len(reads), self.gradients[node].is_merged
            kernel = in_portions(partial(rule.in_place, *form), len(reads), ids)
            kernel = _converting(_converting(kernel, arrays, np.asarray), copied, np.array)
            batches = rule.kind and not arrays and not copied
            kind = _kind(tables, rule.kind, *form, *others, self._weighs(pairs)) if batches else None
            return Instruction([node], kernel, reads, node.outputs[:1], True, kind)
        self.lazy.update(node.outputs)
        self.borrowed.update(node.outputs)
        return Instruction([node], _converting(rule.pending, arrays, np.asarray), reads, node.outputs, True)

    def _can_be_put_off(self, node: Node) -> bool:
        """Whether sharing a call takes little memory. It keeps all operands alive, and any copies that it makes."""
        rows = node.inputs[0]
        if node.op == "SegmentSum":
            rows = self.weightings[rows.node].rows if rows.node in self.weightings else rows
            is_held_anyway = rows in self.borrowed or rows.node.op in ("Stitch", "Recv")
            return is_held_anyway and rows.dtype != HALF and not copies_its_table(rows.node)
        copies = node.attrs.get("mean") or copies_its_table(node)
        return not copies or (size_of(rows.shape) or math.inf) <= _MOST_COPIED

    def _weighs(self, reads: Sequence[Value]) -> bool:
        """A merge with weights writes every row, so it takes no others along."""
        return any(value.node in self.weightings for value in reads)

    def _chain(self, chain: Chain, spare: Sequence[Value]) -> Instruction:
        outputs = list(chain.results(self.users))
        kernel = fusion.chain_kernel(chain, outputs, spare)
        return Instruction(chain.nodes[-1:], kernel, chain.reads(), outputs, True, spoils=spare)

    def _update(self, chain: Chain, replaces: Mapping[Value, Value]) -> Instruction:
        outputs, reads = list(replaces), [*chain.reads(), *replaces.values()]
        self.in_place.update(value.node for value in outputs)
        return Instruction(chain.nodes[-1:], fusion.update_kernel(chain, outputs), reads, outputs, True)


def _kind(reads: Sequence[Value], *traits: Hashable) -> Hashable:
    """Equal for nodes whose operands differ only in their number of rows. None if more than that is unknown."""
    types = [(value.dtype, len(value.shape), value.shape[1:]) for value in reads]
    return None if any(None in row for *_, row in types) else (*traits, *types)


def _ids_made_by(node: Node) -> int | None:
    if OPS[node.op].several or node.control or len(node.outputs) != 1:
        return None
    if node.op == "Gather" and node.inputs[0].node.op == "Variable" and gives_rows(node):  # others may be copied
        return size_of(node.inputs[1].shape)
    return size_of(node.outputs[0].shape) if node.outputs[0].dtype.kind in "iu" and not gives_rows(node) else None


def _converting(kernel: Kernel, positions: Sequence[int], convert: Callable[[Any], np.ndarray]) -> Kernel:
    def converted(*arguments: Any) -> Any:
        given = list(arguments)
        for k in positions:
            given[k] = convert(given[k])
        return kernel(*given)

    return converted if positions else kernel
