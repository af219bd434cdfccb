"""Products that BLAS is slow at: many small matrices, operands that it would need copied, and a model's layers.

BLAS copies both operands into panels and clears the result first. That can pay with AVX2, if no side is short.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from llvmlite import binding
from threadpoolctl import ThreadpoolController

from sparcel.graph.alignment import is_large
from sparcel.graph.ir import Node
from sparcel.graph.ops.contraction import Labels, Product, as_matmul
from sparcel.graph.ops.reduction import FULL_ROW
from sparcel.graph.types import FULL_FLOATS
from sparcel.runtime import skipping, tiles
from sparcel.runtime.instructions import Fast, Kernel
from sparcel.runtime.nests import Nest, Operand, Registers, nest_of
from sparcel.runtime.pointers import LINE
from sparcel.runtime.subnormals import flushing

_FEWEST_TERMS, _CALL_TERMS = 1 << 18, 1 << 11  # that pay for compiling; and as long as one call of BLAS takes
_SHORT_SIDE = 128  # past this, several calls of BLAS or a copy cost no more than one call
_UNTHREADED_TERMS = 1 << 18  # BLAS gives no more than one thread to so few
_DOT_TERMS, _DOT_ROWS = 32, 16  # BLAS's dot products are at least so long; and so many rows pay for a transpose
_NARROW_ROWS = 32  # with more, tiles that leave half of each register idle lose to a BLAS that can fill them
_FAR_STRIDE = 8192  # bytes between a row's terms; past this they need fetching ahead, and multiples share cache sets
_WORTH_NESTING = 1 << 18  # elements of operands whose sizes change, so that each step works out a new nest


class Processor(NamedTuple):
    """One call of BLAS is slower if the rows, terms and columns are each at least `least`, and one is `short`.

    BLAS takes up to `dots` dot products of rows where they lie, and so is faster than copying one operand's transpose.
    """

    registers: Registers
    least: tuple[int, int, int]
    short: tuple[float, float, float] = (math.inf,) * 3
    dots: int = 0
    skips: bool = False  # whether its registers and first cache suit `skipping.py`


_AVX512 = Processor(Registers(32, 64), (6, 1, 16), dots=1200)
PROCESSORS = {
    ("avx512f", "avx512vbmi2"): _AVX512._replace(skips=True),
    ("avx512f",): _AVX512,
    ("avx2", "fma"): Processor(Registers(16, 32), (6, 1, FULL_ROW), short=(0, 64, 32)),
}


def _suits(nest: Nest, processor: Processor, alone: bool) -> bool:
    return alone and _beats_one_call(nest, processor) if nest.is_one_matrix else _is_awkward(nest, processor, alone)


def _beats_one_call(nest: Nest, processor: Processor) -> bool:
    matrix, stride = np.array(nest.matrix), abs(nest.inner[0].x)
    bears_far = stride % _FAR_STRIDE > 0 or nest.copies_strips(processor.registers)
    is_in_reach = stride <= _FAR_STRIDE or (processor.registers.nbytes == LINE and bears_far)
    is_enough = math.prod(nest.matrix) >= _FEWEST_TERMS and all(matrix >= processor.least)
    return is_enough and is_in_reach and any(matrix <= processor.short)


def _is_awkward(nest: Nest, processor: Processor, alone: bool) -> bool:
    """For BLAS. It takes the `shared` outer axes for more columns, and can lay its vectors along the rows too."""
    (rows, terms, columns), each = nest.matrix, math.prod(nest.matrix)
    shared = math.prod(axis.size for axis in nest.outer if not axis.x)
    if rows == 1 or nest.products * (each + _CALL_TERMS) < _FEWEST_TERMS:
        return False
    is_narrow = columns * nest.columns.out < processor.registers.nbytes
    are_dots = nest.dots_rows and terms >= _DOT_TERMS and rows * shared * columns <= processor.dots
    if are_dots and (rows < _DOT_ROWS or is_narrow):
        return False
    if columns < FULL_ROW:
        return shared == 1 and each <= _CALL_TERMS
    if nest.columns.x:  # BLAS would have matrices for each column
        return shared == 1 or terms == 1
    if is_narrow and rows > _NARROW_ROWS and (shared > 1 or nest.rows[-1].x == nest.columns.out):
        return False
    if min(rows, terms, shared * columns) > _SHORT_SIDE:
        return alone and shared == 1 and _beats_one_call(nest, processor)
    return alone or shared * each <= _UNTHREADED_TERMS


@lru_cache(maxsize=4096)
def _chosen(a: Operand, b: Operand, out: Labels, dtype: np.dtype, processor: Processor, alone: bool) -> Product:
    sizes = dict(zip(a.labels + b.labels, a.shape + b.shape, strict=True))
    is_valid = all(sizes.values()) and a.shape == tuple(map(sizes.get, a.labels))
    nests = [nest_of(x, y, out, dtype.itemsize) for x, y in ((a, b), (b, a)) if is_valid]

    def skips(nest: Nest) -> bool:
        return alone and processor.skips and skipping.takes(nest)

    nest = next((nest for nest in nests if nest and (_suits(nest, processor, alone) or skips(nest))), None)
    if nest is None:
        return as_matmul(a.labels, b.labels, out)
    (x, y), shape = (a, b) if nest is nests[0] else (b, a), tuple(sizes[label] for label in out)
    is_tiled = _suits(nest, processor, alone)
    full = tiled(nest, shape, dtype, processor.registers) if is_tiled else as_matmul(x.labels, y.labels, out)
    product = skipping.where_it_pays(full, nest, shape, dtype) if skips(nest) else full
    return product if nest is nests[0] else lambda a, b: product(b, a)


def tiled(nest: Nest, shape: Sequence[int], dtype: np.dtype, registers: Registers) -> Product:
    """For operands with the sizes and strides that the nest was made for."""
    tiling, numbers, room = nest.tiled(dtype, registers)
    run = tiles.compiled(tiling)

    def product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        run(0, numbers, x, y, out := np.empty(shape, dtype), np.empty(room, np.uint8))
        return out

    return product


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _processor() -> Processor | None:
    features = binding.get_host_cpu_features()
    return next((processor for needs, processor in PROCESSORS.items() if all(map(features.get, needs))), None)


def _contract(node: Node) -> Kernel | None:
    values, processor = (*node.inputs, *node.outputs), _processor()
    shape, dtype = node.outputs[0].shape, node.outputs[0].dtype
    if dtype not in FULL_FLOATS or not processor or not any(map(is_large, values)) or None in shape[-1:]:
        return None
    alone = any(library["num_threads"] == 1 for library in _blas().info())  # SciPy may bring its own after a limit
    fewest = _WORTH_NESTING * any(None in value.shape for value in values)
    left, right, out, plain = node.attrs["left"], node.attrs["right"], node.attrs["out"], as_matmul(**node.attrs)

    def contract(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.size + b.size < fewest:
            return plain(a, b)
        operands = Operand(left, a.shape, a.strides), Operand(right, b.shape, b.strides)
        return _chosen(*operands, out, dtype, processor, alone)(np.asarray(a), np.asarray(b))

    return flushing(contract)


FAST = {"Contract": Fast(_contract)}
