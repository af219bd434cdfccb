"""Functions such as exp in compiled loops, from the C library: a lane at a time, or a vector at a time.

Update rules take them by lane: vector code may round by the CPU's make, and a mirrored table's copies must agree.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from llvmlite import binding, ir

from sparcel.graph.alignment import TRANSCENDENTALS
from sparcel.graph.ir import Graph
from sparcel.graph.ops.elementwise import expit
from sparcel.graph.tracing import trace
from sparcel.graph.types import Array
from sparcel.runtime.lanes import Emitters, Lanes, declared, instructions_for, shuffled

_IN_LIBM = ["Pow", "Exp", "Exp2", "Expm1", "Log", "Log2", "Log10", "Log1p", "Cbrt", "Sin", "Cos", "Tanh"]
_IN_LIBM += ["Hypot", "Erf"]
_LIBRARY = "libmvec.so.1"
_VARIANTS = {"avx512dq": ("e", 64), "avx2": ("d", 32)}  # best first: a CPU's feature, its letter, a vector's bytes
_Variant = tuple[int, int]  # a function's address, and its lanes


def _is_single(x: Lanes) -> bool:
    return x.type.element == ir.FloatType()


def _by_lane(name: str, b: ir.IRBuilder, *xs: Lanes) -> Lanes:
    kind, result = xs[0].type.element, xs[0]
    function = declared(b, name + "f" * _is_single(result), kind, *[kind] * len(xs))
    for lane in map(ir.IntType(32), range(result.type.count)):
        result = b.insert_element(result, b.call(function, [b.extract_element(x, lane) for x in xs]), lane)
    return result


BY_LANE: Emitters = {op: partial(_by_lane, op.lower()) for op in _IN_LIBM}


@cache
def by_vector() -> Emitters:
    """Empty unless glibc has them all for this CPU. NumPy then runs them, outside the loop."""
    feature = next(filter(binding.get_host_cpu_features().get, _VARIANTS), None)
    if feature is None:
        return {}
    wanted = [op for op in TRANSCENDENTALS if op in _IN_LIBM]  # its others are slow at 0, or miss exact values
    try:
        library = ctypes.CDLL(_LIBRARY)
        plain = {op: partial(_by_vector, *(_variant(library, feature, op, size) for size in (4, 8))) for op in wanted}
    except (OSError, AttributeError):
        return {}
    guarded = plain | {"Exp": partial(_inlined, _exp, plain), "Log": partial(_inlined, _log, plain)}
    return guarded | {
        "Expit": partial(_inlined, expit, guarded),
        "LogAddExp": partial(_inlined, _log_add_exp, guarded),
    }


def _variant(library: ctypes.CDLL, feature: str, op: str, size: int) -> _Variant:
    """The function by its name in the vector ABI, for elements of `size` bytes."""
    letter, vector_bytes = _VARIANTS[feature]
    name = f"_ZGV{letter}N{vector_bytes // size}v_{op.lower()}{'f' * (size == 4)}"
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0, vector_bytes // size


def _by_vector(single: _Variant, double: _Variant, b: ir.IRBuilder, x: Lanes) -> Lanes:
    count, (address, lanes) = x.type.count, single if _is_single(x) else double
    kind, done = ir.VectorType(x.type.element, lanes), x
    function = b.inttoptr(ir.IntType(64)(address), ir.FunctionType(kind, [kind]).as_pointer())
    for start in range(0, count, kind.count):
        part = b.call(function, [shuffled(b, x, [min(start + k, count - 1) for k in range(kind.count)])])
        in_place = shuffled(b, part, [k % kind.count for k in range(count)])
        done = b.select(ir.VectorType(ir.IntType(1), count)([int(k < start) for k in range(count)]), done, in_place)
    return done


@cache
def _graph_of(function: Callable[..., Array], single: bool, arity: int) -> Graph:
    return trace(function, *[np.zeros((), np.float32 if single else np.float64)] * arity)


def _inlined(function: Callable[..., Array], library: Emitters, b: ir.IRBuilder, *xs: Lanes) -> Lanes:
    graph, kind = _graph_of(function, _is_single(xs[0]), len(xs)), xs[0].type
    found = dict(zip(graph.inputs, xs, strict=True))
    for node in graph.nodes:
        if node.op == "Const":
            found[node.outputs[0]] = kind([float(node.attrs["value"])] * kind.count)
        elif node.op != "Input":
            emit = instructions_for(node, library)
            assert emit
            found[node.outputs[0]] = emit(b, *(found[value] for value in node.inputs))
    return found[graph.outputs[0]]


# The library takes a slow path where exp underflows and log has no finite value, and masks make those common.
def _exp(x: Array) -> Array:
    vanishes = x < np.log(np.finfo(x.dtype).smallest_subnormal) - 1
    return np.where(vanishes, 0, np.exp(np.where(vanishes, 0, x)))


def _log(x: Array) -> Array:
    return np.where(x > 0, np.log(np.where(x > 0, x, 1)), np.where(x == 0, x.dtype.type(-np.inf), np.nan))


def _log_add_exp(x: Array, y: Array) -> Array:
    return np.maximum(x, y) + np.log1p(np.exp(np.where(x == y, 0, -np.abs(x - y))))
