"""Optimisers. Each is a rule on rows: all of them for a dense gradient, the touched ones for a sparse one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from sparcel.graph import tree
from sparcel.graph.dispatch.table import no_half
from sparcel.graph.errors import TraceError, warn
from sparcel.graph.recorder import active, refuse
from sparcel.graph.schedules import scheduled
from sparcel.graph.slots import slots_for
from sparcel.graph.sparse import SparseRows, dense, stored_values
from sparcel.graph.sparse_apply import sparse_apply
from sparcel.graph.tracer import dims, operand
from sparcel.graph.types import Array, fits
from sparcel.graph.underflow import flushed
from sparcel.partition.strategy import matches

__all__ = ["SGD", "Adagrad", "Adam", "ByPath", "Ftrl", "RowwiseAdagrad", "Rule", "clip_by_global_norm"]

Rate = float | Callable[[int], float]


class Optimizer:
    """`slots = opt.init(params)`, then `params, slots = opt.update(params, grads, slots)` at each step."""

    def init(self, params: Any) -> Any:
        """The first slots for these parameters, with the step count."""
        leaves = tree.flatten(params)
        self._check(list(leaves))
        rules = {path: self._rule_for(path, leaf) for path, leaf in leaves.items()}
        slots = {path: slots_for(rule._first_slots, leaves[path]) for path, rule in rules.items() if rule}
        return {"step": np.zeros((), np.int64), "slots": slots}

    def update(self, params: Any, grads: Any, slots: Any) -> tuple[Any, Any]:
        """The new parameters and slots. A sparse gradient moves only the rows that it touches."""
        leaves, gradients = tree.flatten(params), tree.flatten(grads)
        if leaves.keys() != gradients.keys():
            raise refuse(f"params and grads differ in these paths: {sorted(leaves.keys() ^ gradients.keys())}")
        new_slots = dict(slots["slots"])
        for path, leaf in leaves.items():
            if rule := self._rule_for(path, leaf):
                leaves[path], new_slots[path] = rule._apply(
                    operand(leaf), gradients[path], new_slots[path], slots["step"]
                )
        return tree.unflatten(params, leaves), {"step": slots["step"] + 1, "slots": new_slots}

    def _check(self, paths: list[str]) -> None:
        pass

    def _rule_for(self, path: str, leaf: Any) -> "_RowRule | None":
        raise NotImplementedError


class _RowRule(Optimizer):
    """`step` counts the updates before this one. It gets no float16, in which `eps` and small squares would be 0."""

    def _init(self, param: Array) -> Any:
        return ()

    def _first_slots(self, param: Array) -> Any:
        return self._init(no_half(param))

    def _update(self, rows: Array, grad: Array, slots: Any, step: Array) -> tuple[Array, Any]:
        raise NotImplementedError

    def _is_lazy(self) -> bool:
        return True

    def _rule_for(self, path: str, leaf: Any) -> "_RowRule | None":
        return self if (leaf if hasattr(leaf, "dtype") else np.asarray(leaf)).dtype.kind == "f" else None

    def _apply(self, param: Array, grad: Any, slots: Any, step: Array) -> tuple[Array, Any]:
        flat = {path: operand(slot) for path, slot in tree.flatten(slots).items()}
        if (grad.shape if isinstance(grad, SparseRows) else dims(grad)) != dims(param):
            raise refuse(f"a gradient of shape {np.shape(grad)} does not fit a parameter of shape {dims(param)}")

        def rule(g: Array, old: list[Array]) -> list[Array]:
            given = tree.unflatten(slots, dict(zip(flat, old[1:], strict=True)))
            rows, new = self._update(no_half(old[0]), no_half(g), given, step)
            new = tree.flatten(new)
            if new.keys() != flat.keys():
                raise refuse(f"an update rule was given the slots {list(flat)}, and returned {list(new)}")
            made = zip([rows, *(new[path] for path in flat)], old, strict=True)
            return [_like(before, operand(after)) for after, before in made]

        tables = [param, *flat.values()]
        if isinstance(grad, SparseRows) and self._is_lazy():
            made = sparse_apply(rule, grad, tables)
        else:
            made = rule(operand(dense(grad)).astype(param.dtype, copy=False), [table.copy() for table in tables])
        return made[0], tree.unflatten(slots, dict(zip(flat, made[1:], strict=True)))


def _like(old: Array, new: Array) -> Array:
    if new.ndim and not fits(dims(new), dims(old)):
        raise refuse(f"an update rule gave the shape {dims(new)} in place of {dims(old)}".replace("None", "rows"))
    return new.astype(old.dtype, copy=False) if dims(new) == dims(old) else np.full_like(old, new)


def _rate(lr: Rate, step: Array, dtype: Any) -> Array:
    if not callable(lr):
        return float(lr)
    rate = scheduled(lr, step)
    return rate.astype(dtype) if active() else rate


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise TraceError(message)


@dataclass(frozen=True)
class _WithRate(_RowRule):
    lr: Rate

    def __post_init__(self) -> None:
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            if name == "lr_power":
                _require(isinstance(value, Real) and float(value) <= 0, f"lr_power is a number up to 0, not {value!r}")
            elif name not in ("betas", "lazy") and not (name == "lr" and callable(value)):
                kinds = "a number that is not negative" + ", or a function of the step" * (name == "lr")
                _require(isinstance(value, Real) and 0 <= float(value) < math.inf, f"{name} is {kinds}; got {value!r}")


@dataclass(frozen=True)
class SGD(_WithRate):
    """PyTorch's SGD."""

    momentum: float = 0

    def _init(self, param: Array) -> Any:
        return {"velocity": np.zeros_like(param)} if self.momentum else {}

    def _update(self, rows: Array, grad: Array, slots: Any, step: Array) -> tuple[Array, Any]:
        if self.momentum:
            slots = {"velocity": flushed(self.momentum * slots["velocity"] + grad)}
        return rows - _rate(self.lr, step, rows.dtype) * slots.get("velocity", grad), slots


@dataclass(frozen=True)
class Adagrad(_WithRate):
    """PyTorch's Adagrad, whose accumulator starts at `initial`."""

    initial: float = 0.1
    eps: float = 1e-10

    def _init(self, param: Array) -> Any:
        return {"squares": np.full_like(param, self.initial)}

    def _update(self, rows: Array, grad: Array, slots: Any, step: Array) -> tuple[Array, Any]:
        squares = slots["squares"] + grad * grad
        return rows - _rate(self.lr, step, rows.dtype) * grad / (np.sqrt(squares) + self.eps), {"squares": squares}


@dataclass(frozen=True)
class RowwiseAdagrad(_WithRate):
    """FBGEMM's row-wise Adagrad: one accumulator for a row, which takes the mean of its squared gradient."""

    initial: float = 0.0
    eps: float = 1e-8

    def _init(self, param: Array) -> Any:
        return {"squares": np.full_like(param, self.initial, shape=param.shape[:1])}

    def _update(self, rows: Array, grad: Array, slots: Any, step: Array) -> tuple[Array, Any]:
        row = tuple(range(1, grad.ndim))
        squares = slots["squares"] + np.mean(grad * grad, axis=row)
        scale = _rate(self.lr, step, rows.dtype) / (np.sqrt(squares) + self.eps)
        return rows - np.expand_dims(scale, row) * grad, {"squares": squares}


@dataclass(frozen=True)
class Adam(_WithRate):
    """PyTorch's AdamW. Unless `lazy`, rows that a step does not touch move too, at the cost of the whole table."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    lazy: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(
            np.shape(self.betas) == (2,) and all(0 <= b < 1 for b in self.betas),
            f"betas are two numbers in [0, 1), not {self.betas}",
        )

    def _is_lazy(self) -> bool:
        return self.lazy

    def _init(self, param: Array) -> Any:
        return {"mean": np.zeros_like(param), "squares": np.zeros_like(param)}

    def _update(self, rows: Array, grad: Array, slots: Any, step: Array) -> tuple[Array, Any]:
        (first, second), lr = map(float, self.betas), _rate(self.lr, step, np.float64)
        mean = flushed(first * slots["mean"] + (1 - first) * grad)
        lost_in_eps = (1 - second) * (self.eps * float(np.finfo(rows.dtype).eps)) ** 2
        squares = flushed(second * slots["squares"] + (1 - second) * (grad * grad), lost_in_eps)
        size = (lr / (1 - first ** (step + 1))).astype(rows.dtype)
        spread = (1 / np.sqrt(1 - second ** (step + 1))).astype(rows.dtype)
        if self.weight_decay:
            rows = rows * operand(1 - lr * self.weight_decay).astype(rows.dtype)
        return rows - size * mean / (np.sqrt(squares) * spread + self.eps), {"mean": mean, "squares": squares}


@dataclass(frozen=True)
class Ftrl(_WithRate):
    """TensorFlow's Ftrl."""

    lr_power: float = -0.5
    initial: float = 0.1
    l1: float = 0.0
    l2: float = 0.0

    def _init(self, param: Array) -> Any:
        return {"squares": np.full_like(param, self.initial), "linear": np.zeros_like(param)}

    def _update(self, rows: Array, grad: Array, slots: Any, step: Array) -> tuple[Array, Any]:
        lr, squares = _rate(self.lr, step, rows.dtype), slots["squares"] + grad * grad
        power, rests = squares**-self.lr_power, lr == 0  # the formula divides by the rate, so 0 changes nothing
        linear = slots["linear"] + grad - (power - slots["squares"] ** -self.lr_power) / (lr + rests) * rows
        moved = (self.l1 * np.sign(linear) - linear) / (power / (lr + rests) + 2 * self.l2)
        new = {"squares": squares, "linear": linear}
        rows = np.where(rests, rows, np.where(np.abs(linear) > self.l1, moved, 0))
        return rows, {name: np.where(rests, slots[name], slot) for name, slot in new.items()}


class Rule(_RowRule):
    """Your own: `init(param) -> slots` and `update(rows, grad, slots, step) -> (rows, slots)`, in NumPy.

    `step` counts from 0. For a sparse gradient, each slot needs a row for each of the table's.
    """

    def __init__(self, init: Callable[[Any], Any], update: Callable[[Any, Any, Any, Any], tuple[Any, Any]]) -> None:
        _require(callable(init) and callable(update), "a Rule takes two functions, init and update")
        self._functions = init, update

    def _init(self, param: Array) -> Any:
        return self._functions[0](param)

    def _update(self, rows: Array, grad: Array, slots: Any, step: Array) -> tuple[Array, Any]:
        result = self._functions[1](rows, grad, slots, step)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise refuse("an update rule must return a pair: the new rows, and the new slots")
        return result[0], result[1]


class ByPath(Optimizer):
    """An optimiser for each `fnmatch` pattern of paths. The first match wins, and `None` freezes."""

    def __init__(self, optimizers: Mapping[str, Optimizer | None]) -> None:
        valid = isinstance(optimizers, Mapping) and all(
            isinstance(pattern, str) and isinstance(x, Optimizer | None) for pattern, x in optimizers.items()
        )
        _require(valid, f"ByPath takes a dict from patterns to optimisers or None; got {optimizers!r}")
        self._optimizers = dict(optimizers)

    def _check(self, paths: list[str]) -> None:
        left = paths
        for pattern in self._optimizers:
            later = [path for path in left if not matches(path, pattern)]
            if len(later) == len(left) and pattern != "*":
                used = any(matches(path, pattern) for path in paths)
                _require(used, f"the pattern {pattern!r} matches no parameter; the paths are {paths[:20]}")
                warn(f"the pattern {pattern!r} does nothing, since the first match wins; put it before the wider ones")
            left = later

    def _rule_for(self, path: str, leaf: Any) -> _RowRule | None:
        for pattern, optimizer in self._optimizers.items():
            if matches(path, pattern):
                return optimizer._rule_for(path, leaf) if optimizer else None
        raise TraceError(f'no pattern matches the parameter {path!r}; add one, such as "*", with None to freeze it')


def clip_by_global_norm(grads: Any, max_norm: float) -> Any:
    """`grads` scaled by `max_norm / max(norm, max_norm)`. Sparse ones stay sparse."""
    is_number = not callable(max_norm) and dims(max_norm) == ()
    _require(is_number and (not isinstance(max_norm, Real) or float(max_norm) > 0), "max_norm must be above 0")
    leaves = [leaf if isinstance(leaf, SparseRows) else operand(leaf) for leaf in tree.flatten(grads).values()]
    squares = [np.square(stored_values(no_half(leaf))).sum() for leaf in leaves if leaf.dtype.kind == "f"]
    scale = 1 / np.maximum(np.sqrt(sum(squares)) / max_norm, 1)

    def scaled(x: Any) -> Any:
        if x.dtype == np.float16:  # the scale may be too small for it
            return scaled(no_half(x)).astype(x.dtype)
        return x * scale.astype(x.dtype) if x.dtype.kind == "f" else x

    results = map(scaled, leaves)
    return tree.map_leaves(lambda _: next(results), grads)
