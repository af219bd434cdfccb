"""Reverse-mode differentiation, by appending to a graph. The gradient of a lookup stays sparse."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, reduce, wraps
from itertools import count
from typing import Any

import numpy as np

from sparcel.graph import tree
from sparcel.graph.arguments import as_leaf
from sparcel.graph.draws import fresh_key
from sparcel.graph.errors import GraphError, TraceError, at
from sparcel.graph.feeds import RANDOM_KEY
from sparcel.graph.interpreter import evaluate
from sparcel.graph.ir import Graph, Node, Value, computation, find_value, read_inputs, truncate
from sparcel.graph.ops.elementwise import full_like
from sparcel.graph.recorder import Recorder, active, recording, refuse, scope
from sparcel.graph.registry import OPS
from sparcel.graph.sparse import GRADIENTS, SparseRows, dense, flat_pairs, from_flat_pairs
from sparcel.graph.tracer import Tracer, asarray, bind, current, dims, lift, traced, with_dims
from sparcel.graph.tracing import check_repeatable, tracing
from sparcel.graph.types import FULL_FLOATS, Array, fits, type_of


def backpropagate(nodes: Sequence[Node], seeds: Sequence[tuple[Value, Any]], xs: Sequence[Value]) -> list[Any]:
    """The cotangent of each of `xs`, or None, recorded in the trace in progress. `nodes` is all between."""
    varying = varying_with(nodes, xs)
    firsts, sums = _first_equals(nodes, {*xs}, varying), defaultdict[Value, _Sum](_Sum)
    for y, seed in seeds:
        sums[firsts.get(y, y)].add(_typed_like(seed, y), y, y.node)

    def total(value: Value) -> Any:
        return sums[value].total if value in sums else None

    for node in reversed(nodes):
        wanted = [value in varying for value in node.inputs]
        if any(wanted) and any(value in sums and value in varying for value in node.outputs):
            with scope(device=node.device, source=node.source):
                cotangents = _pull_back(node, [total(value) for value in node.outputs], wanted)
                pulled = zip(node.inputs, cotangents, wanted, strict=True)
                parts = [(_typed_like(g, value), value) for value, g, want in pulled if want and g is not None]
            for g, value in parts:
                sums[firsts.get(value, value)].add(g, value, node)
    return [total(x) for x in xs]


def _first_equals(nodes: Sequence[Node], xs: set[Value], varying: set[Value]) -> dict[Value, Value]:
    """What is computed twice, as by a penalty or for each of two scores, is differentiated once.

    Not in float16, where the sum of two cotangents could overflow. Nor with no gradient, or the error could name the
    line that needs none.
    """
    seen, firsts = dict[Hashable, Node](), dict[Value, Value]()
    for node in nodes:
        is_computed = (node.inputs or node.op == "Const") and not node.control and xs.isdisjoint(node.outputs)
        if is_computed and all(OPS[node.op].gradient and y.dtype in FULL_FLOATS for y in node.outputs if y in varying):
            first = seen.setdefault(computation(node, [firsts.get(value, value) for value in node.inputs]), node)
            firsts.update(zip(node.outputs, first.outputs, strict=True))
    return firsts


class _Sum:
    """A cotangent, which takes in each part as it comes, so that the parts are never all alive together.

    Those of lookups and those of slices are kept apart from the rest, as each costs only what it touches.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, Any] = {}
        self._culprit: str | None = None  # the plan reports this line as the one that made it dense

    def add(self, g: Any, value: Value, reader: Node) -> None:
        is_slice = isinstance(g, Tracer) and g.value.node.op == "Unslice"
        kind = "slices" if is_slice else "rows" if isinstance(g, SparseRows) else "others"
        self._culprit = self._culprit or (None if kind == "rows" else reader.source)
        if (so_far := self._kinds.get(kind)) is not None:
            with scope(device=value.node.device, source=value.node.source):
                g = _pasted(g.value.node, so_far) if is_slice else np.add(so_far, g)
        self._kinds[kind] = g

    @cached_property
    def total(self) -> Any:
        first, *rest = self._kinds.values()
        with scope(source=self._culprit):
            return reduce(np.add, map(dense, rest), dense(first)) if rest else first


def _pasted(unslice: Node, into: Array) -> Array:
    """In place of adding the node's result, which is then never computed."""
    return bind("Paste", traced(unslice.inputs[0]), into, adds=True, **unslice.attrs)


def _typed_like(g: Any, value: Value) -> Any:
    """A cotangent has its value's dtype, and knows the same sizes."""
    g = g if g.dtype == value.dtype else g.astype(value.dtype)
    return g if isinstance(g, SparseRows) else with_dims(g, value.shape)


def varying_with(nodes: Sequence[Node], xs: Iterable[Value]) -> set[Value]:
    """`xs`, and the floats that are computed from them."""
    varying = set(xs)
    for node in nodes:
        if node.op != "StopGradient" and any(value in varying for value in read_inputs(node)):
            varying.update(value for value in node.outputs if value.dtype.kind == "f")
    return varying


_WITHOUT_GRADIENT = {
    "SparseApply": "to differentiate through a sparse update, write it out, as in table - rate * gradient",
    **dict.fromkeys(("Switch", "Merge", "Exit"), "call functionalize on the graph first"),
}


def _pull_back(node: Node, gs: list[Any], wanted: list[bool]) -> Sequence[Any]:
    op = OPS[node.op]
    if op.gradient is None:
        way_out = _WITHOUT_GRADIENT.get(node.op, "wrap its result in sp.stop_gradient")
        raise TraceError(f"{node.op} has no gradient; {way_out}{at(node.source)}")
    gs = gs if op.takes_sparse else [dense(g) for g in gs]
    return op.gradient(gs, [*map(traced, node.outputs)], [*map(traced, node.inputs)], wanted, **node.attrs)


def add_gradients(
    graph: Graph,
    ys: Sequence[Value | str],
    xs: Sequence[Value | str],
    dx: Sequence[Any] | None = None,
    prefix: str | None = None,
) -> list[Value]:
    """Append the gradient of the sum of `ys` by each of `xs`. `dx` seeds each y, and defaults to ones."""
    targets, sources = ([find_value(graph, v) for v in _listed(values)] for values in (ys, xs))
    given = [None] * len(targets) if dx is None else _listed(dx)
    if len(given) != len(targets):
        raise GraphError(f"dx has {len(given)} seeds for {len(targets)} ys")
    for value in (*targets, *sources):
        if value.dtype.kind != "f":
            raise GraphError(f"{value.name!r} has the dtype {value.dtype}; only floats have gradients")
    nodes = list(graph.nodes)
    try:
        with recording(Recorder(graph)), scope(prefix=_free_prefix(graph, prefix) + "/"):
            seeds = [(y, _seed(graph, y, seed)) for y, seed in zip(targets, given, strict=True)]
            found = zip(sources, backpropagate(nodes, seeds, sources), strict=True)
            return [
                lift(bind("Identity", full_like(traced(x), 0) if g is None else asarray(dense(g)))) for x, g in found
            ]
    except BaseException as error:
        truncate(graph, len(nodes))
        if isinstance(error, TraceError):
            raise GraphError(str(error)) from error
        raise


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, (list, tuple)) else [values]


def _seed(graph: Graph, y: Value, given: Any) -> Array:
    if given is None:
        return full_like(traced(y), 1)
    seed = traced(find_value(graph, given)) if isinstance(given, (Value, str)) else asarray(given)
    if not fits(dims(seed), y.shape):
        raise GraphError(f"the seed for {y.name!r} has the shape {dims(seed)}, not {y.shape}")
    return seed.astype(y.dtype)


def _free_prefix(graph: Graph, prefix: str | None) -> str:
    def holder(name: str) -> str | None:
        return next((n.name for n in graph.nodes if n.name == name or n.name.startswith(name + "/")), None)

    if prefix is None:
        return next(name for k in count() if not holder(name := f"gradients_{k}" if k else "gradients"))
    if taken := holder(prefix):
        raise GraphError(f"the prefix {prefix!r} is taken by node {taken!r}; choose another, or pass none")
    return prefix


def value_and_grad(f: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives `f`'s value and its gradient by the first argument, a tree of float arrays.

    With `has_aux`, `f` returns `(value, aux)`, and the result is `((value, aux), gradient)`.
    """

    @wraps(f)
    def differentiated(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        if active() is None:
            try:
                return _on_plain_arrays(lambda p: differentiated(p, *args, **kwargs), params)
            except TraceError as error:
                if "sp.asarray" not in str(error):
                    raise
            # The other arguments are indexed by traced values, as they could be in a job.
            return _on_plain_arrays(lambda p: differentiated(p, *tree.map_leaves(_indexable, args), **kwargs), params)
        first = len(current().graph.nodes)
        # Each leaf gets a node of its own, apart from other uses of the same array.
        marked = tree.map_leaves(lambda leaf: bind("Identity", asarray(leaf)), params)
        xs = {path: leaf.value for path, leaf in tree.flatten(marked).items()}
        result = f(marked, *args, **kwargs)
        y = lift(_scalar(result, has_aux))
        floats = [x for x in xs.values() if x.dtype.kind == "f"]
        if xs and not floats:
            raise refuse("only floats have gradients, and the first argument holds none")
        with scope(prefix=GRADIENTS):
            seeds = [(y, asarray(np.ones((), y.dtype)))]
            found = dict(zip(floats, backpropagate(current().graph.nodes[first:], seeds, floats), strict=True))
        return result, tree.unflatten(params, {path: _or_empty(found.get(x), x) for path, x in xs.items()})

    return differentiated


def grad(f: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `f` by its first argument; with `has_aux`, `(gradient, aux)`."""
    both = value_and_grad(f, has_aux)

    @wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


def stop_gradient(x: Any) -> Any:
    """The tree `x`, through which no gradient flows."""
    return tree.map_leaves(lambda leaf: bind("StopGradient", leaf) if isinstance(leaf, Tracer) else leaf, x)


def _scalar(result: Any, has_aux: bool) -> Array:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise refuse("the function must return a pair: its value, and the new state or other results")
    value = result[0] if has_aux else result
    if value is None or isinstance(value, (tuple, list, Mapping)):
        raise refuse(f"a gradient needs a function that returns one float, not {type(value).__name__}")
    value = asarray(value)
    if value.dims or value.dtype.kind != "f":
        raise refuse(f"a gradient needs one float, not {type_of(value.value)}; take its mean or sum")
    return value


def _or_empty(g: Any, x: Value) -> Any:
    if g is not None:
        return g
    return from_flat_pairs([], traced(x)) if x.shape and None not in x.shape else full_like(traced(x), 0)


def _indexable(leaf: Any) -> Any:
    return asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


def _on_plain_arrays(fn: Callable[[Any], Any], params: Any) -> Any:
    """Trace `fn` and evaluate it at once."""
    feeds: dict[str, np.ndarray] = {RANDOM_KEY: fresh_key()}

    def stand_in(path: str, leaf: Any) -> Tracer:
        feeds[path] = array = leaf if type(leaf) is np.ndarray and leaf.dtype.kind == "f" else as_leaf(leaf, path)
        return traced(current().add("Input", (), path, shape=array.shape, dtype=array.dtype).outputs[0])

    def parts(leaf: Any) -> list[Value]:
        if isinstance(leaf, SparseRows):
            return [lift(part) for part in flat_pairs(leaf)]
        return [lift(leaf)] if isinstance(leaf, Tracer) else []

    def record() -> tuple[Recorder, Any, dict[str, list[Value]]]:
        with tracing(Recorder()) as recorder:
            result = fn(tree.map_paths(stand_in, params, "params"))
            return recorder, result, {path: parts(leaf) for path, leaf in tree.flatten(result).items()}

    recorder, result, values = record()
    check_repeatable(recorder.graph, record()[0].graph)
    arrays = iter(evaluate(recorder.graph, feeds, [value for group in values.values() for value in group]))

    def computed(path: str, leaf: Any) -> Any:
        mine = [next(arrays) for _ in values[path]]
        if isinstance(leaf, SparseRows):
            return from_flat_pairs(mine, np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape))
        return mine[0][()] if mine else leaf

    return tree.map_paths(computed, result)
