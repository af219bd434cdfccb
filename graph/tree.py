"""Trees of dicts, tuples and lists. A leaf's path is its keys joined by slashes; `None` is an empty tree."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sparcel.graph.errors import TraceError

MAX_DEPTH = 100


def join(prefix: str, key: object) -> str:
    return f"{prefix}/{key}" if prefix else str(key)


def map_paths(fn: Callable[[str, Any], Any], tree: Any, prefix: str = "", depth: int = 0) -> Any:
    """A tree of the same structure whose leaves are `fn(path, leaf)`."""
    if type(tree) is np.ndarray:  # the usual leaf, for which the checks below are slow
        return fn(prefix, tree)
    if depth > MAX_DEPTH:
        raise TraceError(f"a tree is nested more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(tree, (tuple, list)):
        items = [map_paths(fn, item, join(prefix, k), depth + 1) for k, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    if isinstance(tree, Mapping):
        return {key: map_paths(fn, item, join(prefix, key), depth + 1) for key, item in tree.items()}
    return None if tree is None else fn(prefix, tree)


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    return map_paths(lambda _, leaf: fn(leaf), tree)


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves by path, in the tree's own order."""
    leaves: dict[str, Any] = {}

    def collect(path: str, leaf: Any) -> None:
        if path in leaves:
            raise TraceError(f"two leaves have the path {path!r}; rename one of their keys")
        leaves[path] = leaf

    map_paths(collect, tree, prefix)
    return leaves


def unflatten(like: Any, leaves: Mapping[str, Any], prefix: str = "") -> Any:
    """The tree with the structure of `like` and these leaves."""
    return map_paths(lambda path, _: leaves[path], like, prefix)
