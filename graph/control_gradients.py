"""The gradients of If and While. Each computes its body again, so a loop keeps only what it carried in each round."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sparcel.graph.bodies import Loop, branch, inner, replay, returned
from sparcel.graph.gradients import backpropagate, varying_with
from sparcel.graph.ir import Graph, Value
from sparcel.graph.ops.lookup import run_positions
from sparcel.graph.recorder import recording, refuse
from sparcel.graph.sparse import dense, from_flat_pairs
from sparcel.graph.tracer import Tracer, bind, current, lift, traced
from sparcel.graph.types import INDEX, Array


def _pull_through(
    body: Graph, arguments: Mapping[Value, Array], seeds: Sequence[tuple[Value, Array]], wanted: Sequence[Value]
) -> list[Any]:
    """The cotangents of some of a body's inputs, from those of some of its values."""
    first = len(current().graph.nodes)
    marked = {value: bind("Identity", traced(lift(arguments[value]))) for value in wanted}
    ys = replay(body, {**arguments, **marked}, [value for value, _ in seeds])
    pairs = [(y.value, g) for y, (_, g) in zip(ys, seeds, strict=True)]
    return backpropagate(current().graph.nodes[first:], pairs, [x.value for x in marked.values()])


def if_gradient(
    gs: list[Any], ys: Any, xs: list[Tracer], wanted: list[bool], *, then_branch: Graph, else_branch: Graph
) -> list[Any]:
    positions = [k for k, want in enumerate(wanted) if want]
    recorders, found = [inner(), inner()], []
    for recorder, body in zip(recorders, (then_branch, else_branch), strict=True):
        with recording(recorder):
            seeds = [(y, g) for y, g in zip(returned(body), gs, strict=True) if g is not None]
            arguments = dict(zip(body.inputs, xs[1:], strict=True))
            found.append(
                dict(
                    zip(
                        positions,
                        _pull_through(body, arguments, seeds, [body.inputs[k - 1] for k in positions]),
                        strict=True,
                    )
                )
            )
    positions = [k for k in positions if any(side[k] is not None for side in found)]
    results = []
    for recorder, side in zip(recorders, found, strict=True):
        with recording(recorder):
            results.append([_nothing(xs[k]) if side[k] is None else side[k] for k in positions])
    cotangents = dict(zip(positions, branch(xs[0], recorders, results, [xs[k] for k in positions]), strict=True))
    return [cotangents.get(k) for k in range(len(xs))]


def _nothing(x: Tracer) -> Any:
    return from_flat_pairs([], x) if x.ndim and None not in x.dims else np.zeros_like(x)


def while_gradient(
    gs: list[Any], ys: Any, xs: list[Tracer], wanted: list[bool], *, cond: Graph, body: Graph
) -> list[Any]:
    """Run the loop again, keeping what it carries; then go back through the rounds."""
    inputs, nexts = body.inputs, returned(body)
    collected = {k: rows for k in range(len(nexts)) if (rows := _collected(k, xs[k], cond, body))}
    changing = [k for k, value in enumerate(nexts) if value is not inputs[k] and k not in collected]
    fixed = {k: xs[k] for k in range(len(xs)) if k not in changing and k not in collected}
    ends = {k: collected.get(k) or nexts[k] for k in (*changing, *collected)}
    active = _on_a_path(
        body, changing, ends, [k for k, want in enumerate(wanted) if want], [k for k in ends if gs[k] is not None]
    )
    rounds, history = _rerun(xs, fixed, changing, cond, body)

    loop = Loop()
    counter = loop.carry(rounds)
    carried = {k: loop.carry(np.zeros_like(ys[k]) if gs[k] is None else gs[k]) for k in changing if k in active}
    summed = [k for k in fixed if k in active]
    with recording(loop.recorder):
        loop[counter] = round_ = loop[counter] - 1
        arguments = fixed | {k: _recalled(round_, *kept) for k, kept in history.items()}
        seeds = [(nexts[k], loop[number]) for k, number in carried.items()]
        seeds += [(rows, _share(gs[k], round_, rows)) for k, rows in collected.items() if gs[k] is not None]
        found = _pull_through(
            body, {inputs[k]: x for k, x in arguments.items()}, seeds, [inputs[k] for k in (*carried, *summed)]
        )
        for (k, number), g in zip(carried.items(), found, strict=False):
            loop[number] = np.zeros_like(arguments[k]) if g is None else dense(g)
        totals = {k: loop.add_up(g, xs[k]) for k, g in zip(summed, found[len(carried) :], strict=True) if g is not None}
    lasts = loop.close(lambda values: values[counter] > 0)

    cotangents = {k: lasts[number] for k, number in carried.items()} | {k: find(lasts) for k, find in totals.items()}
    for k in fixed.keys() & range(len(gs)):
        if gs[k] is not None:
            cotangents[k] = cotangents[k] + gs[k] if k in cotangents else gs[k]
    return [cotangents.get(k) for k in range(len(xs))]


def _collected(k: int, first: Tracer, cond: Graph, body: Graph) -> Value | None:
    """The rows that each round appends to carried value `k`, if it starts empty and nothing else reads it."""
    node, stack = returned(body)[k].node, body.inputs[k]
    readers = [n for graph in (cond, body) for n in graph.nodes if {stack, cond.inputs[k], *node.outputs} & {*n.inputs}]
    alone = node.op == "Append" and node.inputs[0] is stack and len(readers) == 2  # the Append and its _Retval
    return node.inputs[1] if alone and first.dims[0] == 0 else None


def _share(g: Array, round_: Array, rows: Value) -> Array:
    if rows.shape[0] is None:
        raise refuse("this derivative would pass through the sparse gradient of a loop nested in a loop or a branch")
    if rows.shape[0] == 1:
        return bind("Gather", g, round_)[None]
    return bind("Gather", g, round_ * rows.shape[0] + np.arange(rows.shape[0]))


def _on_a_path(
    body: Graph, changing: Sequence[int], ends: Mapping[int, Value], starts: Sequence[int], seeded: Sequence[int]
) -> set[int]:
    """The inputs that lie, over some rounds, between a wanted input and a seeded output.

    Any other would only carry zeros, and zero times an infinite slope is NaN.
    """
    floats = [k for k, value in enumerate(body.inputs) if value.dtype.kind == "f" and (k in changing or k in starts)]
    varying = {k: varying_with(body.nodes, [body.inputs[k]]) for k in floats}
    feeds = {k: {j for j, value in ends.items() if value in varying[k]} for k in floats}
    after = _closure(starts, lambda k: feeds.get(k, set()))
    return after & _closure(seeded, lambda j: {k for k in floats if j in feeds[k]})


def _closure(start: Sequence[int], following: Callable[[int], set[int]]) -> set[int]:
    found, new = set(start), list(start)
    while new:
        more = following(new.pop()) - found
        found |= more
        new += more
    return found


def _rerun(
    xs: Sequence[Tracer], fixed: Mapping[int, Tracer], changing: Sequence[int], cond: Graph, body: Graph
) -> tuple[Tracer, dict[int, list[Tracer]]]:
    """The number of rounds, and what is `_kept` of each changing value at the start of every round."""
    loop = Loop()
    counter, numbers = loop.carry(np.zeros((), INDEX)), {k: loop.carry(xs[k], body.inputs[k].shape) for k in changing}

    def arguments(graph: Graph, values: Any) -> dict[Value, Array]:
        return {graph.inputs[k]: x for k, x in ({**fixed} | {k: values[n] for k, n in numbers.items()}).items()}

    with recording(loop.recorder):
        stacks = {k: _kept(loop, loop[number]) for k, number in numbers.items()}
        nexts = replay(body, arguments(body, loop), [returned(body)[k] for k in changing])
        for number, following in zip([counter, *numbers.values()], [loop[counter] + 1, *nexts], strict=True):
            loop[number] = following
    lasts = loop.close(lambda values: replay(cond, arguments(cond, values), returned(cond))[0])
    return lasts[counter], {k: [lasts[number] for number in kept] for k, kept in stacks.items()}


def _kept(loop: Loop, x: Tracer) -> list[int]:
    """A stack of every round's `x`. If its length depends on data, its rows end to end, and each start and length."""
    if x.dims[:1] != (None,):
        return [loop.collect(x[None])]
    rows = loop.collect(x)
    return [rows, loop.collect(np.stack([loop[rows].shape[0], x.shape[0]])[None])]


def _recalled(round_: Array, stack: Tracer, runs: Tracer | None = None) -> Array:
    if runs is None:
        return bind("Gather", stack, round_)
    run = bind("Gather", runs, round_)
    return bind("Gather", stack, run_positions(run[:1], run[1:]))
