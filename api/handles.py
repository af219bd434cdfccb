"""Handles on the variables that devices hold."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparcel.cluster.engine import Engine
from sparcel.graph.errors import StepError
from sparcel.graph.folders import written_whole
from sparcel.graph.ops.lookup import check_ids


class Handle:
    """`np.asarray(h)` fetches all, `h[ids]` some rows, `h[ids] = rows` writes them, and `h.save(path)` streams them."""

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine, self._name = engine, name
        self._variable = engine.variables.all[name]
        self.shape: tuple[int, ...] = self._variable.shape
        self.dtype: np.dtype = self._variable.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._read(np.arange(self._variable.rows)).reshape(self.shape), dtype)

    def __deepcopy__(self, memo: Any) -> np.ndarray:
        return np.asarray(self)

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def __iter__(self) -> Any:
        return iter(np.asarray(self))

    def __getitem__(self, key: Any) -> np.ndarray:
        ids, rest = self._rows(key)
        return self._read(ids)[rest] if self.shape else np.asarray(self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        ids, rest = self._rows(key)
        array = np.asarray(value)
        if not np.can_cast(array.dtype, self.dtype, "same_kind") and not (
            array.dtype.kind == "i" and self.dtype.kind == "u"
        ):
            raise StepError(f"{self._name!r} holds {self.dtype}, and cannot take values of dtype {array.dtype}")
        if self.dtype.kind in "iu" and isinstance(value, (int, Sequence)):
            try:  # NumPy wraps an array's numbers around, but not Python's
                array = np.asarray(value, self.dtype)
            except OverflowError:
                raise StepError(f"{self._name!r} holds {self.dtype}, which {value!r:.80} does not fit") from None
        with self._engine.lock:  # whole rows go back, which would undo another thread's step
            rows = self._read(ids)
            try:
                (rows if self.shape else rows.reshape(()))[rest] = array
            except (ValueError, IndexError) as error:
                raise StepError(f"cannot write to {self._name!r} of shape {self.shape}: {error}") from None
            self._engine.write(self._name, ids, rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.npy` file, a block at a time. It appears whole or not at all."""
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        with self._engine.lock, written_whole(path) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for block in self._variable.blocks():
                file.write(self._read(np.arange(block.start, block.stop)).tobytes())

    def __repr__(self) -> str:
        return f"<handle on {self._name!r}: {self.dtype}{list(self.shape)}>"

    def _read(self, ids: np.ndarray) -> np.ndarray:
        return self._engine.read(self._name, ids)

    def _rows(self, key: Any) -> tuple[np.ndarray, Any]:
        """The distinct rows that a key reaches, and the key that picks the same from just those."""
        first, *rest = (key if isinstance(key, tuple) else (key,)) or (...,)
        if not self.shape or first is ... or first is None:
            return np.arange(self._variable.rows), key
        if isinstance(first, slice):
            return np.arange(*first.indices(len(self))), (slice(None), *rest)
        ids = np.asarray(first)
        if ids.dtype == bool and ids.shape == self.shape[:1]:
            ids = np.flatnonzero(ids)
        if ids.size and ids.dtype.kind not in "iu":
            given = f"{ids.dtype}{list(ids.shape)}"
            raise StepError(f"the rows of {self._name!r} are chosen by integers or a mask of all rows, not by {given}")
        distinct, places = np.unique(check_ids(ids, np.asarray(len(self))), return_inverse=True)
        return distinct, (places.reshape(ids.shape)[()], *rest)


class _Watched:
    """`params["w"] = array` looks like a write, and changes only this container."""

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        if isinstance(self.get(key) if isinstance(self, dict) else self[key], Handle):
            warnings.warn(f"the devices keep their value; to change it, write [{key!r}][...] = value", stacklevel=2)
        super().__setitem__(key, value)  # type: ignore[misc]


class _Dict(_Watched, dict):
    def update(self, *given: Any, **named: Any) -> None:
        for key, value in dict(*given, **named).items():
            self[key] = value


class _List(_Watched, list):
    pass


def handles(engine: Engine, names: Any) -> Any:
    """A tree of variables' names, with a handle for each."""
    if isinstance(names, dict):
        return _Dict({key: handles(engine, part) for key, part in names.items()})
    if isinstance(names, (tuple, list)):
        kind = _List if type(names) is list else getattr(names, "_make", type(names))
        return kind(handles(engine, part) for part in names)
    return None if names is None else Handle(engine, names)
