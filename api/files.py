"""Opening a stored graph."""

import os

from sparcel.graph.codec import read_document, verified_graph
from sparcel.graph.ir import Graph


def load(path: str | os.PathLike[str]) -> Graph:
    """The graph in a file that `Graph.save` wrote."""
    return read_document(path, {"graph": verified_graph})
