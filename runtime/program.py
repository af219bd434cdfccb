"""A device's subgraph, compiled once into a straight list of kernel calls."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

from sparcel.graph.chains import Chain, chained
from sparcel.graph.ir import Graph, Node, Value, results
from sparcel.graph.memory import GIVES_ROWS, applied_in_place, last_uses
from sparcel.graph.ops.update import operands
from sparcel.graph.registry import OPS
from sparcel.runtime.fusion import chain_kernel
from sparcel.runtime.instructions import FAILURES, Instruction, Kernel, batched
from sparcel.runtime.lanes import instructions_for
from sparcel.runtime.lookups import FAST
from sparcel.runtime.reuse import donors, is_ufunc, overwriting, spare_operands
from sparcel.runtime.updates import CompiledRule, detached, store

Event = tuple[str, str, str | None, float, float]  # name, kind, the user's line, start, end
_ROUNDS_UNWATCHED = 16


class Peers(Protocol):
    """The other devices, during one step."""

    def send(self, peer: int, key: int, arrays: Sequence[Any]) -> None: ...
    def receive(self, peer: int, key: int) -> Sequence[np.ndarray]: ...
    def wait(self, timeout: float) -> None:
        """Raises if the step has been cancelled."""


class Program:
    """Running it changes no state. It gives the outputs, and a function that then writes the updates."""

    def __init__(self, graph: Graph, peers: Peers) -> None:
        compiler = _Compiler(graph, peers)
        self.instructions = list(batched(compiler.instructions()))
        # What one instruction makes has consecutive slots, so that one assignment stores it all.
        made = [
            *(v for step in self.instructions for v in step.makes),
            *(v for node in graph.nodes for v in node.outputs),
        ]
        slots = {value: k for k, value in enumerate(dict.fromkeys(made))}
        self._start = [compiler.known.get(value) for value in slots]
        self._inputs, self._outputs = (
            [slots[value] for value in graph.inputs],
            [slots[value] for value in graph.outputs],
        )
        self._variables = [
            (slots[node.outputs[0]], node.attrs["variable"]) for node in graph.nodes if node.op == "Variable"
        ]
        self._writers = [slots[node.outputs[0]] for node in graph.nodes if node in compiler.in_place]
        self._updates = [
            (slots[graph[name].outputs[0]], slots[value], value in compiler.borrowed)
            for name, value in graph.updates.items()
            if value.node not in compiler.in_place
        ]
        kept = [*results(graph), *(graph[name].outputs[0] for name in graph.updates)]
        dying = last_uses([(step.reads, step.makes) for step in self.instructions], kept)
        self._steps = [
            (step.kernel, _taking([slots[v] for v in step.reads]), _target(step, slots), [slots[v] for v in dead], step)
            for step, dead in zip(self.instructions, dying, strict=True)
        ]

    def __call__(self, *arguments: Any) -> list[Any]:
        """The outputs of a branch or a loop's body."""
        values = self._compute(arguments, {}, self._steps)
        return [values[slot] for slot in self._outputs]

    def _compute(self, feeds: Sequence[Any], state: Mapping[str, np.ndarray], steps: Sequence[Any]) -> list[Any]:
        values: list[Any] = self._start.copy()
        for slot, array in zip(self._inputs, feeds, strict=True):
            values[slot] = array
        for slot, name in self._variables:
            values[slot] = state[name]
        for kernel, take, target, dead, step in steps:
            try:
                values[target] = kernel(*take(values))
            except FAILURES as error:
                raise step.blame(error, take(values)) from error
            for slot in dead:
                values[slot] = None
        return values

    def run(
        self, feeds: Sequence[Any], state: Mapping[str, np.ndarray], events: list[Event] | None = None
    ) -> tuple[list[Any], Callable[[], None]]:
        """With `events`, it also notes when each kernel, send and wait ran."""
        steps = self._steps if events is None else [(_timed(step[-1], events), *step[1:]) for step in self._steps]
        values = self._compute(feeds, state, steps)
        writes = [values[slot] for slot in self._writers if values[slot]]
        for old, new, borrowed in self._updates:
            writes.append(partial(store, values[old], detached(values[new], values[old]) if borrowed else values[new]))

        def commit() -> None:
            for write in writes:
                write()

        return [values[slot] for slot in self._outputs], commit


def _timed(step: Instruction, events: list[Event]) -> Kernel:
    node = step.nodes[0]

    def timed(*arguments: Any) -> Any:
        start, result = time.time(), step.kernel(*arguments)
        events.append(
            (node.name, {"Send": "send", "Recv": "wait"}.get(node.op, "kernel"), node.source, start, time.time())
        )
        return result

    return timed


def _taking(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """`itemgetter`, but it always gives a sequence."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _target(step: Instruction, slots: Mapping[Value, int]) -> int | slice:
    first = slots[step.makes[0]] if step.makes else 0
    return slice(first, first + len(step.makes)) if step.several else first


class _Compiler:
    def __init__(self, graph: Graph, peers: Peers) -> None:
        self.graph, self.peers = graph, peers
        self.in_place = applied_in_place(graph.nodes, graph.updates, graph.outputs)
        self.users = Counter([*results(graph), *(value for node in graph.nodes for value in node.inputs)])
        self.known: dict[Value, Any] = {}  # worked out now, as they depend on constants alone
        self.lazy: set[Value] = set()  # these may be Rows or Pending tables
        self.borrowed: set[Value] = set()  # these may point into a variable

    def instructions(self) -> Iterator[Instruction]:
        absorbed = {value.node for node in self.graph.nodes if node.op == "SparseApply" for value in self._joined(node)}
        items = list(chained([node for node in self.graph.nodes if not self._settled(node)], instructions_for))
        spare = spare_operands(items, results(self.graph))
        for item in items:
            if item not in absorbed:
                yield self._chain(item, spare[item]) if isinstance(item, Chain) else self._single(item, spare[item])

    def _settled(self, node: Node) -> bool:
        op = OPS[node.op]
        if node.op == "Variable":
            self.borrowed.update(node.outputs)
        elif node.op == "_Arg":
            self.lazy.update(node.outputs)
        cheap = not node.inputs or (op.view and node.op != "CheckIds")
        if cheap and op.kernel and not op.several and all(value in self.known for value in node.inputs):
            self.known[node.outputs[0]] = op.kernel(*map(self.known.get, node.inputs), **node.attrs)
        return node.op in ("Variable", "Input", "_Arg") or (bool(node.outputs) and node.outputs[0] in self.known)

    def _joined(self, apply: Node) -> Sequence[Value]:
        """The concat nodes before an update, if it can read their parts where they lie."""
        pair = operands(apply.inputs, apply.attrs["rule"])[2]
        joins = all(
            value.node.op == "Concat" and not value.node.attrs["axis"] and self.users[value] == 1 for value in pair
        )
        aligned = joins and len(pair) == 2 and len(pair[0].node.inputs) == len(pair[1].node.inputs)
        return pair if aligned else ()

    def _single(self, node: Node, spare: Sequence[Value]) -> Instruction:
        op, reads = OPS[node.op], list(node.inputs)
        kernel: Kernel | None = None
        accepts, batches = range(0), False
        if node.op == "Send":
            kernel, accepts = partial(self._send, node.attrs["peer"], node.attrs["key"]), range(len(reads))
        elif node.op == "Recv":
            kernel = partial(self.peers.receive, node.attrs["peer"], node.attrs["key"])
        elif node.op == "SparseApply":
            return self._apply(node)
        elif node.op in ("If", "While", "_Retval"):  # tables pass through by reference
            kernel, accepts = self._control(node), range(len(reads))
            self.lazy.update(node.outputs)
            self.borrowed.update(node.outputs)
        elif (fast := FAST.get(node.op)) and (kernel := fast.make(node)):
            accepts, batches = range(len(reads))[fast.accepts], fast.batches
            self.lazy.update(node.outputs[fast.gives])
        elif op.kernel and is_ufunc(node) and (donor := donors(reads, node.outputs, spare)[0]) is not None:
            kernel = overwriting(op.kernel, donor)
        if (op.view or node.op in GIVES_ROWS) and not self.borrowed.isdisjoint(reads):
            self.borrowed.update(node.outputs)
        arrays = [k for k, value in enumerate(reads) if value in self.lazy and k not in accepts]
        kind = _kind(reads, node.op, *node.attrs.items()) if batches and not arrays else None
        kernel = _converting(kernel or op.bound(node.attrs), arrays, np.asarray)
        return Instruction([node], kernel, reads, node.outputs, op.several or batches, kind)

    def _control(self, node: Node) -> Kernel:
        bodies = {key: Program(attr, self.peers) for key, attr in node.attrs.items() if isinstance(attr, Graph)}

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

    def _send(self, peer: int, key: int, *arrays: Any) -> tuple[()]:
        self.peers.send(peer, key, arrays)
        return ()

    def _apply(self, node: Node) -> Instruction:
        rule = CompiledRule(node.attrs["rule"])
        tables, others, pairs = operands(node.inputs, rule.graph)
        if joined := self._joined(node):
            pairs = [part for pair in zip(joined[0].node.inputs, joined[1].node.inputs, strict=True) for part in pair]
        reads = [*tables, *others, *pairs]
        plain = [*range(len(tables), len(reads) - len(pairs)), *range(len(reads) - len(pairs), len(reads), 2)]
        arrays = [k for k in plain if reads[k] in self.lazy]
        if node in self.in_place:  # its gradient is read during the commit, when tables change
            copied = [k for k in range(len(tables), len(reads)) if reads[k] in self.borrowed and k not in plain]
            kernel = _converting(_converting(partial(rule.in_place, len(reads)), arrays, np.asarray), copied, np.array)
            kind = _kind(reads, rule.kind, *others) if rule.kind and not arrays and not copied else None
            return Instruction([node], kernel, reads, node.outputs[:1], True, kind)
        self.lazy.update(node.outputs)
        self.borrowed.update(node.outputs)
        return Instruction([node], _converting(rule.pending, arrays, np.asarray), reads, node.outputs, True)

    def _chain(self, chain: Chain, spare: Sequence[Value]) -> Instruction:
        inside = Counter(value for node in chain.nodes for value in node.inputs)
        outputs = [value for node in chain.nodes for value in node.outputs if self.users[value] > inside[value]]
        return Instruction(chain.nodes[-1:], chain_kernel(chain, outputs, spare), chain.reads(), outputs, True)


def _kind(reads: Sequence[Value], *traits: Hashable) -> Hashable:
    """Equal for nodes whose operands differ only in their number of rows. None if more than that is unknown."""
    types = [(value.dtype, len(value.shape), value.shape[1:]) for value in reads]
    return None if any(None in row for *_, row in types) else (*traits, *types)


def _converting(kernel: Kernel, positions: Sequence[int], convert: Callable[[Any], np.ndarray]) -> Kernel:
    def converted(*arguments: Any) -> Any:
        given = list(arguments)
        for k in positions:
            given[k] = convert(given[k])
        return kernel(*given)

    return converted if positions else kernel
