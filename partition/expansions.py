"""Nodes that become several kinds of node when their operands are split."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from sparcel.graph.ir import Node, Value
from sparcel.graph.ops.movement import along, bounds_along
from sparcel.graph.ops.update import operands
from sparcel.partition.distribution import Distribution, Lane, Split
from sparcel.partition.emitter import Emitter
from sparcel.partition.propagation import Signature


def _lookup(emitter: Emitter, node: Node, signature: Signature, copied: bool) -> None:
    """Ids go to the shards that own them, and the rows come back."""
    (table, ids), (by_rows, asked) = node.inputs, signature.inputs
    assert by_rows
    shards = list(zip(by_rows.lanes.all, emitter.pieces(table, by_rows), strict=True))
    askers: list[tuple[Lane | None, Value]] = (
        list(zip(asked.lanes.all, emitter.pieces(ids, asked), strict=True)) if asked else [(None, emitter.once(ids))]
    )
    routes = [emitter.add(node, [mine], lane, "Route", {"shards": len(shards)}, "route") for lane, mine in askers]
    replies: list[list[Value]] = [[] for _ in routes]
    waves: dict[int, list[int]] = {}
    for k, (lane, _) in enumerate(askers):
        waves.setdefault(lane.wave if lane else 0, []).append(k)
    for wave in waves.values():
        for port, (shard_lane, shard) in enumerate(shards, 1):
            wanted = [routes[k].outputs[port] for k in wave]
            served = emitter.add(node, [shard, *wanted], shard_lane, "Serve", {}, "serve", pinned=False)
            for k, rows in zip(wave, served.outputs, strict=True):
                replies[k].append(rows)
    found = []
    for (lane, _), route, mine in zip(askers, routes, replies, strict=True):
        found.append(emitter.add(node, [route.outputs[0], *mine], lane, "Stitch", {}).outputs[0])
        emitter.tie(found[-1].node, route)
    if asked:
        emitter.set_pieces(node.outputs[0], asked, found)
    else:
        emitter.set_once(node.outputs[0], found[0])


def _dealt(
    emitter: Emitter, node: Node, pairs: Sequence[Value], lying: Sequence[Distribution], shards: int
) -> list[list[Value]]:
    """For each shard, a flat (ids, rows) pair from each lane that holds some. A whole pair enters once."""
    held: dict[Lane | None, list[Value]] = {}
    for value, lies in zip(pairs, lying, strict=True):
        if lies:
            for lane, piece in zip(lies.lanes.all, emitter.pieces(value, lies), strict=True):
                held.setdefault(lane, []).append(piece)
        else:
            held.setdefault(None, []).append(emitter.once(value))
    if shards == 1 and list(held) == [None] and all(len(ids.shape) == 1 for ids in held[None][0::2]):
        return [held[None]]
    # Merging all micro-batches' ids at once would take the memory that they are there to save.
    attrs = {"shards": shards} | ({"early": True} if any(lane and lane.wave for lane in held) else {})
    deals = [emitter.add(node, mine, lane, "Deal", attrs, "deal", False) for lane, mine in held.items()]
    return [[part for deal in deals for part in deal.outputs[2 * k : 2 * k + 2]] for k in range(shards)]


def _apply(emitter: Emitter, node: Node, signature: Signature, copied: bool) -> None:
    tables, _, pairs = operands(node.inputs, node.attrs["rule"])
    lanes, made = _lanes(emitter, signature, copied), []
    merges = emitter.merges.pop((node.region, node.device, tuple(pairs), lanes), ())
    gradients = [merge.outputs for merge in merges] or _arriving(emitter, node, pairs, signature, lanes)
    for k, (lane, gradient) in enumerate(zip(lanes, gradients, strict=True)):
        own = emitter.inputs(node, signature.inputs[: -len(pairs)], lane, k)
        made.append(emitter.add(node, [*own, *gradient], lane))
        emitter.tables.add(made[-1])
        held = [table.node for table in own[: len(tables)] if table.node in emitter.tables or len(lanes) == 1]
        for other in (*held, *merges[k : k + 1]):
            emitter.tie(made[-1], other)
    emitter.set_results(node, signature.outputs, made, copied)


def _merge(emitter: Emitter, node: Node, signature: Signature, copied: bool) -> None:
    """Each shard merges the ids that fall to it. They stay the shard's own, since only its update may read them."""
    lanes = _lanes(emitter, signature, copied)
    gradients = _arriving(emitter, node, node.inputs, signature, lanes)
    made = [emitter.add(node, pairs, lane) for lane, pairs in zip(lanes, gradients, strict=True)]
    emitter.merges[node.region, node.device, node.inputs, lanes] = made
    emitter.set_results(node, signature.outputs, made, copied)


def _lanes(emitter: Emitter, signature: Signature, copied: bool) -> tuple[Lane | None, ...]:
    """Those of a table's shards, or of its copies."""
    return signature.lanes.all if signature.lanes else emitter.grid.replicas.all if copied else (None,)


def _arriving(
    emitter: Emitter, node: Node, pairs: Sequence[Value], signature: Signature, lanes: Sequence[Lane | None]
) -> Sequence[Sequence[Value]]:
    """For each lane, the pairs of the rows that it holds."""
    dealt = _dealt(emitter, node, pairs, signature.inputs[-len(pairs) :], len(lanes) if signature.lanes else 1)
    return dealt if signature.lanes else dealt * len(lanes)


def _scatter(emitter: Emitter, node: Node, signature: Signature, copied: bool) -> None:
    """A table's dense gradient is made shard by shard."""
    lanes, made = emitter.grid.shards.all, []
    for k, pairs in enumerate(_dealt(emitter, node, node.inputs[1:], signature.inputs[1:], len(lanes))):
        ids = emitter.helper(node, "ids", "Concat", pairs[0::2], lanes[k], axis=0)
        rows = emitter.helper(node, "rows", "Concat", pairs[1::2], lanes[k], axis=0)
        like = emitter.inputs(node, signature.inputs[:1], lanes[k], k)
        made.append(emitter.add(node, [*like, ids, rows], lanes[k]).outputs[0])
    emitter.set_pieces(node.outputs[0], signature.outputs[0], made)


def _paste(emitter: Emitter, node: Node, signature: Signature, copied: bool) -> None:
    """Each piece takes the part of a whole value that falls in it."""
    (x, into), lies, made = node.inputs, signature.inputs[1], []
    assert isinstance(lies, Split) and lies.partition.ranges
    written, ranges = bounds_along(node, lies.axis), [*node.attrs["ranges"]]
    for lane, piece, held in zip(lies.lanes.all, emitter.pieces(into, lies), lies.partition.ranges, strict=True):
        common = _common(written, held)
        taken, ranges[lies.axis] = along(lies.axis, len(ranges), *_bounds(common, written)), _bounds(common, held)
        part = emitter.helper(node, "part", "Slice", [emitter.copy(x, lane.replica)], lane, ranges=taken)
        made.append(emitter.add(node, [part, piece], lane, attrs={**node.attrs, "ranges": tuple(ranges)}).outputs[0])
    emitter.set_pieces(node.outputs[0], lies, made)


def _common(written: range, held: range) -> range:
    rising = written if written.step > 0 else written[::-1]
    near = rising[bisect_left(rising, held.start) : bisect_left(rising, held.stop)]
    first = next((k for k, position in enumerate(near[: held.step]) if position in held), len(near))
    return near[first :: held.step // math.gcd(held.step, near.step)]


def _bounds(some: range, among: range) -> tuple[int, int | None, int]:
    """Of the slice that takes `some` from `among`."""
    start, step = among.index(some[0]) if some else 0, some.step // among.step if some else 1
    stop = start + step * len(some)
    return start, stop if stop >= 0 else None, step


def _top_k(emitter: Emitter, node: Node, signature: Signature, copied: bool) -> None:
    """The best of each piece, then the best of those, taken in the order of their positions so that ties hold."""
    lies, k = signature.inputs[0], node.attrs["k"]
    assert isinstance(lies, Split) and lies.partition.ranges
    last = lies.axis

    def step(op: str, inputs: Sequence[Value], lane: Lane | None = None, **attrs: object) -> Value:
        return emitter.add(node, inputs, lane, op, attrs, op.lower()).outputs[0]

    def number(n: int) -> Value:
        return emitter.helper(node, "number", "Const", (), None, value=np.array(n), shape=())

    scores, positions = [], []
    for lane, piece, part in zip(
        lies.lanes.all, emitter.pieces(node.inputs[0], lies), lies.partition.ranges, strict=True
    ):
        best = step("TopK", [piece], lane, k=min(k, len(part)))
        scores.append(step("Gather", [piece, best], lane, batch=last))
        positions.append(step("Add", [step("Mul", [best, number(part.step)], lane), number(part.start)], lane))
    score, position = step("Concat", scores, axis=last), step("Concat", positions, axis=last)
    order = step("ArgSort", [position])
    best = step("TopK", [step("Gather", [score, order], batch=last)], k=k)
    emitter.set_once(node.outputs[0], step("Gather", [step("Gather", [position, order], batch=last), best], batch=last))


EXPANSIONS: dict[str, Callable[[Emitter, Node, Signature, bool], None]] = {
    "lookup": _lookup,
    "apply": _apply,
    "merge": _merge,
    "scatter": _scatter,
    "paste": _paste,
    "top_k": _top_k,
}
