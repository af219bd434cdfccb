"""Telling the entries of sparse tensors and of bags from the batch, among the arrays that a graph is fed."""

from collections.abc import Mapping

import numpy as np

from sparcel.graph.types import INDEX

_FEWEST = 16  # so few ids may well be in order by chance


def of_entries(feeds: Mapping[str, np.ndarray]) -> set[str]:
    """The feeds with a row for each entry, if the offsets of bags or a sparse tensor's indices and shape show that."""
    integers = [x for x in feeds.values() if x.ndim and x.size > 1 and x.dtype.kind == "i"]
    long = [x for x in integers if len(x) > _FEWEST]
    counts = {x[-1] for x in long if _are_offsets(x)}
    counts |= {len(x) for x in long if any(_are_indices(x, shape) for shape in integers)}
    return {name for name, x in feeds.items() if x.ndim and len(x) in counts}


def is_shape_for(shape: np.ndarray, indices: np.ndarray) -> bool:
    """Whether they may be those of a sparse tensor."""
    return shape.dtype == indices.dtype == INDEX and indices.shape[1:] == shape.shape


def _are_offsets(x: np.ndarray) -> bool:
    """Unless there are as many entries as examples."""
    return x.ndim == 1 and not x[0] and x[-1] not in (len(x) - 1, len(x)) and bool((x[:-1] <= x[1:]).all())


def _are_indices(x: np.ndarray, shape: np.ndarray) -> bool:
    """Likewise. Each comes after the last, as words do in a dictionary."""
    if x.ndim != 2 or not is_shape_for(shape, x) or len(x) == shape[0] or (x.max(0) >= shape).any():
        return False
    steps = np.diff(x, axis=0)
    return bool((np.take_along_axis(steps, (steps != 0).argmax(1)[:, None], 1) > 0).all())
