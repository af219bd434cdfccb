"""How fed arrays meet a graph's Input nodes."""

from collections import Counter
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from sparcel.graph.errors import StepError
from sparcel.graph.ir import Graph, Node
from sparcel.graph.types import INDEX, fits, type_of

# The input that keys a step's random values. Whatever runs the graph supplies it, unless it is fed.
RANDOM_KEY = "$random"


def feed_name(node: Node) -> str:
    return node.attrs.get("feed", node.name)


def by_input_name(feeds: Any, inputs: Set[str]) -> Any:
    """TensorFlow calls the input `x` "x:0"."""
    others = feeds.keys() - inputs if isinstance(feeds, Mapping) else ()
    names = {name: name[:-2] for name in others if str(name).endswith(":0") and name[:-2] in inputs - feeds.keys()}
    return {names.get(name, name): x for name, x in feeds.items()} if names else feeds


def batch_size(graph: Graph) -> int | None:
    """The leading size that most inputs share; of several such, the largest. Like ragged lengths count as one."""
    opened = [x for x in graph.inputs if x.shape and x.shape[0] is None and "lengths" not in x.node.attrs]
    fixed = [x for x in graph.inputs if x.shape and x.shape[0] is not None]
    if opened:  # the shapes of their sparse tensors, and their bags' offsets, have no row for each example
        others = {x.shape[1:] for x in opened if x.dtype == INDEX} | {(x.shape[0] + 1,) for x in fixed}
        fixed = [x for x in fixed if x.dtype.kind != "i" or x.shape not in others]
    sizes = Counter(size for size, _ in {(x.shape[0], x.node.attrs.get("expected", x)) for x in fixed})
    return max(sizes, key=lambda size: (sizes[size], size), default=None)


def fed_part(node: Node, feeds: Mapping[str, np.ndarray]) -> np.ndarray:
    """What an Input node takes of the feeds."""
    array = feeds[feed_name(node)]
    if "rows" not in node.attrs:
        return array
    start, stop = node.attrs["rows"]
    if "lengths" in node.attrs:
        lengths = feeds[node.attrs["lengths"]]
        start = np.add.reduce(lengths[:start]) if start else None  # the ends need no sum, which is the slow part
        stop = np.add.reduce(lengths[:stop]) if stop < len(lengths) else None
    return array[start:stop]


def checked_feed(node: Node, feeds: Mapping[str, Any]) -> np.ndarray:
    """The array fed for a node, in its dtype, or a StepError that says how it differs."""
    name, wanted = feed_name(node), type_of(node.outputs[0])
    if name not in feeds:
        fed = [other for other in feeds if other != RANDOM_KEY]
        raise StepError(f"input {name!r} of type {wanted} was not fed; the feeds are {fed}")
    check_lengths(node, feeds)
    try:
        given = np.asarray(feeds[name])
    except ValueError:
        raise StepError(f"input {name!r} takes one array; feed a Ragged's .values and .lengths apart") from None
    whole_numbers = given.dtype.kind in "iu" and wanted.dtype.kind in "iu"
    castable = whole_numbers or not given.size or np.can_cast(given.dtype, wanted.dtype, "same_kind")
    if not castable or not ("rows" in node.attrs or fits(given.shape, wanted.shape)):
        raise StepError(f"input {name!r} has the type {wanted}, but {type_of(given)} was fed")
    array = given.astype(wanted.dtype, copy=False)
    if whole_numbers and array is not given and not np.array_equal(array, given):
        raise StepError(f"input {name!r} has the dtype {wanted.dtype}, which cannot hold the values fed")
    return array


def check_lengths(node: Node, feeds: Mapping[str, Any]) -> None:
    """Two Raggeds that were traced with equal lengths share one input for them."""
    own, shared = f"{feed_name(node)}/lengths", node.attrs.get("lengths", "")
    if own != shared and own in feeds and shared in feeds and not np.array_equal(feeds[own], feeds[shared]):
        raise StepError(f"{own!r} and {shared!r} differ, but were equal in the trace; trace on lengths that differ")
