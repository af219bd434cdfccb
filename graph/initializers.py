"""Recipes for a variable's first value, which can be evaluated a few rows at a time, anywhere."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparcel.graph.errors import FormatError
from sparcel.graph.ops.random import checked_seed, derive_key, random_rows
from sparcel.graph.types import Shape

DRAWN = ("normal", "truncated", "uniform")  # a truncated draw is normal, and within two deviations
KINDS = ("full", "file", *DRAWN)
_CACHED_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class Initializer:
    """`offset + scale * draw`, or an `.npy` file. A row depends only on the key and the row's number."""

    kind: str
    shape: Shape
    dtype: np.dtype
    offset: float = 0
    scale: float = 1
    path: str = ""
    key: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def keyed(self, seed: int, name: str) -> Initializer:
        return replace(self, key=derive_key(checked_seed(seed), name))

    def __getitem__(self, ids: np.ndarray) -> np.ndarray:
        """The rows at `ids`, a vector of valid row numbers."""
        if self.kind == "file":
            return np.atleast_1d(open_npy(self.path))[ids].astype(self.dtype, copy=False)
        row = self.shape[1:]
        rows = np.full((len(ids), *row), self.offset, self.dtype)
        if self.kind != "full":
            for part in row_blocks(len(ids), math.prod(row), _CACHED_ELEMENTS):
                rows[part] += self.scale * self._drawn(ids[part], self.key)
        return rows

    def _drawn(self, ids: np.ndarray, key: int) -> np.ndarray:
        x = random_rows(np.array(key), ids, row=self.shape[1:], dtype=self.dtype, normal=self.kind != "uniform")
        if self.kind == "truncated" and (again := (np.abs(x) >= 2).reshape(len(x), -1).any(1)).any():
            x[again] = np.where(np.abs(x[again]) < 2, x[again], self._drawn(ids[again], derive_key(key)))
        return x

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[np.arange(self.shape[0] if self.shape else 1)].reshape(self.shape), dtype)


def row_blocks(rows: int, row_size: int, block_size: int) -> Iterator[slice]:
    """Runs of rows of about `block_size` each."""
    step = max(1, block_size // max(1, row_size))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def open_npy(path: str) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise FormatError(f"{path!r} cannot be read as an .npy file: {error}") from error
