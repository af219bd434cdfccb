"""Non-maximum suppression on plain arrays, for imported graphs."""

import numpy as np


def survivors(
    corner: np.ndarray, opposite: np.ndarray, scores: np.ndarray, most: int, overlap: float, least: float
) -> list[int]:
    """The boxes that score above `least`, best first, except those that overlap a better one by over `overlap`."""
    low, high, order = np.minimum(corner, opposite), np.maximum(corner, opposite), np.argsort(-scores, kind="stable")
    kept, candidates, areas = list[int](), order[scores[order] > least], (high - low).prod(-1)
    while len(candidates) and len(kept) < most:
        best, rest = candidates[0], candidates[1:]
        shared = (np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])).clip(0).prod(-1)
        candidates = rest[~(shared / (areas[best] + areas[rest] - shared) > overlap)]
        kept.append(best)
    return kept
