"""A device's subgraph, compiled once into a straight list of kernel calls."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from sparcel.graph.ir import Graph, Value, results
from sparcel.graph.memory import last_uses
from sparcel.runtime.compiler import Compiler, Peers
from sparcel.runtime.instructions import FAILURES, Instruction, Kernel, batched, ids_first
from sparcel.runtime.updates import detached, store

Event = tuple[str, str, str | None, float, float]  # name, kind, the user's line, start, end


class Program:
    """Running it changes no state. It gives the outputs, and a function that then writes the updates."""

    def __init__(self, graph: Graph, peers: Peers) -> None:
        compiler = Compiler(graph, peers, Program)
        self.instructions = list(batched(ids_first(compiler.instructions())))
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
