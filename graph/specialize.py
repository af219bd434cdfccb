"""From a loaded graph, whose shapes may be unknown, to one of primitives for the shapes fed.

An imported graph holds `Imported` nodes of some dialect. A dialect lowers them by running them as NumPy inside
a trace: shape arithmetic then folds by itself, because shapes are plain numbers there. Its package has
`read(path) -> Graph` and `lower(graph, bindings, fetches) -> (outputs, updates by variable name)`; and for
`as_function`, `tuned(variable, value) -> value` and `cautions(graph, fetches) -> warnings`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from sparcel.graph.arguments import variable
from sparcel.graph.dataflow import functional_part, is_dataflow
from sparcel.graph.errors import FormatError, GraphError, SparcelError, StepError, TraceError, printable
from sparcel.graph.feeds import RANDOM_KEY, checked_feed, feed_name
from sparcel.graph.foresight import Foresight
from sparcel.graph.ir import Graph, Node, Value, ancestors, copy_node, rebuild
from sparcel.graph.recorder import Recorder, recording, scope
from sparcel.graph.tracer import Tracer, lift, traced
from sparcel.graph.types import Array, type_of


class NotStatic(GraphError):
    """A value is needed while lowering, and is known only when the graph runs."""


@dataclass(frozen=True)
class Bindings:
    """What a dialect may ask for while it lowers a graph. Values are traced or plain arrays."""

    source: Callable[[Node], Array]  # the value of an Input or a Variable node
    static: Callable[[Array], np.ndarray]  # a value that decides a shape, and so must be known now; or NotStatic
    fed: Callable[[Node], bool]  # whether an Input is fed, for one that has a default
    guess: Callable[[Array], np.ndarray | None] = lambda _: None  # a value that seldom changes; each step must check it


@dataclass(frozen=True)
class Specialized:
    graph: Graph
    baked: frozenset[str] = frozenset()  # feeds whose values, and not only shapes, it is for
    guessed: bool = False  # whether a step may fail only because a size has changed


def dialect_named(name: str) -> Any:
    try:
        return import_module(f"sparcel.graph.{name}")
    except ImportError as error:
        raise FormatError(f"{name} graphs need an extra: pip install 'sparcel[{name}]' ({error})") from error


def dialect_of(graph: Graph) -> Any:
    """The package that lowers this graph, or None if it holds primitives only."""
    name = next((node.attrs["dialect"] for node in graph.nodes if node.op == "Imported"), None)
    return name and dialect_named(name)


def specialize(
    graph: Graph,
    feeds: Mapping[str, Any],
    fetches: Sequence[Value],
    open_: Collection[Set[str]] = (),
    may_guess: bool = False,
) -> Specialized:
    """The graph's outputs are the fetches. Its variables carry no first values.

    An input that is not fed has the shape that it declares. The feeds of each group in `open_` may have any leading
    size, but all the same.
    """
    dialect = dialect_of(graph)
    if dialect is None:
        if is_dataflow(graph):
            graph = functional_part(graph, fetches)
            fetches = graph.outputs
        return Specialized(rebuild(graph, _without_init, fetches))
    recorder, baked, guesses = Recorder(), set[str](), list[Array]()
    # A `fixed` variable is a weight that nothing in the graph assigns, so a shape may depend on it.
    known = {node.name: node.attrs["init"] for node in graph.nodes if node.op == "Variable" and "fixed" in node.attrs}
    known |= feeds
    value_of = Foresight(known)

    def source(node: Node) -> Array:
        if sources[node] is None:
            checked_feed(node, feeds)  # which says what is missing
        return sources[node].__copy__()

    def feeds_behind(x: Array) -> list[str]:
        needs = [node for node in _sources_of(x) if node.op != "Const"]
        for node in needs:
            unknown = (node.name == RANDOM_KEY or node.op == "Variable") and node.name not in known
            if unknown or x.recorder is not recorder:
                raise NotStatic(f"a shape depends on {node.name!r}, which is not known before the graph runs")
        return [node.name for node in needs if node.op == "Input"]

    def static(x: Array) -> np.ndarray:
        baked.update(feeds_behind(x))
        return value_of(x)

    def guess(x: Array) -> np.ndarray | None:
        with suppress(NotStatic):
            if may_guess and feeds_behind(x):
                guesses.append(x)
                return value_of(x)
        return None

    with recording(recorder):
        # Sources come first, so that no other node takes one's name.
        sources = {
            node: _source(recorder, node, feeds, open_) for node in graph.nodes if node.op in ("Input", "Variable")
        }
        outputs, updates = dialect.lower(
            graph, Bindings(source, static, lambda node: feed_name(node) in feeds, guess), fetches
        )
        recorder.graph.outputs = [lift(output) for output in outputs]
        recorder.graph.updates = {name: lift(new) for name, new in updates.items()}
    return Specialized(rebuild(recorder.graph), frozenset(baked), bool(guesses))


def as_declared(graph: Graph, fetches: Sequence[Value] | None = None) -> Graph:
    """The graph of primitives for the shapes that the inputs declare: what is planned when there are no data."""
    try:
        return specialize(graph, {}, graph.outputs if fetches is None else fetches).graph
    except StepError as error:
        open_ = [f"{value.name!r} is {type_of(value)}" for value in graph.inputs if not _is_concrete(value)]
        advice = f"give the sizes with sp.load(path, shapes={{name: shape}}), since {', '.join(open_)}"
        why = advice if open_ else f"a shape depends on the values fed, so run it in a Session ({error})"
        raise GraphError(printable(f"the graph's shapes are not known without data: {why}")) from None


def constant_value(x: Array) -> np.ndarray:
    """`Bindings.static` where no feeds are at hand."""
    for node in _sources_of(x):
        if node.op != "Const":
            raise NotStatic(f"a shape depends on the values of {node.name!r}, which are not known while tracing")
    return Foresight({})(x)


@contextmanager
def lowering(node: Node) -> Iterator[None]:
    """What is traced inside is named after an imported node, and so is whatever goes wrong there."""
    source = printable(f"{node.attrs.get('kind', node.op)} node {node.name!r}")
    try:
        with scope(prefix=f"{node.name}/", source=source), np.errstate(all="ignore"):
            yield
    except TraceError as error:
        raise GraphError(str(error)) from error
    except NotStatic as error:
        raise NotStatic(str(error) if error.__cause__ else f"{source}: {error}") from error
    except SparcelError:
        raise
    except Exception as error:  # the file decides what NumPy is asked to do, so anything may be raised
        raise GraphError(printable(f"{source} cannot run: {error or type(error).__name__}")) from error


def _is_concrete(value: Value) -> bool:
    return value.shape is not None and None not in value.shape


def _source(recorder: Recorder, node: Node, feeds: Mapping[str, Any], open_: Collection[Set[str]]) -> Any:
    value = node.outputs[0]
    with scope(prefix="", source=node.source or printable(repr(node.name))):
        if node.op == "Variable":
            return variable(node.name, value, **{k: v for k, v in node.attrs.items() if k == "follows"})
        if feed_name(node) not in feeds and not _is_concrete(value):
            return None
        shape = checked_feed(node, feeds).shape if feed_name(node) in feeds else value.shape
        group = next((group for group in open_ if shape and feed_name(node) in group), None)
        sizes = {"shape": (None, *shape[1:]), "expected": shape[0]} if group else {"shape": shape}
        (made,) = recorder.add("Input", (), node.name, dtype=value.dtype, **sizes).outputs
        if group:
            recorder.same_rows[made] = next((x for x in recorder.same_rows if x.name in group), made)
        return traced(made)


def _sources_of(x: Array) -> list[Node]:
    nodes = ancestors(x.recorder.graph, [x.value]) if isinstance(x, Tracer) else []
    return [node for node in nodes if not node.inputs]


def _without_init(graph: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
    """The devices get first values once, and not inside each program."""
    if node.op != "Variable":
        return None
    return copy_node(graph, node, inputs, attrs={k: v for k, v in node.attrs.items() if k != "init"}).outputs
