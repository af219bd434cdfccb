"""The stand-in for an array while a function is traced. NumPy hands it every call that involves it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sparcel.graph.errors import StepError
from sparcel.graph.ir import Value
from sparcel.graph.recorder import Recorder, active, refuse
from sparcel.graph.registry import OPS
from sparcel.graph.types import Array, Shape, type_of

# What `dispatch/` implements: NumPy functions by identity; ufuncs, their methods and array methods by name.
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
UFUNCS: dict[str, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}

_OWN_NAME = re.compile(r"^\S+\(\) ")  # how Python begins a complaint about an implementation's arguments


@dataclass(eq=False)
class _Memory:
    """Shared by an array and its views. Only the last to write still holds what NumPy's would."""

    writes: int = 0
    writer: Tracer | None = None


class Tracer(NDArrayOperatorsMixin):
    """A value of the graph being recorded. Writing to it points it at a new value."""

    def __init__(self, recorder: Recorder, value: Value) -> None:
        self.recorder, self._value = recorder, value
        self._memory, self._seen = _Memory(), 0
        self._view_of: tuple[Tracer, Any] | None = None

    @property
    def value(self) -> Value:
        if self._seen != self._memory.writes:
            raise refuse(
                "this array shares memory with one that was written in place, and traced views do not follow "
                "writes; write to the array itself (x[i] = v), or take a .copy() of the view"
            )
        return self._value

    def as_view(self, base: Tracer, key: Any = None) -> Tracer:
        """Mark this value as one that NumPy would return as a view of `base`."""
        self._memory, self._seen, self._view_of = base._memory, base._seen, (base, key)
        return self

    def assign(self, new: Array) -> None:
        if self.recorder is not active():
            raise refuse("an array from outside this branch or loop body is written in place; return a new one")
        self._value = lift(new)
        self._memory.writes += 1
        self._memory.writer, self._seen = self, self._memory.writes

    @property
    def dims(self) -> Shape:
        """The shape, with `None` for each size that depends on data."""
        return self._value.shape

    @property
    def shape(self) -> Shape:
        return tuple(bind("Size", self, axis=k) if n is None else n for k, n in enumerate(self.dims))

    @property
    def dtype(self) -> np.dtype:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if any(getattr(arg, "_handles_tracers", False) for arg in args):
            return NotImplemented
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        where = kwargs.pop("where", True) if method == "__call__" else True
        if where is not True:  # a gradient, even a NaN, stops at the entries that are left out
            args = tuple(np.where(where, x, np.ones((), x.dtype)) if isinstance(x, Tracer) else x for x in args)
        result = _call(UFUNCS.get(name), name, args, kwargs)
        if where is not True:
            result = np.where(where, result, np.zeros((), result.dtype) if out is None else out[0])
        if out is None or ufunc.nout == 1:
            return result if out is None else _store(out[0], result)
        return tuple(map(_store, out, result))

    def __array_function__(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if any(getattr(kind, "_handles_tracers", False) for kind in types):
            return NotImplemented
        out = kwargs.pop("out", None)
        result = _call(FUNCTIONS.get(func), f"{func.__module__}.{func.__name__}", args, kwargs)
        return result if out is None else _store(out, result)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        if not callable(getattr(np.ndarray, name)):
            return _call(METHODS.get(name), f"ndarray.{name}", (self,), {})
        return lambda *args, **kwargs: _call(METHODS.get(name), f"ndarray.{name}", (self, *args), kwargs)

    def __getitem__(self, key: Any) -> Array:
        return METHODS["__getitem__"](self, key)

    def __setitem__(self, key: Any, new: Array) -> None:
        # `x[key] += v` writes through a view and then stores that view back, which brings x up to date.
        writer = self._memory.writer
        if writer is not None and writer is new and writer._view_of and self._seen + 1 == self._memory.writes:
            base, view_key = writer._view_of
            if base is self and view_key is key:
                self._seen += 1
        self.assign(METHODS["__setitem__"](self, key, new))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        if self.dims[0] is None:
            raise refuse("the length of this array depends on data; use x.shape[0], which is a traced value")
        return int(self.dims[0])

    def __iter__(self) -> Iterator[Array]:
        return (self[k] for k in range(len(self)))

    def __copy__(self, memo: Any = None) -> Tracer:
        return traced(lift(self))

    __deepcopy__ = __copy__

    def __round__(self, digits: int | None = None) -> Array:
        return np.rint(self).astype(np.int64) if digits is None else np.round(self, digits)

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"<traced {type_of(self._value)}>"

    def __bool__(self) -> NoReturn:
        raise refuse("Python cannot branch on a traced value; use np.where, sp.cond or sp.while_loop")

    def __float__(self) -> NoReturn:
        raise refuse(
            "a traced value is not a Python number; use NumPy's functions in place of math's, x.astype(t) in "
            "place of float(x), and sp.asarray(buffer) before storing into a plain array"
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refuse(
            "a traced value cannot become a plain array, index or size; use sp.asarray(const)[ids] for const[ids], "
            "np.take(const, ids), np.repeat(const, counts) or the like, "
            "np.cumsum(np.ones_like(ids)) - 1 or np.take_along_axis for np.arange(traced size), "
            "sp.asarray(x) for np.asarray(x), np.stack([a, b]) for np.array([a, b]) and for a list given to np.sum, "
            "x.astype(np.float32) for np.float32(x), sp.nn for SciPy's softmax and logsumexp, "
            "and sp.asarray(buffer) before storing into a plain array"
        )

    __int__ = __complex__ = item = tolist = __float__
    __index__ = __array__


def _in_place(self: Tracer, ufunc: np.ufunc, other: Array) -> Array:
    # NumPy's scalars are immutable: `total += x` leaves other names for the old total alone.
    return ufunc(self, other, out=(self,)) if self.ndim else ufunc(self, other)


_OPERATORS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
}
_OPERATORS |= {"floordiv": np.floor_divide, "mod": np.remainder, "lshift": np.left_shift, "rshift": np.right_shift}
_OPERATORS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
for _name, _ufunc in _OPERATORS.items():
    setattr(Tracer, f"__i{_name}__", partialmethod(_in_place, _ufunc))


def _call(implementation: Callable[..., Any] | None, name: str, args: Any, kwargs: Any) -> Any:
    if implementation is None:
        raise refuse(f"{name} is not supported on traced values; the manual lists what is")
    try:
        return implementation(*args, **kwargs)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise refuse(f"{name}: {_OWN_NAME.sub('on traced values, it ', str(error))}") from error


def _store(target: Array, result: Array) -> Array:
    if not isinstance(target, Tracer):
        raise refuse("a plain array cannot take a traced value in place; write a = a + x, or use sp.asarray(a)")
    target.assign(METHODS["_stored"](target, operand(result)))
    return target


def current() -> Recorder:
    recorder = active()
    if recorder is None:
        raise refuse("a traced value is used after its trace ended; return it from the traced function")
    return recorder


def lift(x: Array) -> Value:
    """The value of the graph being recorded that stands for `x`."""
    return current().reach(x.recorder, x.value) if isinstance(x, Tracer) else current().constant(x)


def traced(value: Value) -> Tracer:
    return Tracer(current(), value)


def is_traced(*xs: Any) -> bool:
    return any(isinstance(x, Tracer) for x in xs)


def dims(x: Array) -> Shape:
    return x.dims if isinstance(x, Tracer) else np.shape(x)


def with_dims(x: Array, shape: Shape) -> Array:
    """The same value, with just these sizes known. The step fails if it has others."""
    return x if dims(x) == shape else bind("Retype", x, shape=shape)


def bind(op: str, /, *args: Array, **attrs: Any) -> Any:
    """Apply a primitive: record a node if an argument is traced, else compute it now."""
    declared = OPS[op]
    if declared.kernel and not any(isinstance(arg, Tracer) for arg in args):
        try:
            return declared.kernel(*map(np.asarray, args), **attrs)
        except StepError as error:
            raise (refuse(str(error)) if active() else error) from None
    outputs = [traced(value) for value in current().add(op, [lift(arg) for arg in args], **attrs).outputs]
    return outputs if declared.several else outputs[0]


def operand(x: Any) -> Array:
    """`x` as an array: traced if it is, or holds, a traced value."""
    if getattr(x, "_handles_tracers", False):
        return x[...]
    if isinstance(x, (list, tuple)) and any(isinstance(item, (Tracer, list, tuple)) for item in x):
        return np.stack([operand(item) for item in x])
    return x if isinstance(x, Tracer) else np.asarray(x)


def asarray(x: Any, dtype: Any = None) -> Array:
    """`x` as an array that traced values can index and be stored into. Outside a trace, `np.asarray(x)`."""
    x = operand(x) if dtype is None else operand(x).astype(dtype, copy=False)
    return x if isinstance(x, Tracer) or active() is None else traced(lift(x))
