"""Turning a NumPy function into a graph, and what such a function may ask of its trace."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np

from sparcel.graph import tree
from sparcel.graph.arguments import take_apart, variable
from sparcel.graph.errors import SparcelError, TraceError, at
from sparcel.graph.initializers import Initializer
from sparcel.graph.ir import Graph, Value
from sparcel.graph.ragged import Ragged
from sparcel.graph.recorder import Recorder, active, is_users, recording, scope
from sparcel.graph.sparse import dense
from sparcel.graph.tracer import Tracer, current, lift


def trace(fn: Callable[..., Any], *args: Any) -> Graph:
    """The graph of `fn` on arguments like these. Arrays become inputs, and initialisers become variables."""

    def record() -> Recorder:
        with tracing(Recorder()) as recorder:
            stand_ins = [_stand_ins(arg, name) for arg, name in zip(args, _names(fn, len(args)), strict=True)]
            recorder.graph.outputs = output_values(fn(*stand_ins))
        return recorder

    graph = record().graph
    check_repeatable(graph, record().graph)
    return graph


@contextmanager
def tracing(recorder: Recorder) -> Iterator[Recorder]:
    """Record into `recorder`, and turn whatever the user's code raises into a TraceError with its line."""
    try:
        with recording(recorder):
            yield recorder
    except SparcelError:
        raise
    except Exception as error:
        if recorder.root.refusal and isinstance(error, (TypeError, ValueError, IndexError)):
            raise recorder.root.refusal from None
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if is_users(frame)]
        cause = f"there is no key {error}" if isinstance(error, KeyError) else f"{type(error).__name__}: {error}"
        raise TraceError(f"the traced function failed: {cause}{at(lines[-1] if lines else None)}") from error


def output_values(outputs: Any) -> list[Value]:
    leaves = tree.flatten(outputs).values()
    if any(isinstance(leaf, Ragged) for leaf in leaves):
        raise TraceError("a traced function cannot return a Ragged; return its .values and its .lengths")
    return [lift(dense(leaf)) for leaf in leaves]


def check_repeatable(first: Graph, second: Graph) -> None:
    """Two traces of one function differ if it drew random numbers that would be frozen into the graph."""
    for a, b in zip_longest(first.nodes, second.nodes):
        same = a and b and a.op == b.op and a.attrs.keys() == b.attrs.keys()
        if not same or not all(_equal(a.attrs[key], b.attrs[key]) for key in a.attrs):
            raise TraceError(
                "the function gives another constant each time it runs, and tracing would freeze it; draw random "
                f"numbers with sp.random in place of np.random, or pass the value in the batch{at((a or b).source)}"
            )


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Graph):
        check_repeatable(a, b)
        return True
    return np.array_equal(a, b, equal_nan=True) if isinstance(a, np.ndarray) else a == b


def _names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[k] if k < len(names) else f"arg{k}" for k in range(count)]


def _stand_ins(arg: Any, name: str) -> Any:
    leaves = tree.flatten(arg, name)
    recipes = {path: leaf.keyed(0, path) for path, leaf in leaves.items() if isinstance(leaf, Initializer)}
    arrays = tree.map_paths(lambda path, leaf: None if path in recipes else leaf, arg, name)
    made = {path: variable(path, recipe, init=recipe) for path, recipe in recipes.items()}
    return tree.unflatten(arg, made | tree.flatten(take_apart(arrays, name).sharing().stand_ins(), name), name)


def device(name: str) -> AbstractContextManager[None]:
    """Pin the nodes traced inside this context, and their gradients, to the device `name`."""
    if not isinstance(name, str):
        raise TraceError(f'a device is named like "cpu:0", not {name!r}')
    return scope(device=name)


def is_training() -> bool:
    """False in `apply`, `predict` and validation."""
    recorder = active()
    return recorder is None or recorder.root.training


def root_input(name: str, dtype: Any) -> Tracer:
    """A scalar input that the runner feeds at each step, made on first use."""
    root = current().root
    if name not in root.graph:
        root.add("Input", (), name, shape=(), dtype=np.dtype(dtype))
    return Tracer(root, root.graph[name].outputs[0])
