"""`cond`, `while_loop` and `scan`. Outside a trace they are Python's `if`, `while` and `for`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sparcel.graph import tree
from sparcel.graph.bodies import Loop, branch, inner
from sparcel.graph.origins import as_requested
from sparcel.graph.ragged import Ragged
from sparcel.graph.recorder import active, recording, refuse
from sparcel.graph.sparse import SparseRows, dense
from sparcel.graph.tracer import Tracer, asarray, bind, current, dims, lift, operand, traced
from sparcel.graph.types import INDEX, Array, Type

_NUMBERS = (bool, int, float)


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """`true_fn(*operands)` if `pred`, else `false_fn(*operands)`. Only the branch that is taken runs."""
    pred = _predicate(pred)
    if not isinstance(pred, Tracer):
        return (true_fn if pred else false_fn)(*operands)
    recorders, results = [inner(), inner()], []
    for recorder, fn in zip(recorders, (true_fn, false_fn), strict=True):
        with recording(recorder):
            results.append(fn(*tree.map_leaves(_own, operands)))
    first, second = (tree.flatten(result) for result in results)
    first, second = _giving_way(first, second), _giving_way(second, first)
    shown = [_described(result, leaves) for result, leaves in zip(results, (first, second), strict=True)]
    if shown[0] != shown[1]:
        raise refuse(f"the branches must give the same types: the true one gives {shown[0]}, the false one {shown[1]}")
    likes = [
        np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, SparseRows) else x for x in first.values()
    ]
    made = branch(pred, recorders, [list(first.values()), [second[path] for path in first]], likes)
    return tree.unflatten(results[0], dict(zip(first, made, strict=True)))


def while_loop(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Any) -> Any:
    """Replace `init`, a tree of arrays of fixed types, by `body_fn` of it for as long as `cond_fn` of it holds."""
    if active() is None:
        while _predicate(cond_fn(init)):
            init = body_fn(init)
        return init
    return _loop(lambda round_, carried: cond_fn(carried), lambda round_, carried: (body_fn(carried), None), init)[0]


def scan(
    fn: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> Any:
    """`carry, y = fn(carry, x)` for each `x` along the first axis of `xs`. Gives the last carry and all the `y`s."""
    if isinstance(length, Tracer) or (length is not None and (length < 0 or length % 1)):
        raise refuse("scan's length is a fixed whole number that is not negative; while_loop can depend on data")
    xs = tree.map_leaves(operand, xs)
    sizes = {path: dims(x)[:1] for path, x in tree.flatten(xs).items()} | (
        {} if length is None else {"length": (length,)}
    )
    if len(set(sizes.values())) != 1 or () in sizes.values():
        raise refuse(f"scan needs arrays with one leading size, or a length; it got {sizes}")
    (fixed,) = next(iter(sizes.values()))
    count = _shared_length(*tree.flatten(xs).values()) if fixed is None else fixed

    def step(round_: Array, carried: Any) -> tuple[Any, Any]:
        position = count - 1 - round_ if reverse and fixed != 0 else round_
        result = fn(carried, tree.map_leaves(lambda x: bind("Gather", x, position)[()].copy(), xs))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise refuse("scan's function must return a pair: the new carry, and this round's output or None")
        return result[0], result[1]

    if active() is None:
        last, ys = _plain_scan(step, init, count)
    else:
        last, ys = _loop(lambda round_, carried: round_ < count, step, init)
        ys = tree.map_leaves(lambda y: bind("Retype", y, shape=(fixed, *y.dims[1:])), ys)
    return last, tree.map_leaves(lambda y: y[::-1], ys) if reverse else ys


def _shared_length(first: Tracer, *others: Tracer) -> Array:
    for other in others:
        first = as_requested(first, other.shape[:1], "scan needs arrays with one leading size")
    return first.shape[0]


def _plain_scan(step: Callable[..., Any], carried: Any, count: int) -> tuple[Any, Any]:
    ys = []
    for round_ in range(count):
        carried, y = step(np.int64(round_), carried)
        ys.append(tree.map_leaves(np.array, y))  # the next round may write to it
    if not ys:  # one round on zeros, only to learn the outputs' types
        with np.errstate(all="ignore"):
            _, y = step(np.int64(-1), tree.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, carried))
        return carried, tree.map_leaves(lambda leaf: np.asarray(leaf)[None][:0], y)
    parts = [tree.flatten(y) for y in ys]
    return carried, tree.map_paths(lambda path, _: np.stack([part[path] for part in parts]), ys[0])


def _loop(test: Callable[..., Any], step: Callable[..., Any], init: Any) -> tuple[Any, Any]:
    """The last carried tree and the stacked outputs, for functions of the round's number and the carried tree."""
    given = tree.flatten(init)
    if any(isinstance(leaf, Ragged) for leaf in given.values()):
        raise refuse("a loop cannot carry a Ragged; carry its values, and use its lengths from outside")
    firsts = {path: operand(dense(leaf)) for path, leaf in given.items()}
    draws = current().root.draws
    while True:
        loop, current().root.draws = Loop(), draws
        counter, numbers = loop.carry(np.zeros((), INDEX)), {path: loop.carry(first) for path, first in firsts.items()}
        with recording(loop.recorder):
            loop.recorder.iteration = loop[counter].value
            carried, ys = step(loop[counter], tree.unflatten(init, {path: loop[k] for path, k in numbers.items()}))
            nexts = _giving_way(tree.map_leaves(dense, tree.flatten(carried)), firsts)
        # A Python number as a first value takes the dtype that the body makes of it.
        loose = [path for path in given if type(given[path]) in _NUMBERS and path in nexts]
        retyped = {p: np.asarray(given.pop(p), nexts[p].dtype) for p in loose if _widens(firsts[p], nexts[p])}
        if not retyped:
            break
        firsts |= retyped
    if (before := _described(init, firsts)) != (after := _described(carried, nexts)):
        hint = ". A Python number starts with 64 bits, unlike np.float32(1)" * bool(loose)
        raise refuse(
            f"a loop's body must keep the types of what it carries: it takes {before}, and gives {after}{hint}"
        )
    with recording(loop.recorder):
        loop[counter] = loop[counter] + 1
        for path, k in numbers.items():
            loop[k] = nexts[path]
        stacks = tree.map_leaves(lambda y: loop.collect(asarray(dense(y))[None]), ys)

    def goes_on(values: list[Tracer]) -> Array:
        current().iteration = values[counter].value
        return _predicate(test(values[counter], tree.unflatten(init, {path: values[k] for path, k in numbers.items()})))

    lasts = loop.close(goes_on)
    return tree.unflatten(init, {path: lasts[k] for path, k in numbers.items()}), tree.map_leaves(
        lasts.__getitem__, stacks
    )


def _widens(first: Array, following: Array) -> bool:
    return first.dtype != following.dtype and np.can_cast(first.dtype, following.dtype, "same_kind")


def _predicate(pred: Any) -> Array:
    pred = operand(pred)
    if any(size != 1 for size in dims(pred)):
        raise refuse(f"a predicate is one value, not an array of shape {dims(pred)}; use .any(), .all() or np.where")
    return pred.reshape(()).astype(bool)


def _own(leaf: Any) -> Any:
    """An operand as a value of the branch, which may write to it or index it with traced values."""
    return traced(lift(leaf)) if isinstance(leaf, (Tracer, np.ndarray)) else leaf


def _giving_way(leaves: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves as arrays. A Python number takes the dtype of its counterpart, as it would in a sum with it."""

    def typed(leaf: Any, other: Any) -> Any:
        if type(leaf) in _NUMBERS:
            return np.asarray(leaf, np.result_type(leaf, getattr(other, "dtype", leaf if other is None else other)))
        return leaf if isinstance(leaf, SparseRows) else operand(leaf)

    return {path: typed(leaf, others.get(path)) for path, leaf in leaves.items()}


class _Shown(str):
    __repr__ = str.__str__


def _described(structure: Any, leaves: Mapping[str, Any]) -> Any:
    """The tree with each leaf's type in its place."""

    def describe(path: str, _: Any) -> str:
        leaf = leaves[path]
        return _Shown(Type(leaf.shape if isinstance(leaf, SparseRows) else dims(leaf), leaf.dtype))

    return tree.map_paths(describe, structure)
