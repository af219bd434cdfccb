"""A stable sort's positions, by NumPy's vector sort, which is not stable: each key holds a value and its position."""

import numpy as np

_FEWEST, _SHORTEST = 1 << 10, 8  # elements in all and in a row; with fewer, NumPy's stable sort is as quick


def stable_order(x: np.ndarray) -> np.ndarray:
    """`np.argsort(x, -1, kind="stable")`."""
    shift, may_gain = x.shape[-1].bit_length(), x.size >= _FEWEST and x.shape[-1] >= _SHORTEST and x.itemsize > 2
    ranks = _ranks(x) if may_gain and x.dtype == np.float32 else x
    if not may_gain or ranks.dtype.kind == "f" or max(-int(ranks.min()), int(ranks.max())) >= 1 << (63 - shift):
        return np.argsort(x, -1, kind="stable")
    keys = ranks.astype(np.int64, order="C")
    keys <<= shift
    keys |= np.arange(x.shape[-1])
    keys.sort()
    keys &= (1 << shift) - 1
    return keys


def _ranks(x: np.ndarray) -> np.ndarray:
    """Integers in the order of these floats. Both zeros are equal, and so are all NaNs, which come last."""
    ranks: np.ndarray = (x + 0).view(np.int32)
    ranks ^= (ranks >> 31) & 0x7FFFFFFF
    ranks[np.isnan(x)] = 0x7FFFFFFF
    return ranks
