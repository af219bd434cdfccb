"""Assignments and optimisers. Each formula serves the dense, the sparse and the resource form of its op."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.dataflow.order import kind
from sparcel.graph.ir import Node, Value
from sparcel.graph.sparse import SparseRows
from sparcel.graph.sparse_apply import sparse_apply
from sparcel.graph.tensorflow.rules.indexing import scattered, scattered_nd, strided_assign
from sparcel.graph.tensorflow.rules.segments import last_written
from sparcel.graph.tensorflow.rules.sizes import filled
from sparcel.graph.tensorflow.rules.table import RULES, Cell, check, flat, positions, read, rule, rules, walk
from sparcel.graph.tracer import Tracer, bind, dims, is_traced, with_dims
from sparcel.graph.types import FULL_FLOATS, Array, Type, fits
from sparcel.graph.underflow import without_subnormals

Formula = Callable[..., Sequence[Array]]
_GRADIENTS: dict[str, tuple[int, int]] = {}  # for each op that adds rows up, which inputs are the rows and their ids


def without_merging(node: Node) -> tuple[Sequence[Value], bool]:
    """A node's inputs, and whether it has to merge repeated ids itself.

    TensorFlow merges them with Unique and UnsortedSegmentSum before a sparse update. SparseApply does that too,
    after the replicas' rows are joined, so it takes what went into those two.
    """
    inputs = list(node.inputs)
    if kind(node) in _GRADIENTS and len(inputs) > max(_GRADIENTS[kind(node)]):
        at_rows, at_ids = _GRADIENTS[kind(node)]
        total, unique = inputs[at_rows].node, inputs[at_ids].node
        merged = (kind(total), kind(unique)) == ("UnsortedSegmentSum", "Unique")
        if merged and (inputs[at_ids], *total.inputs[1:2]) == unique.outputs:
            inputs[at_rows], inputs[at_ids] = total.inputs[0], unique.inputs[0]
            return inputs, True
    return inputs, False


def _before_merging(ids: Array, rows: Array) -> tuple[Array, Array, bool]:
    """The same for the gradient of a sparse segment op, which comes merged and sorted. Also whether it was that."""
    if is_traced(ids) and is_traced(rows) and (merge := rows.value.node).op == "MergeRows" and len(merge.inputs) == 2:
        given = ids.value.node.inputs[0] if ids.value.node.op == "Cast" else ids.value
        if given is merge.outputs[0]:
            return Tracer(rows.recorder, merge.inputs[0]), Tracer(rows.recorder, merge.inputs[1]), True
    return ids, rows, False


def _assign(variable: Cell, new: Array) -> Cell:
    old = variable.value
    if not fits(dims(new), dims(old)) or new.dtype != old.dtype:
        raise ValueError(f"a variable of type {Type(dims(old), old.dtype)} cannot become {Type(dims(new), new.dtype)}")
    variable.value = with_dims(new, dims(old))
    return variable


def _assign_all(variables: Sequence[Cell], values: Sequence[Array]) -> Cell:
    for variable, new in zip(variables, values, strict=True):
        _assign(variable, new)
    return variables[0]


def _on_rows(formula: Formula, variables: Sequence[Cell], ids: Array, rows: Array) -> Cell:
    """`formula(gradient rows, rows of each variable)`, for checked ids."""
    table = variables[0].value
    rows = bind("Broadcast", rows, bind("Gather", table, ids)) if not rows.ndim else rows
    return _assign_all(variables, sparse_apply(formula, SparseRows._of([(ids, rows)], table), [*map(read, variables)]))


def _has_just_decayed(x: Array) -> bool:
    """As a slot of Adam has, whatever rows its gradient touches."""
    return isinstance(x, Tracer) and x.value.node.op == "Mul" and x.dtype in FULL_FLOATS


def _add_rows(move: np.ufunc, variable: Cell, ids: Array, rows: Array) -> Cell:
    ids, rows, _ = _before_merging(ids, rows)
    ids = positions(ids, variable.value.shape[0])
    if not (rows.ndim and _has_just_decayed(variable.value)):
        return _on_rows(lambda g, old: [move(old[0], g)], [variable], ids, rows)
    change, scaled = bind("Scatter", variable.first, ids, rows), variable.value
    old = bind("Mul", *(Tracer(scaled.recorder, x) for x in scaled.value.node.inputs))  # again, to join its loop
    return _assign(variable, without_subnormals(move(old, change)))


def _scatter(how: str, variable: Cell, ids: Array, rows: Array) -> Cell:
    if how in ("Add", "Sub"):
        return _add_rows(np.add if how == "Add" else np.subtract, variable, ids, rows)
    ids = positions(ids, variable.value.shape[0])
    if how == "Update" and rows.ndim:
        return _on_rows(lambda g, old: [g], [variable], last_written(ids.reshape(-1)), flat(rows, ids.ndim))
    return _assign(variable, scattered(how, variable.value, ids, rows))


def _scatter_nd(how: str, variable: Cell, indices: Array, rows: Array) -> Cell:
    return _assign(variable, scattered_nd(how, variable.value, indices, rows))


for _how in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max"):
    rule(f"Scatter{_how} ResourceScatter{_how}", writes=1)(partial(_scatter, _how))
    if _how not in ("Mul", "Div"):
        rule(f"ScatterNd{_how} ResourceScatterNd{_how}", writes=1)(partial(_scatter_nd, _how))
_GRADIENTS.update(dict.fromkeys(["ScatterAdd", "ScatterSub", "ResourceScatterAdd", "ResourceScatterSub"], (2, 1)))
rules(
    {
        "Assign AssignVariableOp": _assign,
        "AssignAdd AssignAddVariableOp": lambda variable, x: _assign(variable, variable.value + x),
        "AssignSub AssignSubVariableOp": lambda variable, x: _assign(variable, variable.value - x),
    },
    writes=1,
)
rule("StridedSliceAssign ResourceStridedSliceAssign", attrs=" ".join(RULES["StridedSlice"].attrs), writes=1)(
    lambda variable, *xs, **masks: _assign(variable, strided_assign(variable.value, *xs, **masks))
)
rules(
    {
        "ReadVariableOp DestroyTemporaryVariable": lambda x: x,
        "IsVariableInitialized VarIsInitializedOp": lambda x: np.True_,
        "TemporaryVariable": lambda *, shape, dtype: walk().cell(filled(shape, 0, dtype)),
    }
)


@rule("Variable VariableV2 VarHandleOp")
def _unusable_variable(*, why: str = "its shape or its dtype is not supported") -> None:
    raise ValueError(f"the variable has no first value: {why}")


def _optimiser(name: str, slots: int, sparse: bool = True) -> Callable[[Formula], Formula]:
    """Declare the ops of a formula, which takes their inputs in order and gives the new variable and slots."""

    def declare(formula: Formula) -> Formula:
        parameters = inspect.signature(formula).parameters
        count, at = slots + 1, list(parameters).index("g")
        at_ids = at + 1
        attrs = " ".join(name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY)

        def dense_form(*inputs: Any, **options: Any) -> Cell:
            x, *others = formula(*map(read, inputs), **options)
            return _assign_all(inputs[:count], [x, *map(without_subnormals, others)])  # as TensorFlow has them

        def sparse_form(*inputs: Any, merges: bool, **options: Any) -> Cell:
            ids, rows, was_merged = _before_merging(inputs[at_ids], inputs[at])
            ids, others = positions(ids, inputs[0].value.shape[0]), [*inputs[:at_ids], *inputs[at_ids + 1 :]]
            if not (merges or was_merged):  # TensorFlow would apply the formula once for each time that an id comes
                check(last_written(ids) >= 0, "a sparse update has repeated ids that were not merged first")

            def on_rows(g: Array, old: list[Array]) -> Sequence[Array]:
                return formula(*old, *others[count:at], g, *others[at + 1 :], **options)

            return _on_rows(on_rows, inputs[:count], ids, rows)

        for prefix in ("", "Resource"):
            rule(f"{prefix}Apply{name}", attrs=attrs, writes=count)(dense_form)
            if sparse:
                rule(f"{prefix}SparseApply{name}", attrs=attrs, writes=count)(sparse_form)
                _GRADIENTS[f"{prefix}SparseApply{name}"] = (at, at_ids)
        return formula

    return declare


_optimiser("GradientDescent", 0, sparse=False)(lambda x, rate, g: [x - rate * g])


@_optimiser("Momentum", 1)
def _momentum(
    x: Array, speed: Array, rate: Array, g: Array, momentum: Array, *, use_nesterov: bool = False
) -> list[Array]:
    speed = speed * momentum + g
    return [x - (g * rate + speed * momentum * rate if use_nesterov else speed * rate), speed]


@_optimiser("KerasMomentum", 1)
def _keras_momentum(
    x: Array, speed: Array, rate: Array, g: Array, momentum: Array, *, use_nesterov: bool = False
) -> list[Array]:
    speed = speed * momentum - g * rate
    return [x + (speed * momentum - g * rate if use_nesterov else speed), speed]


@_optimiser("AdagradV2", 1)
def _adagrad(
    x: Array, squares: Array, rate: Array, epsilon: Array, g: Array, *, update_slots: bool = True
) -> list[Array]:
    squares = squares + g * g if update_slots else squares
    return [x - g * rate / (np.sqrt(squares) + epsilon), squares]


_optimiser("Adagrad", 1)(
    lambda x, squares, rate, g, *, update_slots=True: _adagrad(x, squares, rate, 0, g, update_slots=update_slots)
)


@_optimiser("Adam", 2, sparse=False)
def _adam(
    x: Array, m: Array, v: Array, power1: Array, power2: Array, rate: Array, beta1: Array, beta2: Array,
    epsilon: Array, g: Array, *, use_nesterov: bool = False,
) -> list[Array]:  # fmt: skip
    m, v = m + (g - m) * (1 - beta1), v + (g * g - v) * (1 - beta2)
    direction = g * (1 - beta1) + beta1 * m if use_nesterov else m
    return [x - direction * (rate * np.sqrt(1 - power2) / (1 - power1)) / (np.sqrt(v) + epsilon), m, v]


@_optimiser("RMSProp", 2)
def _rms_prop(
    x: Array, squares: Array, speed: Array, rate: Array, rho: Array, momentum: Array, epsilon: Array, g: Array
) -> list[Array]:
    squares = squares + (g * g - squares) * (1 - rho)
    speed = speed * momentum + g * rate / np.sqrt(squares + epsilon)
    return [x - speed, squares, speed]


@_optimiser("Adadelta", 2)
def _adadelta(x: Array, squares: Array, moves: Array, rate: Array, rho: Array, epsilon: Array, g: Array) -> list[Array]:
    squares = squares * rho + g * g * (1 - rho)
    move = np.sqrt(moves + epsilon) / np.sqrt(squares + epsilon) * g
    return [x - move * rate, squares, moves * rho + move * move * (1 - rho)]


@_optimiser("FtrlV2", 2)
def _ftrl(
    x: Array, squares: Array, linear: Array, g: Array, rate: Array, l1: Array, l2: Array, shrinkage: Array,
    power: Array, *, multiply_linear_by_lr: bool = False,
) -> list[Array]:  # fmt: skip
    grown, scale = squares + g * g, rate if multiply_linear_by_lr else 1
    linear = linear + (g + 2 * shrinkage * x) * scale - (grown**-power - squares**-power) * (scale / rate) * x
    quadratic = (grown**-power / rate + 2 * l2) * scale
    return [
        np.where(np.abs(linear) > l1 * scale, (l1 * scale * np.sign(linear) - linear) / quadratic, 0),
        grown,
        linear,
    ]


_optimiser("Ftrl", 2)(
    lambda x, squares, linear, g, rate, l1, l2, power, *, multiply_linear_by_lr=False: _ftrl(
        x, squares, linear, g, rate, l1, l2, 0, power, multiply_linear_by_lr=multiply_linear_by_lr
    )
)
