"""Runs of element-wise ops on large arrays become one loop, which reads and writes memory once."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.registry import OPS
from sparcel.graph.types import Shape
from sparcel.graph.unwritten import GIVES_ROWS, loop_shape
from sparcel.runtime.lanes import instructions_for
from sparcel.runtime.loops import compile_loop, uniform
from sparcel.runtime.rows import as_rows


@dataclass(eq=False)
class Chain:
    """Nodes that all work on arrays of one `shape`, whose last axis is the row."""

    shape: Shape
    nodes: list[Node] = field(default_factory=list)
    made: set[Value] = field(default_factory=set)

    def reads(self) -> list[Value]:
        found = (value for node in self.nodes for value in read_inputs(node))
        return [value for value in dict.fromkeys(found) if value not in self.made]

    def closed(self) -> Sequence["Node | Chain"]:
        """Itself, if it saves a pass over memory; else its nodes."""
        work = sum(not OPS[node.op].view for node in self.nodes)
        pays = work > 1 or (work == 1 and any(value.node.op in GIVES_ROWS for value in self.reads()))
        return [self] if pays else self.nodes


def fuse(nodes: Sequence[Node]) -> Iterator[Node | Chain]:
    """The nodes in an order that is still valid, with chains in place of some. No chain is held over a wait."""
    chain = Chain(())
    for node in nodes:
        shape = loop_shape(node) if instructions_for(node) else None
        used = [value for value in node.inputs if value in chain.made]
        joins = shape == chain.shape and all(value.shape == shape for value in used)
        if not joins and (shape or used or node.control or node.op == "Recv"):
            yield from chain.closed()
            chain = Chain(shape or ())
        if shape:
            chain.nodes.append(node)
            chain.made.update(node.outputs)
        else:
            yield node
    yield from chain.closed()


def chain_kernel(chain: Chain, needed: Collection[Value]) -> tuple[Callable[..., list[np.ndarray]], list[Value]]:
    """A kernel from `chain.reads()` to those of its values that are `needed` outside it."""
    lead, width = chain.shape[:-1], chain.shape[-1]
    inputs, outputs = chain.reads(), [node.outputs[0] for node in chain.nodes if node.outputs[0] in needed]

    def varies(value: Value) -> bool:
        return math.prod(value.shape[:-1]) > 1

    def is_wide(value: Value) -> bool:
        return value.shape == chain.shape if value in chain.made else value.shape[-1:] == (width,)

    loop, varying = compile_loop(chain.nodes, inputs, outputs, width, varies, is_wide), [*map(varies, inputs)]

    def addresses(x: Any, memory: list[object]) -> np.ndarray:
        rows = as_rows(x, len(x.shape) - 1)
        memory.append(rows)
        if x.shape[:-1] == lead:
            return rows.addresses
        return np.broadcast_to(rows.addresses.reshape(x.shape[:-1]), lead).flatten()

    def run(*xs: Any) -> list[np.ndarray]:
        memory: list[object] = []
        read = [addresses(x, memory) if by_row else uniform(x) for x, by_row in zip(xs, varying, strict=True)]
        made = [np.empty(value.shape, value.dtype) for value in outputs]
        loop(math.prod(lead), *read, *[as_rows(x, len(lead)).addresses for x in made])
        return made

    return run, outputs
