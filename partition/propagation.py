"""Decide how each node runs: whole, or on pieces cut along one of its axis labels. No graph is built here."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeGuard

from sparcel.graph.feeds import batch_size
from sparcel.graph.ir import Graph, Node, Value, results
from sparcel.graph.ops.lookup import SEGMENTS
from sparcel.graph.ops.movement import bounds_along
from sparcel.graph.ops.update import merged_for, operands
from sparcel.graph.registry import OPS, Axes
from sparcel.graph.types import size_of
from sparcel.partition.distribution import CYCLIC, WHOLE, Distribution, Lane, Lanes, Partial, Partition, Split
from sparcel.partition.strategy import Candidate

_FEWEST_ENTRIES = 4096
_TABLE_WEIGHT = 1e6  # a table by rows may be larger than any device, so anything else is gathered first


@dataclass(frozen=True)
class Signature:
    """How a node wants its inputs, and how its outputs then lie."""

    inputs: Sequence[Distribution]
    outputs: Sequence[Distribution]
    lanes: Lanes | None = None  # None: it runs whole
    localized: tuple[int, Partition] | None = None  # this input's ids point into an axis split so
    expansion: str | None = None  # it becomes several nodes, as `expansions` says
    fallback: bool = False  # split inputs were joined because no rule applies
    joined: bool = False  # the pieces that it makes are joined, and so are whole to its users

    @property
    def results(self) -> Sequence[Distribution]:
        return [WHOLE] * len(self.outputs) if self.joined else self.outputs


@dataclass(frozen=True)
class Grid:
    """The lanes of a candidate."""

    candidate: Candidate
    batch: int | None
    entries: int  # a guess at any size that depends on data, only to compare the costs of conversions

    def _replica_lanes(self, count: int) -> Lanes:
        replicas, devices = self.candidate.replicas, self.candidate.devices
        owned = [tuple(range(r, devices, replicas)) for r in range(replicas)]
        return Lanes(
            tuple(Lane(f"replica_{p}", owned[p % replicas], p % replicas, p // replicas) for p in range(count))
        )

    @cached_property
    def pieces(self) -> Lanes:
        return self._replica_lanes(self.candidate.pieces)

    @cached_property
    def replicas(self) -> Lanes:
        return self._replica_lanes(self.candidate.replicas)

    @cached_property
    def shards(self) -> Lanes:
        return Lanes(
            tuple(Lane(f"shard_{d}", (d,), d % self.candidate.replicas) for d in range(self.candidate.devices))
        )

    @cached_property
    def examples(self) -> Split | None:
        return Split(0, Partition.runs(self.pieces, self.batch)) if self.batch and self.candidate.pieces > 1 else None


def grid_for(graph: Graph, candidate: Candidate) -> Grid:
    ids = (x.node.attrs.get("expected", size_of(x.shape) or 0) for x in graph.inputs if x.dtype.kind in "iu")
    return Grid(candidate, batch_size(graph), max([_FEWEST_ENTRIES, *ids]))


def propagate(graph: Graph, grid: Grid) -> dict[Node, Signature]:
    """What a loop carries starts as its first value lies, and then takes on how the body leaves it."""
    users = Counter([*results(graph), *(value for node in graph.nodes for value in node.inputs)])
    ends = [node for node in graph.nodes if node.op == "Leave"]
    users.subtract(node.inputs[0] for node in ends)
    carried: dict[Node, Distribution] = {}
    updates = merged_for(graph)
    while True:
        lying: dict[Value, Distribution] = {}
        signatures: dict[Node, Signature] = {}
        for node in graph.nodes:
            have = [lying[value] for value in node.inputs]
            if node.op == "Carry":
                lies = carried.get(node) or _fixed_split(node.outputs[0], have[0])
                signature: Signature | None = Signature([lies], [lies], lies.lanes if lies else None)
            elif node.op == "MergeRows" and users[node.outputs[0]]:  # shards would each count these ids their own way
                signature = None
            elif node in updates:
                signature = _merging(node, have, grid, by_rows=bool(_variable(updates[node].inputs[0].node, (), grid)))
            else:
                signature = SPECIAL[node.op](node, have, grid) if node.op in SPECIAL else None
            signatures[node] = signature or _passing_partials(node, have, users) or by_labels(node, have, grid)
            lying.update(zip(node.outputs, signatures[node].results, strict=True))
            if not signatures[node].lanes and _pools_for_each_example(node, grid):  # its readers take their pieces
                lying[node.outputs[0]] = grid.examples
        whole_ones = [end.inputs[:2] for end in ends if not lying[end.inputs[0]]]
        changes = {old.node: found for old, new in whole_ones if (found := _left_as(old, new, lying, users))}
        if changes.keys() <= carried.keys():
            return signatures
        carried = changes | carried


def _pools_for_each_example(node: Node, grid: Grid) -> bool:
    if node.op not in ("Scatter", *SEGMENTS) or node.region:
        return False
    (rows,) = node.outputs
    return len(rows.shape) > 1 and rows.shape[0] == grid.batch and rows.dtype.kind == "f"


def _left_as(
    carry: Value, following: Value, lying: Mapping[Value, Distribution], users: Counter[Value]
) -> Distribution:
    """A sum over rounds of partial sums stays partial, and is reduced once, after the loop."""
    node = following.node
    if node.op == "Add" and node.inputs[0] is carry and users[carry] == users[following] == users[node.inputs[1]] == 1:
        added = lying[node.inputs[1]]
        if isinstance(added, Partial) and added.reducer == "Add" and None not in carry.shape:
            return added
    return _fixed_split(carry, lying[following])


def _fixed_split(value: Value, given: Distribution) -> Split | None:
    fixed = isinstance(given, Split) and given.partition.ranges is not None and value.shape[given.axis] is not None
    return given if fixed and isinstance(given, Split) else WHOLE


def _leave(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature:
    return Signature([have[0], have[0], WHOLE, WHOLE], have[:1], have[0].lanes if have[0] else None)


def whole(node: Node, fallback: bool = False) -> Signature:
    return Signature([WHOLE] * len(node.inputs), [WHOLE] * len(node.outputs), fallback=fallback)


def by_labels(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature:
    """The signature, among those that keep some input's split, that moves the least data."""
    op = OPS[node.op]
    splits = [(k, given) for k, given in enumerate(have) if isinstance(given, Split)]
    if not splits or op.axes is None:
        return whole(node, fallback=bool(splits))
    axes = op.axes(*node.inputs, **node.attrs)
    found = [_along(node, axes, k, given, have) for k, given in splits]
    fallback = whole(node, any(k not in op.shape_only for k, _ in splits))
    # A lookup in pieces gives every row once for each piece, which may be far more than to join them.
    if any(signature and signature.localized for signature in found) and node.op == "Gather":
        found.insert(0, whole(node))
    return min(filter(None, found), key=lambda signature: _moved(node, have, signature, grid), default=fallback)


def _along(node: Node, axes: Axes, k: int, given: Split, have: Sequence[Distribution]) -> Signature | None:
    label = axes.inputs[k][given.axis]
    if label is None:
        return None
    partition, size = given.partition, node.inputs[k].shape[given.axis]
    runs = None
    if axes.counts is not None and label == 0:  # runs follow the examples that count them
        counted = have[axes.counts]
        if not isinstance(counted, Split) or counted.partition.key == CYCLIC or counted.partition.blocks > 1:
            return None
        partition, size = counted.partition, node.inputs[axes.counts].shape[0]
        runs = runs_counted_by(node.inputs[axes.counts].node, counted)

    def lie(value: Value, labels: Sequence[Hashable], otherwise: Distribution) -> Distribution | bool:
        if label not in labels:
            return otherwise
        axis = list(labels).index(label)
        if runs and value in _run_values(node):  # if it has a fixed size, no cut of it follows the runs
            return runs if value.shape[axis] is None else False
        cut = partition.resized(size, value.shape[axis])
        return Split(axis, cut) if cut else False

    partial = Partial(partition.lanes, axes.reducer)
    inputs = [lie(value, labels, WHOLE) for value, labels in zip(node.inputs, axes.inputs, strict=True)]
    outputs = [lie(value, labels, partial) for value, labels in zip(node.outputs, axes.outputs, strict=True)]
    localized = (axes.ids[0], partition) if axes.ids and axes.ids[1] == label else None
    if False in inputs or False in outputs or (localized and (partition.ranges is None or partition.blocks > 1)):
        return None
    signature = Signature(inputs, outputs, partition.lanes, localized)  # type: ignore[arg-type]
    return signature if all(map(reachable, have, signature.inputs)) else None


def _run_values(node: Node) -> Sequence[Value]:
    """The value whose leading axis is the runs."""
    return node.outputs if node.op == "Repeat" else node.inputs[:1]


def runs_counted_by(counts: Node, examples: Split) -> Split:
    return Split(0, Partition(examples.lanes, key=counts.name))


def reachable(have: Distribution, want: Distribution) -> bool:
    """Only a value that already lies so can be had in pieces whose sizes depend on data."""
    return have == want or not isinstance(want, Split) or want.partition.ranges is not None


def _moved(node: Node, have: Sequence[Distribution], signature: Signature, grid: Grid) -> float:
    def size(value: Value) -> float:
        return math.prod(grid.entries if n is None else n for n in value.shape) * value.dtype.itemsize

    cost = sum(
        size(value) for value, lies in zip(node.outputs, signature.outputs, strict=True) if isinstance(lies, Partial)
    )
    for k, (value, given, wanted) in enumerate(zip(node.inputs, have, signature.inputs, strict=True)):
        if isinstance(given, Split) and given != wanted:
            # What only gives a shape costs nothing to move, but a table's shape still says how to cut.
            table = given.partition.key == CYCLIC
            cost += size(value) * (_TABLE_WEIGHT if table else k not in OPS[node.op].shape_only)
    return cost


def _passing_partials(node: Node, have: Sequence[Distribution], users: Counter[Value]) -> Signature | None:
    """Sums of partial sums are reduced once. One that has other users is reduced for them anyway."""
    first = have[0] if have else None
    if not OPS[node.op].linear or not isinstance(first, Partial) or first.reducer != "Add":
        return None
    if any(given != first or users[value] > 1 for given, value in zip(have, node.inputs, strict=True)):
        return None
    return Signature(have, [first] * len(node.outputs), first.lanes)


def _starting(split: Split | None) -> Signature | None:
    return Signature([], [split], split.lanes) if split else None


def _input(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature | None:
    if grid.examples and "lengths" in node.attrs and node.attrs["examples"] == grid.batch:
        return _starting(Split(0, Partition(grid.pieces, key=node.attrs["lengths"])))
    return _starting(grid.examples if node.outputs[0].shape[:1] == (grid.batch,) else None)


def _variable(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature | None:
    if grid.candidate.layouts[node.name] != "rows":
        return None
    return _starting(Split(0, Partition.cyclic(grid.shards, node.outputs[0].shape[0])))


def by_rows(given: Distribution) -> bool:
    """Whether shard `k` holds row `k`, which a slice of a table's rows may not."""
    if not isinstance(given, Split) or given.axis or given.partition.key != CYCLIC:
        return False
    return all(part.start == k for k, part in enumerate(given.partition.ranges or ()))


def _split_or_whole(given: Distribution) -> Split | None:
    return given if isinstance(given, Split) else WHOLE


def _gather(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature | None:
    if node.attrs.get("batch") or not by_rows(have[0]):
        return None
    ids = _split_or_whole(have[1])
    return Signature([have[0], ids], [ids], ids.lanes if ids else None, expansion="lookup")


def _pairs(pairs: Sequence[Value], have: Sequence[Distribution]) -> list[Distribution]:
    """Each (ids, rows) pair as its ids lie, or else as its rows do, or whole."""
    wanted: list[Distribution] = []
    for ids, both in zip(pairs[0::2], zip(have[0::2], have[1::2], strict=True), strict=True):
        usable = (s for s in both if isinstance(s, Split) and s.axis < len(ids.shape))
        wanted += [next((s for s in usable if all(reachable(given, s) for given in both)), WHOLE)] * 2
    return wanted


def _sparse_apply(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature:
    tables, others, pairs = operands(node.inputs, node.attrs["rule"])
    rows = next((given for given in have[: len(tables)] if by_rows(given)), WHOLE)
    inputs = [*[rows] * len(tables), *[WHOLE] * len(others), *_pairs(pairs, have[-len(pairs) :])]
    return Signature(inputs, [rows] * len(tables), rows.lanes if rows else None, expansion="apply")


def _merge_rows(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature | None:
    is_spread = not node.attrs.get("ordered", True) and any(_pairs(node.inputs, have))
    return _merging(node, have, grid, by_rows=True) if is_spread else None


def _merging(node: Node, have: Sequence[Distribution], grid: Grid, by_rows: bool) -> Signature:
    merged = Split(0, Partition(grid.shards, key=node.name)) if by_rows else WHOLE
    return Signature(_pairs(node.inputs, have), [merged] * 2, grid.shards if by_rows else None, expansion="merge")


def _scatter(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature | None:
    if node.attrs.get("batch") or not by_rows(have[0]):
        return None
    return Signature([have[0], *_pairs(node.inputs[1:], have[1:])], have[:1], grid.shards, expansion="scatter")


def _top_k(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature | None:
    given = have[0]
    if isinstance(given, Split) and given.axis == len(node.inputs[0].shape) - 1 and given.partition.ranges:
        return replace(whole(node), inputs=have, expansion="top_k") if given.partition.blocks == 1 else None
    return None


def _regular(given: Distribution) -> TypeGuard[Split]:
    return isinstance(given, Split) and given.partition.is_regular


def _concat(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature | None:
    """Batches that are joined along their split axis become its blocks."""
    splits = [given for given in have if isinstance(given, Split)]
    first = next((given for given in splits if given.axis == node.attrs["axis"]), None)
    if first is None or not all(map(_regular, splits)):
        return None
    sizes, block = [value.shape[first.axis] for value in (*node.inputs, *node.outputs)], first.partition.block_size
    if not all(sizes) or any(size % block for size in sizes) or None in node.outputs[0].shape:
        return None
    *inputs, output = (Split(first.axis, replace(first.partition, blocks=size // block)) for size in sizes)
    return Signature(inputs, [output], first.lanes)


def _reshape(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature | None:
    """The axes outside a split one become its blocks when they merge with it, as in (time, batch) to (time * batch)."""
    given, old, new = have[0], node.inputs[0].shape, node.outputs[0].shape
    if None in new and isinstance(given, Split) and not all(given.partition.ranges or ()):
        return whole(node, fallback=True)  # an empty piece cannot tell the size that depends on data
    if not _regular(given) or not all(old):
        return None
    outside = math.prod(old[: given.axis]) * given.partition.blocks
    axis = next((k for k in range(len(new)) if math.prod(new[: k + 1]) > outside), None)
    if axis is None or outside % math.prod(new[:axis]) or math.prod(new[: axis + 1]) % outside:
        return None
    blocks = outside // math.prod(new[:axis])
    cut = replace(given.partition, blocks=1).resized(given.partition.block_size, new[axis] // blocks)
    return Signature(have, [Split(axis, replace(cut, blocks=blocks))], given.lanes) if cut else None


def _slice(node: Node, have: Sequence[Distribution], grid: Grid) -> Signature | None:
    """A slice along the split axis, read or filled. The smaller part of a table is handled as any other array is."""
    given = have[-1]
    if not isinstance(given, Split) or given.partition.ranges is None or not node.attrs["ranges"][given.axis]:
        return None
    taken = bounds_along(node, given.axis)
    cut = given.partition.sliced(taken.start, taken.stop) if taken.step == 1 else None
    if cut is None:
        by_piece = node.op == "Paste" and given.partition.blocks == 1
        return Signature([WHOLE, given], [given], given.lanes, expansion="paste") if by_piece else None
    if node.op != "Slice":
        return Signature([Split(given.axis, cut), given], [given], given.lanes)
    small = cut.key == CYCLIC and 2 * len(taken) <= given.partition.block_size
    return Signature(have, [Split(given.axis, cut)], given.lanes, joined=small)


# Ops whose rule is more than axis labels. None leaves a node to the labels after all.
SPECIAL: dict[str, Callable[[Node, Sequence[Distribution], Grid], Signature | None]] = {
    "Input": _input,
    "Iota": _input,
    "Variable": _variable,
    "Gather": _gather,
    "Scatter": _scatter,
    "SparseApply": _sparse_apply,
    "MergeRows": _merge_rows,
    "TopK": _top_k,
    "Concat": _concat,
    "Reshape": _reshape,
    **dict.fromkeys(("Slice", "Unslice", "Paste"), _slice),
    "Leave": _leave,
}
