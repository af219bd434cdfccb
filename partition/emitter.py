"""The duplicated graph under construction, and the conversions between the ways in which a value can lie."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparcel.graph.ir import Graph, Node, Value, copy_node, read_inputs
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.ops.movement import along, slices
from sparcel.graph.recorder import compact
from sparcel.graph.registry import OPS
from sparcel.graph.simplify import constant
from sparcel.graph.types import Shape, size_of, with_size
from sparcel.partition.distribution import CYCLIC, WHOLE, Distribution, Lane, Partial, Partition, Split
from sparcel.partition.propagation import Grid
from sparcel.partition.regions import MARKS

# Above this many elements, even three replicas each reduce one part of a partial value and share it.
_REDUCE_IN_PARTS = 1 << 12
_FAR_SMALLER, _MOST_REMADE = 8, 6  # times; and ops in a row
_DEEPEST_TEST = 4  # ops in a row, in a predicate that replicas work out for themselves


@dataclass
class Duplicated:
    """A graph of duplicates, with what placement needs to know of it. Nodes are given by name."""

    graph: Graph = field(default_factory=Graph)
    lanes: dict[str, Lane] = field(default_factory=dict)  # a node without one may go anywhere
    origins: dict[str, str] = field(default_factory=dict)  # the one-device node that each was made for
    ties: list[tuple[str, str]] = field(default_factory=list)  # pairs that share a device
    fallbacks: list[Node] = field(default_factory=list)


class Emitter:
    """Holds, for each value of the one-device graph, the forms in which it has been made so far."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.result = grid, Duplicated()
        self.tables: set[Node] = set()  # the new nodes that hold a variable, or stand for one
        self.merges: dict[Hashable, Sequence[Node]] = {}  # by gradient and lanes, until an update takes them
        self.lying: dict[Value, Distribution] = {}
        self._pieces: dict[tuple[Value, Distribution], Sequence[Value]] = {}
        self._once: dict[Value, Value] = {}
        self._copies: dict[Value, Sequence[Value]] = {}

    def add(
        self,
        origin: Node,
        inputs: Sequence[Value],
        lane: Lane | None,
        op: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        role: str | None = None,
        pinned: bool = True,
    ) -> Node:
        """A duplicate of `origin`, or with `op`, a node that plays some `role` for it."""
        name = "/".join(filter(None, [lane.name if lane else None, origin.name, role]))
        attrs = origin.attrs if attrs is None and op is None else attrs
        device = origin.device if pinned else None
        where = {"name": name, "device": device, "region": origin.region if inputs else None}
        node = copy_node(self.result.graph, origin, inputs, op=op or origin.op, attrs=attrs, **where)
        self.result.origins[node.name] = origin.name
        if lane:
            self.result.lanes[node.name] = lane
        return node

    def helper(
        self, origin: Node, role: str, op: str, inputs: Sequence[Value], lane: Lane | None, **attrs: Any
    ) -> Value:
        """One unpinned, one-output node that moves or combines the values of `origin`."""
        return self.add(origin, inputs, lane, op, attrs, role, pinned=False).outputs[0]

    def tie(self, first: Node, second: Node) -> None:
        self.result.ties.append((first.name, second.name))

    def set_pieces(self, value: Value, lies: Distribution, pieces: Sequence[Value]) -> None:
        self.lying[value], self._pieces[value, lies] = lies, pieces

    def set_once(self, value: Value, made: Value) -> None:
        self.lying[value], self._once[value] = None, made

    def set_copies(self, value: Value, copies: Sequence[Value]) -> None:
        self.lying[value], self._copies[value] = None, copies

    def set_results(self, node: Node, lying: Sequence[Distribution], made: Sequence[Node], copied: bool) -> None:
        """From the node's duplicates: one for each piece, one for each replica if it is `copied`, or the only one."""
        for port, (value, lies) in enumerate(zip(node.outputs, lying, strict=True)):
            outputs = [duplicate.outputs[port] for duplicate in made]
            if lies:
                self.set_pieces(value, lies, outputs)
            elif copied:
                self.set_copies(value, outputs)
            else:
                self.set_once(value, outputs[0])

    def made_once(self, value: Value) -> bool:
        return self.lying[value] is None and value not in self._copies

    def once(self, value: Value) -> Value:
        """The whole value, on some one device."""
        if value not in self._once:
            self._once[value] = self._copies[value][0] if value in self._copies else self._assemble(value, None)
        return self._once[value]

    def copy(self, value: Value, replica: int) -> Value:
        """The whole value, as near to a replica as it is made."""
        if self.made_once(value) or (self.grid.candidate.replicas == 1 and value not in self._copies):
            return self.once(value)
        if value not in self._copies:
            lanes, size = self.grid.replicas.all, size_of(value.shape) or 0
            # Sending it whole to every other replica saves a hop, but with over three it sends over twice its size.
            large = len(lanes) > 2 and size > (1 if len(lanes) > 3 else _REDUCE_IN_PARTS)
            in_parts = large and isinstance(self.lying[value], Partial)
            self._copies[value] = (
                self._reduce_in_parts(value) if in_parts else [self._assemble(value, lane) for lane in lanes]
            )
        return self._copies[value][replica]

    def pieces(self, value: Value, wanted: Split | Partial) -> Sequence[Value]:
        if (value, wanted) not in self._pieces and isinstance(wanted, Partial):  # a whole value enters once
            zeros = self.helper(
                value.node, "zeros", "Const", (), None, value=np.zeros((), value.dtype), shape=value.shape
            )
            self._pieces[value, wanted] = [self.once(value), *[zeros] * (len(wanted.lanes.all) - 1)]
        if (value, wanted) not in self._pieces:
            assert isinstance(wanted, Split) and wanted.partition.ranges is not None
            make = self._remade if self.lying[value] and _is_spread(value) else self._slice
            self._pieces[value, wanted] = [make(value, wanted, k) for k in range(len(wanted.lanes.all))]
        return self._pieces[value, wanted]

    def placeholder(self, origin: Node, shape: Shape) -> Value:
        """Stands in for an input of which only the shape matters, so that the real one need not be there."""
        return self.helper(origin, "like", "Const", (), None, value=np.zeros((), bool), shape=shape)

    def _remade(self, value: Value, wanted: Split, k: int) -> Value:
        """A piece from the inputs of the value's element-wise node."""
        node, lane, axes = value.node, wanted.lanes.all[k], broadcast_axes(*value.node.inputs)
        label = axes.outputs[0][wanted.axis]
        lying = [Split(labels.index(label), wanted.partition) if label in labels else WHOLE for labels in axes.inputs]
        return self.add(node, self.inputs(node, lying, lane, k), lane).outputs[0]

    def _slice(self, value: Value, wanted: Split, k: int) -> Value:
        lane, part = wanted.lanes.all[k], (wanted.partition.ranges or ())[k]
        in_blocks, axis = _in_blocks(value.shape, wanted)
        ranges, shape = along(axis, len(in_blocks), part.start, part.stop, part.step), piece_shape(value, wanted, k)
        whole = self.copy(value, lane.replica)
        if (known := constant(whole)) is not None:
            cut = known.reshape(in_blocks)[slices(ranges)].reshape(shape)
            return self.helper(value.node, "piece", "Const", (), lane, value=compact(cut), shape=shape)
        where = None if self.made_once(value) else lane
        source = self._shaped(value, whole, in_blocks, where)
        piece = self.helper(value.node, "piece", "Slice", [source], where, ranges=ranges)
        if self.made_once(value) and whole.node.inputs:  # only the piece travels
            self.tie(piece.node, whole.node)
            self.tie(source.node, whole.node)
        return self._shaped(value, piece, shape, lane)

    def _assemble(self, value: Value, lane: Lane | None) -> Value:
        lies = self.lying[value]
        if isinstance(lies, Partial):
            return self.helper(value.node, "total", "Combine", self._accumulated(value), lane, reducer=lies.reducer)
        assert lies is not None
        pieces = self._pieces[value, lies]
        if lies.partition.key == CYCLIC:
            starts = [part.start for part in lies.partition.ranges or ()]
            in_turn = [pieces[starts.index(k)] for k in range(len(pieces))]
            return self.helper(value.node, "joined", "Interleave", in_turn, lane, axis=lies.axis)
        pieces = [self._shaped(value, piece, _in_blocks(piece.shape, lies)[0], lane) for piece in pieces]
        joined = self.helper(value.node, "joined", "Concat", pieces, lane, axis=_in_blocks(value.shape, lies)[1])
        return self._shaped(value, joined, value.shape, lane)

    def _shaped(self, value: Value, made: Value, shape: Shape, lane: Lane | None) -> Value:
        if len(made.shape) == len(shape):
            return made
        return self.helper(value.node, "blocks", "Reshape", [made], lane, shape=shape)

    def _accumulated(self, value: Value) -> Sequence[Value]:
        """A partial value's pieces, with each replica's micro-batches combined as they come."""
        lies = self.lying[value]
        assert isinstance(lies, Partial)
        if (value, None) not in self._pieces:
            running: dict[tuple[int, ...], Value] = {}
            for lane, piece in zip(lies.lanes.all, self._pieces[value, lies], strict=True):
                if lane.devices in running:
                    piece = self.helper(
                        value.node, "so_far", "Combine", [running[lane.devices], piece], lane, reducer=lies.reducer
                    )
                running[lane.devices] = piece
            self._pieces[value, None] = list(running.values())
        return self._pieces[value, None]

    def _reduce_in_parts(self, value: Value) -> list[Value]:
        """A reduce-scatter and an all-gather: no device sends more than twice the value's size."""
        origin, lies, lanes, size = value.node, self.lying[value], self.grid.replicas, math.prod(value.shape)
        assert isinstance(lies, Partial)
        sizes = tuple(map(len, Partition.runs(lanes, size).ranges or ()))
        chunks = []
        for piece in self._accumulated(value):
            node = self.add(
                origin, [piece], self.result.lanes.get(piece.node.name), "Chunk", {"sizes": sizes}, "parts", False
            )
            self.tie(node, piece.node)
            chunks.append(node.outputs)
        totals = [
            self.helper(origin, "part_total", "Combine", parts, lane, reducer=lies.reducer)
            for lane, parts in zip(lanes.all, zip(*chunks, strict=True), strict=True)
        ]
        joined = [self.helper(origin, "joined", "Concat", totals, lane, axis=0) for lane in lanes.all]
        return [
            self.helper(origin, "total", "Reshape", [flat], lane, shape=value.shape)
            for flat, lane in zip(joined, lanes.all, strict=True)
        ]

    def _is_of_counts(self, value: Value, depth: int = _DEEPEST_TEST) -> bool:
        """Whether it is a whole integer, or a few comparisons of such, as in an imported loop's `i < n and t < m`."""
        if self.lying[value] or value.dtype.kind != "b":
            return not self.lying[value] and value.dtype.kind in "iu"
        return depth > 0 and all(self._is_of_counts(x, depth - 1) for x in value.node.inputs)

    def inputs(self, node: Node, wanted: Sequence[Distribution], lane: Lane | None, piece: int = 0) -> list[Value]:
        """What the duplicate of `node` in a lane reads. Without a lane, it is the only one."""
        found = []
        for k, (value, lies) in enumerate(zip(node.inputs, wanted, strict=False)):
            shape = piece_shape(value, lies, piece)
            if k in OPS[node.op].shape_only and None not in shape:
                found.append(self.placeholder(node, shape))
            elif node.op in MARKS and k > 1:  # a predicate is decided once, but each replica can count its own rounds
                is_own = node.op == "Leave" and value in self._copies and self._is_of_counts(value)
                found.append(self.copy(value, lane.replica) if lane and is_own else self.once(value))
            elif lies:
                found.append(self.pieces(value, lies)[piece])
            elif node.device and value in self._copies:  # the copy nearest the pin
                found.append(self.copy(value, device_number(node.device) % self.grid.candidate.replicas))
            else:
                found.append(self.copy(value, lane.replica) if lane and not node.device else self.once(value))
        return found


def _is_spread(value: Value, depth: int = _MOST_REMADE) -> bool:
    """Whether a few element-wise ops make it from far smaller arrays, as they do a one-hot label or a mask of pairs."""
    node, size = value.node, size_of(value.shape)
    if not (depth and size and OPS[node.op].axes is broadcast_axes and OPS[node.op].exact) or node.device:
        return False
    if any(None in x.shape for x in node.inputs):
        return False
    return all(math.prod(x.shape) * _FAR_SMALLER <= size or _is_spread(x, depth - 1) for x in read_inputs(node))


def device_number(name: str) -> int:
    return int(name.rpartition(":")[2])


def piece_shape(value: Value, lies: Distribution, piece: int) -> Shape:
    if isinstance(lies, Split) and lies.partition.ranges is not None:
        return with_size(value.shape, lies.axis, lies.partition.blocks * len(lies.partition.ranges[piece]))
    return value.shape


def _in_blocks(shape: Shape, lies: Split) -> tuple[Shape, int]:
    """The shape with an axis for the blocks, if there are several, and the axis that is then cut into runs."""
    axis, blocks = lies.axis, lies.partition.blocks
    if blocks == 1:
        return shape, axis
    return (*shape[:axis], blocks, shape[axis] // blocks, *shape[axis + 1 :]), axis + 1
