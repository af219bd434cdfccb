"""Element-wise ops as LLVM instructions on short vectors. They round as NumPy does: nothing is fused or reordered."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from llvmlite import binding, ir

from sparcel.graph.alignment import PICKS, REDUCTIONS
from sparcel.graph.ir import Node, read_inputs
from sparcel.graph.ops.reduction import limits

Lanes = Any  # an LLVM value of a vector type
Emitters = Mapping[str, Callable[..., Lanes]]  # for each op, from a builder and the operands that it reads
HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_FLOATS = {SINGLE: ir.FloatType(), np.dtype(np.float64): ir.DoubleType()}
_REDUCERS = {"Prod": "Mul", "Max": "Maximum", "Min": "Minimum"}
WORD, INT, BYTE = ir.IntType(64), ir.IntType(32), ir.IntType(8)


def element(dtype: np.dtype) -> ir.Type:
    """A boolean is one bit here, and a byte in memory. A float16 is only its bits."""
    return _FLOATS.get(dtype) or ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def power_of_two(most: int) -> int:
    return 1 << (most.bit_length() - 1)


def shuffled(b: ir.IRBuilder, x: Lanes, positions: Sequence[int], beyond: float = 0) -> Lanes:
    """A position past the end gives `beyond`."""
    chosen = [min(position, x.type.count) for position in positions]
    return b.shuffle_vector(x, x.type([beyond] * x.type.count), ir.VectorType(INT, len(chosen))(chosen))


def end_to_end(b: ir.IRBuilder, parts: Sequence[Lanes]) -> Lanes:
    """Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = end_to_end(b, parts[: len(parts) // 2]), end_to_end(b, parts[len(parts) // 2 :])
    return b.shuffle_vector(first, second, ir.VectorType(INT, 2 * first.type.count)([*range(2 * first.type.count)]))


def transposed(b: ir.IRBuilder, rows: Sequence[Lanes]) -> Sequence[Lanes]:
    """The entries of the transpose, in as many vectors. Each zip moves a bit of the row's number into the column's."""
    size, half = rows[0].type.count, len(rows) // 2
    zips = [ir.VectorType(INT, size)([start + k // 2 + k % 2 * size for k in range(size)]) for start in (0, size // 2)]
    for _ in range(half.bit_length() if size > 1 else 0):
        rows = [b.shuffle_vector(rows[k], rows[half + k], order) for k in range(half) for order in zips]
    return rows


def spread(b: ir.IRBuilder, x: Any, lanes: int) -> Lanes:
    """A scalar in every lane."""
    return shuffled(b, b.insert_element(ir.VectorType(x.type, 1)(None), x, INT(0)), [0] * lanes)


def reduced(b: ir.IRBuilder, node: Node, *terms: Lanes) -> Lanes:
    """Some of the node's terms as one."""
    return reduce(partial(_BY_KIND[node.outputs[0].dtype.kind][_REDUCERS.get(node.op, "Add")], b), terms)


def neutral(node: Node) -> float:
    """What the node gives for no terms."""
    low, high = limits(node.outputs[0].dtype)
    return {"Prod": 1, "Max": low, "Min": high}.get(node.op, 0)


def declared(b: ir.IRBuilder, name: str, result: ir.Type, *parameters: ir.Type) -> ir.Function:
    return b.module.globals.get(name) or ir.Function(b.module, ir.FunctionType(result, parameters), name)


def builtin(name: str, b: ir.IRBuilder, *xs: Lanes) -> Lanes:
    kind = xs[0].type
    return b.call(declared(b, f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *[kind] * len(xs)), xs)


def _compare(relation: str, b: ir.IRBuilder, x: Lanes, y: Lanes) -> Lanes:
    return (b.fcmp_unordered if relation == "!=" else b.fcmp_ordered)(relation, x, y)


def _extreme(relation: str, b: ir.IRBuilder, x: Lanes, y: Lanes) -> Lanes:
    """The inner choice is one instruction on x86."""
    return b.select(_compare("!=", b, x, x), x, b.select(_compare(relation, b, x, y), x, y))


def _sign(b: ir.IRBuilder, x: Lanes) -> Lanes:
    above, below = (b.uitofp(_compare(relation, b, x, x.type(None)), x.type) for relation in "><")
    return b.select(_compare("!=", b, x, x), x, b.fsub(above, below))


def cast(b: ir.IRBuilder, x: Lanes, old: np.dtype, new: np.dtype) -> Lanes:
    if old == new:
        return x
    halves, singles = (ir.VectorType(kind, x.type.count) for kind in (ir.HalfType(), ir.FloatType()))
    if old == HALF:
        return cast(b, b.fpext(b.bitcast(x, halves), singles), SINGLE, new)
    if new == HALF:
        return b.bitcast(b.fptrunc(cast(b, x, old, SINGLE), halves), ir.VectorType(element(HALF), x.type.count))
    if new.kind == "b":
        return (b.fcmp_unordered if old.kind == "f" else b.icmp_unsigned)("!=", x, x.type(None))
    if new.kind != "f":
        return _as_integers(b, x, old, new)
    convert = {"f": b.fpext if new.itemsize > old.itemsize else b.fptrunc, "i": b.sitofp}.get(old.kind, b.uitofp)
    return convert(x, ir.VectorType(element(new), x.type.count))


def _as_integers(b: ir.IRBuilder, x: Lanes, old: np.dtype, new: np.dtype) -> Lanes:
    if old.kind == "f":  # by way of a signed type, so that a value just out of range wraps round, as NumPy's does
        old = np.promote_types(new, np.int32) if new != np.uint64 else new
        signed = b.fptosi(x, wide := ir.VectorType(element(old), x.type.count))
        x = signed if old.kind == "i" else b.select(_compare("<", b, x, x.type(None)), signed, b.fptoui(x, wide))
    kind, growth = ir.VectorType(element(new), x.type.count), element(new).width - element(old).width
    return (b.trunc if growth < 0 else b.sext if old.kind == "i" else b.zext)(x, kind) if growth else x


def _picked(b: ir.IRBuilder, positions: Lanes, ids: Lanes, x: Lanes) -> Lanes:
    return b.select(b.icmp_signed("==", positions, ids), x, x.type(None))


_RELATIONS = {"Equal": "==", "NotEqual": "!=", "Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">="}
_TERMS = dict.fromkeys(REDUCTIONS, lambda b, x: x)  # these and Contract give one term, and loops reduce them
_BITWISE = {"BitwiseAnd": ir.IRBuilder.and_, "BitwiseOr": ir.IRBuilder.or_, "BitwiseXor": ir.IRBuilder.xor}
_ON_FLOATS: dict[str, Callable[..., Lanes]] = {
    "Add": ir.IRBuilder.fadd,
    "Sub": ir.IRBuilder.fsub,
    "Mul": ir.IRBuilder.fmul,
    "Div": ir.IRBuilder.fdiv,
    "Neg": ir.IRBuilder.fneg,
    "Square": lambda b, x: b.fmul(x, x),
    "Reciprocal": lambda b, x: b.fdiv(x.type([1] * x.type.count), x),
    **{op: partial(builtin, op.lower()) for op in ("Sqrt", "Floor", "Ceil", "Trunc", "Rint", "Copysign")},
    "Abs": partial(builtin, "fabs"),
    "Sign": _sign,
    "Maximum": partial(_extreme, ">"),
    "Minimum": partial(_extreme, "<"),
    **{op: partial(_compare, relation) for op, relation in _RELATIONS.items()},
    "Isfinite": lambda b, x: _compare("==", b, b.fsub(x, x), x.type(None)),
    "Isnan": lambda b, x: _compare("!=", b, x, x),
    "Isinf": lambda b, x: _compare("==", b, builtin("fabs", b, x), x.type([np.inf] * x.type.count)),
    "Signbit": lambda b, x: _compare("<", b, builtin("copysign", b, x.type([1] * x.type.count), x), x.type(None)),
    **_TERMS,
    "Contract": ir.IRBuilder.fmul,
}


def _on_integers(compare: Callable[..., Lanes]) -> dict[str, Callable[..., Lanes]]:
    """`compare(builder, relation, x, y)` knows whether they have a sign."""

    def ordered(relation: str, b: ir.IRBuilder, x: Lanes, y: Lanes) -> Lanes:
        return compare(b, relation, x, y)

    return {
        "Add": ir.IRBuilder.add,
        "Sub": ir.IRBuilder.sub,
        "Mul": ir.IRBuilder.mul,
        "Neg": ir.IRBuilder.neg,
        "Square": lambda b, x: b.mul(x, x),
        "Abs": lambda b, x: b.select(compare(b, "<", x, x.type(None)), b.neg(x), x),
        "Maximum": lambda b, x, y: b.select(compare(b, ">", x, y), x, y),
        "Minimum": lambda b, x, y: b.select(compare(b, "<", x, y), x, y),
        "Invert": ir.IRBuilder.not_,
        **{op: partial(ordered, relation) for op, relation in _RELATIONS.items()},
        **_BITWISE,
        **_TERMS,
    }


_ON_BOOLEANS = _on_integers(ir.IRBuilder.icmp_unsigned) | {
    **{op.replace("Bitwise", "Logical"): emit for op, emit in _BITWISE.items()},
    "LogicalNot": ir.IRBuilder.not_,
    "Add": ir.IRBuilder.or_,
}
_BY_KIND: dict[str, Emitters] = {
    "f": _ON_FLOATS,
    "b": _ON_BOOLEANS,
    "i": _on_integers(ir.IRBuilder.icmp_signed),
    "u": _on_integers(ir.IRBuilder.icmp_unsigned),
}


def instructions_for(node: Node, library: Emitters) -> Callable[..., Lanes] | None:
    """What emits the node, with transcendental functions from `library`; None if it is left to NumPy."""
    given = [value.dtype for value in read_inputs(node)]
    if len(node.outputs) != 1 or not given:
        return None
    old, new = given[-1], node.outputs[0].dtype
    if HALF in (old, new) and not _takes_halves(node, old):
        return None
    if node.op in ("Cast", "Broadcast", "Reshape"):
        return lambda b, x: cast(b, x, old, new)
    if node.op in PICKS:  # loops give it each lane's position, and then the operands
        return _picked if new in _FLOATS else None
    if node.op == "Where":
        return ir.IRBuilder.select if given == [np.dtype(bool), new, new] else None
    table = _ON_FLOATS | dict(library) if old.kind == "f" else _BY_KIND[old.kind]
    if set(given) != {old} or not (emit := table.get(node.attrs["reducer"] if node.op == "Combine" else node.op)):
        return None
    emit = partial(_in_singles, emit, new) if old == HALF else emit
    return (lambda b, *xs: reduce(partial(emit, b), xs)) if node.op == "Combine" else emit


def _takes_halves(node: Node, old: np.dtype) -> bool:
    """Not a sum, which NumPy rounds in its own way, nor a float64, which would be rounded twice."""
    return _converts_halves() and node.op not in (*REDUCTIONS, "Contract") and old != np.float64


@cache
def _converts_halves() -> bool:
    """Without the instructions, LLVM would call a library that is not loaded."""
    return bool(binding.get_host_cpu_features().get("f16c"))


def _in_singles(emit: Callable[..., Lanes], new: np.dtype, b: ir.IRBuilder, *xs: Lanes) -> Lanes:
    result = emit(b, *(cast(b, x, HALF, SINGLE) for x in xs))
    return cast(b, result, SINGLE, HALF) if new == HALF else result
