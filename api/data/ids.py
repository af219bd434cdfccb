"""From ids of any kind to the rows of a table.

A whole number and its plain spelling are one id (7, 7.0 and "7", but not "007"), because the same column is numbers
in one file and text in the next.
"""

from __future__ import annotations

import hashlib
import operator
import os
import re
from collections.abc import Callable, Iterable
from datetime import date
from itertools import count
from typing import Any
from uuid import UUID

import numpy as np

from sparcel.frames import column_array
from sparcel.graph.codec import read_document, write_document
from sparcel.graph.errors import SparcelError
from sparcel.graph.ragged import Ragged
from sparcel.graph.types import INDEX

Key = int | str
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,19}")
_64_BITS = range(-(2**63), 2**64)
_WORTH_A_KERNEL = range(1 << 21, 1 << 31)  # so many ids pay for loading it, and its positions have 32 bits


class Vocabulary:
    """Gives each id a row, from 0, in order of first appearance. An id keeps its row as the vocabulary grows.

    Ids come one at a time, or as a list, an array, a frame's column or a Ragged, and rows come back in the same shape.
    """

    def __init__(self, ids: Any = ()) -> None:
        self._rows: dict[Key, int] = {}
        self._ids: list[Key] = []  # as they were first given
        self._array: np.ndarray | None = None
        self.add(ids)

    def add(self, ids: Any) -> Any:
        """The row of each id. New ids get new rows."""

        def rows(distinct: list[Any]) -> Iterable[int]:
            keys = [_key(value) for value in distinct]  # all are checked before any is added
            for key, value in zip(keys, distinct, strict=True):
                if key not in self._rows:
                    self._rows[key], self._array = len(self._ids), None
                    self._ids.append(str(value) if isinstance(value, str) else key)
            return map(self._rows.__getitem__, keys)

        return _mapped(ids, rows)

    def rows(self, ids: Any, unknown: int | None = None) -> Any:
        """The row of each id. One that was never added gets the row `unknown`; without that, it is an error."""

        def row(value: Any) -> int:
            if (found := self._rows.get(_key(value), unknown)) is None:
                raise SparcelError(f"the id {value!r:.80} is not in the vocabulary; add() it, or give rows() `unknown`")
            return operator.index(found)

        return _mapped(ids, lambda distinct: map(row, distinct))

    @property
    def ids(self) -> np.ndarray:
        """The id of each row: int64 if all were given as such, and else text."""
        if self._array is None:
            numbers = all(isinstance(value, int) and value < 2**63 for value in self._ids)
            self._array = np.array(self._ids, INDEX) if numbers else np.array([*map(str, self._ids)])
            self._array.flags.writeable = False
        return self._array

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the ids, in the order of their rows, to a file that `Vocabulary.load` reads."""
        write_document(path, "vocabulary", {"ids": self._ids})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """The vocabulary that `save` wrote."""

        def read(body: Any) -> Vocabulary:
            if not all(isinstance(value, (int, str)) for value in body["ids"]):
                raise ValueError("an id is neither a whole number nor text")
            if len(vocabulary := cls(body["ids"])) != len(body["ids"]):
                raise ValueError("an id has two rows")
            return vocabulary

        return read_document(path, {"vocabulary": read})

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, value: Any) -> bool:
        return _key(value) in self._rows

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} ids>"


def hash_ids(values: Any, buckets: int, seed: int = 0) -> Any:
    """A row below `buckets` for each id, in the shape of `values`. It is the same in every process and version."""
    if not isinstance(buckets, (int, np.integer)) or not 0 < buckets < 2**63:
        raise SparcelError(f"buckets must be a whole number from 1 to 2**63 - 1, not {buckets!r}")
    if not isinstance(seed, (int, np.integer)):
        raise SparcelError(f"the seed must be a whole number, not {seed!r}")

    def rows(numbers: np.ndarray) -> np.ndarray:
        salt = _mixed(np.array([int(seed) % 2**64], np.uint64))
        return (_mixed(numbers.astype(np.uint64).ravel() ^ salt) % np.uint64(buckets)).astype(INDEX)

    values = _as_ids(values)
    if isinstance(values, Ragged):
        return Ragged._of(hash_ids(values.values, buckets, seed), values.lengths)
    if values.dtype.kind in "iu":
        return rows(values).reshape(values.shape)[()]
    return _mapped(values, lambda distinct: rows(np.fromiter(map(_number, distinct), np.uint64)))


def _number(value: Any) -> int:
    if isinstance(key := _key(value), int):
        return key % 2**64
    return int.from_bytes(hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest(), "little")


def _mixed(x: np.ndarray) -> np.ndarray:
    """The output of SplitMix64 for each state."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _key(value: Any) -> Key:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return int(value) if _WHOLE.fullmatch(value) and int(value) in _64_BITS else str(value)
    if isinstance(value, (int, np.integer, np.bool_)):
        return int(value) if int(value) in _64_BITS else str(value)
    if isinstance(value, (float, np.floating)) and abs(float(value)) < 2**53:
        return int(value) if value.is_integer() else repr(float(value))
    if isinstance(value, (UUID, date)) and value == value:
        return str(value)
    raise SparcelError(
        f"{value!r:.80} cannot be an id: ids are text or exact numbers. Drop or fill missing values first"
    )


def _as_ids(values: Any) -> np.ndarray | Ragged:
    if hasattr(values, "to_numpy"):
        values = column_array(values, "ids")
    if isinstance(values, (np.ndarray, Ragged)):
        return values
    if isinstance(values, (set, frozenset)):
        raise SparcelError("a set has no fixed order, so its ids would get other rows next time; sort it first")
    if isinstance(values, Iterable) and not isinstance(values, (str, bytes)):
        values = list(values)
    array = np.array(values, object)  # NumPy's own choice would round large whole numbers that stand beside floats
    return Ragged.from_lists(array) if array.ndim == 1 and array.size and isinstance(array[0], list) else array


def _mapped(values: Any, rows: Callable[[list[Any]], Iterable[int]]) -> Any:
    """`rows` is given the distinct values, in order of first appearance."""
    values = _as_ids(values)
    if isinstance(values, Ragged):
        return Ragged._of(_mapped(values.values, rows), values.lengths)
    if values.dtype.kind == "f" and (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
        raise SparcelError(f"ids this large have lost digits as {values.dtype}; read them as integers or as text")
    flat = (values.astype(str) if values.dtype.kind == "M" else values).ravel()
    firsts, found = _firsts(flat), np.empty(flat.size, INDEX)
    is_first = firsts == np.arange(flat.size)
    found[is_first] = np.fromiter(rows(flat[is_first].tolist()), INDEX)
    return found[firsts].reshape(values.shape)[()]


def _firsts(flat: np.ndarray) -> np.ndarray:
    """The position at which each value first appears."""
    if flat.dtype.kind in "iu" and flat.size in _WORTH_A_KERNEL and not np.ma.is_masked(flat):
        from sparcel.runtime.grouping import find  # not at the top, since it loads Numba

        numbers = np.asarray(flat, INDEX)
        return find(numbers, numbers)
    seen: dict[Any, int] = {}
    try:
        return np.fromiter(map(seen.setdefault, flat.tolist(), count()), INDEX, flat.size)
    except TypeError as error:
        raise SparcelError(f"ids are text or exact numbers: {error}") from None
