"""What differs when a graph is a function inside a loss, where Sparcel takes the gradients and applies no update."""

import re
from collections.abc import Iterator, Sequence

from sparcel.graph.dataflow import needed
from sparcel.graph.draws import draw
from sparcel.graph.gradients import stop_gradient
from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.recorder import active
from sparcel.graph.tensorflow.lowering import attributes, with_subgraphs
from sparcel.graph.types import INDEX, Array

# A GraphDef does not say what a variable is for, but layers name them so.
_STATISTICS = re.compile(r"(^|/)moving_(mean|variance)(_\d+)?$")
_SEED = re.compile(r"(^|/)seed_generator_state(_\d+)?$")


def tuned(variable: Node, x: Array) -> Array:
    """The value that a variable gives. A seed, which the graph would advance at each step, is drawn anew."""
    if _SEED.search(variable.name) and x.dtype.kind in "iu" and active():
        return draw(x.shape, INDEX).astype(x.dtype)
    return stop_gradient(x) if variable.attrs.get("frozen") or _STATISTICS.search(variable.name) else x


def cautions(graph: Graph, wanted: Sequence[Value]) -> Iterator[str]:
    if custom := [node.name for node in with_subgraphs(needed(graph, wanted)) if attributes(node).get("own_gradient")]:
        yield (
            f"the file does not hold the custom gradient of {custom[0]!r}{' and others' * (len(custom) > 1)}, so the "
            "true one is taken. If it reverses or passes straight through, write it with tf.stop_gradient instead"
        )
