"""Element-wise ops as LLVM instructions on short vectors. They round as NumPy does: nothing is fused or reordered."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from sparcel.graph.ir import Node, read_inputs

Lanes = Any  # an LLVM value of a vector type
_FLOATS = {np.dtype(np.float32): ir.FloatType(), np.dtype(np.float64): ir.DoubleType()}
_INT = ir.IntType(32)


def element(dtype: np.dtype) -> ir.Type:
    """A boolean is one bit here, and a byte in memory."""
    return _FLOATS.get(dtype) or ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def shuffled(b: ir.IRBuilder, x: Lanes, positions: list[int]) -> Lanes:
    """A position past the end gives zero."""
    chosen = [min(position, x.type.count) for position in positions]
    return b.shuffle_vector(x, x.type(None), ir.VectorType(_INT, len(chosen))(chosen))


def total(b: ir.IRBuilder, x: Lanes) -> Lanes:
    """By folding in halves: a fixed order, whatever the CPU's own vectors hold."""
    while half := x.type.count // 2:
        x = b.fadd(shuffled(b, x, [*range(half)]), shuffled(b, x, [*range(half, 2 * half)]))
    return x


def _declared(b: ir.IRBuilder, name: str, result: ir.Type, *parameters: ir.Type) -> ir.Function:
    return b.module.globals.get(name) or ir.Function(b.module, ir.FunctionType(result, parameters), name)


def _builtin(name: str, b: ir.IRBuilder, x: Lanes) -> Lanes:
    return b.call(_declared(b, f"llvm.{name}.v{x.type.count}{x.type.element.intrinsic_name}", x.type, x.type), [x])


def _from_libm(name: str, b: ir.IRBuilder, *xs: Lanes) -> Lanes:
    kind, result = xs[0].type.element, xs[0]
    function = _declared(b, name + "f" * (kind == ir.FloatType()), kind, *[kind] * len(xs))
    for lane in map(_INT, range(result.type.count)):
        result = b.insert_element(result, b.call(function, [b.extract_element(x, lane) for x in xs]), lane)
    return result


def _compare(relation: str, b: ir.IRBuilder, x: Lanes, y: Lanes) -> Lanes:
    return (b.fcmp_unordered if relation == "!=" else b.fcmp_ordered)(relation, x, y)


def _extreme(relation: str, b: ir.IRBuilder, x: Lanes, y: Lanes) -> Lanes:
    return b.select(b.or_(_compare(relation, b, x, y), _compare("!=", b, x, x)), x, y)


def _sign(b: ir.IRBuilder, x: Lanes) -> Lanes:
    above, below = (b.uitofp(_compare(relation, b, x, x.type(None)), x.type) for relation in "><")
    return b.select(_compare("!=", b, x, x), x, b.fsub(above, below))


def _cast(b: ir.IRBuilder, x: Lanes, old: np.dtype, new: np.dtype) -> Lanes:
    if old == new:
        return x
    if new.kind == "b":
        return (b.fcmp_unordered if old.kind == "f" else b.icmp_unsigned)("!=", x, x.type(None))
    convert = {"f": b.fpext if new.itemsize > old.itemsize else b.fptrunc, "i": b.sitofp}.get(old.kind, b.uitofp)
    return convert(x, ir.VectorType(element(new), x.type.count))


_RELATIONS = {"Equal": "==", "NotEqual": "!=", "Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">="}
_IN_LIBM = ("Pow", "Exp", "Exp2", "Expm1", "Log", "Log2", "Log10", "Log1p", "Cbrt", "Sin", "Cos", "Tanh", "Hypot")
_ON_FLOATS: dict[str, Callable[..., Lanes]] = {
    "Add": ir.IRBuilder.fadd,
    "Sub": ir.IRBuilder.fsub,
    "Mul": ir.IRBuilder.fmul,
    "Div": ir.IRBuilder.fdiv,
    "Neg": ir.IRBuilder.fneg,
    "Square": lambda b, x: b.fmul(x, x),
    "Sqrt": partial(_builtin, "sqrt"),
    "Abs": partial(_builtin, "fabs"),
    "Sign": _sign,
    "Maximum": partial(_extreme, ">"),
    "Minimum": partial(_extreme, "<"),
    **{op: partial(_compare, relation) for op, relation in _RELATIONS.items()},
    **{op: partial(_from_libm, op.lower()) for op in _IN_LIBM},
    "Sum": lambda b, x: x,  # these two give one term, and loops add them up
    "Contract": ir.IRBuilder.fmul,
}
_ON_BOOLEANS: dict[str, Callable[..., Lanes]] = {
    **dict.fromkeys(("LogicalAnd", "BitwiseAnd"), ir.IRBuilder.and_),
    **dict.fromkeys(("LogicalOr", "BitwiseOr"), ir.IRBuilder.or_),
    **dict.fromkeys(("LogicalNot", "Invert"), lambda b, x: b.xor(x, x.type([1] * x.type.count))),
}


def instructions_for(node: Node) -> Callable[..., Lanes] | None:
    """What emits the node, given a builder and the operands that it reads; None if it is left to NumPy."""
    given = [value.dtype for value in read_inputs(node)]
    if len(node.outputs) != 1 or not given or np.dtype(np.float16) in given:
        return None
    old, new = given[-1], node.outputs[0].dtype
    if new not in _FLOATS and new.kind != "b":
        return None
    if node.op in ("Cast", "Broadcast", "Reshape"):
        return lambda b, x: _cast(b, x, old, new)
    if node.op == "Where":
        return ir.IRBuilder.select if given == [np.dtype(bool), new, new] else None
    table = _ON_FLOATS if old in _FLOATS else _ON_BOOLEANS if old.kind == "b" else {}
    if set(given) != {old}:
        return None
    if node.op == "Combine" and (pairwise := table.get(node.attrs["reducer"])):
        return lambda b, *xs: reduce(partial(pairwise, b), xs)
    return table.get(node.op)
