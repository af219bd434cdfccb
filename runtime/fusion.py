"""A chain of ops on large arrays as one loop, which reads and writes memory once."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from operator import call
from typing import Any

import numpy as np

from sparcel.graph.alignment import TRANSCENDENTALS, sized
from sparcel.graph.chains import Chain
from sparcel.graph.interpreter import run_nodes
from sparcel.graph.ir import Node, Value
from sparcel.graph.tracer import bind
from sparcel.runtime.instructions import Fast, Kernel
from sparcel.runtime.lanes import neutral
from sparcel.runtime.loops import Compiled, Loop, loop_of, uniform
from sparcel.runtime.passes import summed_in
from sparcel.runtime.reuse import donors
from sparcel.runtime.rows import source
from sparcel.runtime.transcendentals import by_vector

_BLOCK = 16
_PACKED_ROWS, _PACKED_ENTRIES = 8, 64  # a larger pack gains less than it takes to compile


def chain_kernel(chain: Chain, outputs: Sequence[Value], spare: Sequence[Value]) -> Callable[..., list[np.ndarray]]:
    """A kernel from `chain.reads()` to some of its values. It may write over the `spare` operands."""
    reads, prepare, totals = chain.reads(), _preparing(chain, outputs), _totals(chain)
    rooms, shapes = donors(reads, outputs, [*filter(chain.is_full, spare)]), [value.shape for value in outputs]
    fresh = [partial(np.full, fill_value=neutral(v.node)) if v in chain.totals else np.empty for v in outputs]
    dtypes = [totals.get(value, value.dtype) for value in outputs]
    widened = [k for k, value in enumerate(outputs) if dtypes[k] != value.dtype]
    unknown = [k for k, value in enumerate(reads) if None in value.shape]
    each = math.prod(chain.shape[1:-1])

    def run(rows: int, shapes: Sequence[Sequence[int]], *xs: Any) -> list[np.ndarray]:
        made = [
            xs[k] if k is not None and xs[k].flags.c_contiguous else new(shape, dtype=dtype)
            for dtype, shape, k, new in zip(dtypes, shapes, rooms, fresh, strict=True)
        ]
        prepare(rows, *xs, *made)()
        for k in widened:
            made[k] = made[k].astype(outputs[k].dtype)
        return made

    def measured(*xs: Any) -> list[np.ndarray]:
        size, *others = {xs[k].shape[0] for k in unknown}
        if others:  # NumPy stretches a size of 1, and refuses the rest
            return run_nodes(chain.nodes, dict(zip(reads, map(np.asarray, xs), strict=True)), outputs)
        return run(size * each, [[size if n is None else n for n in shape] for shape in shapes], *xs)

    return measured if unknown else partial(run, math.prod(chain.shape[:-1]), shapes)


def update_kernel(chain: Chain, outputs: Sequence[Value]) -> Callable[..., list[Any]]:
    """A kernel on `chain.reads()` and a variable for each output. Its results write them, and cannot fail."""
    prepare, rows, count = _preparing(chain, outputs), math.prod(chain.shape[:-1]), len(outputs)

    def update(*xs: Any) -> list[Any]:
        if all(x.flags.c_contiguous or (x.ndim == 2 and x.shape == chain.shape) for x in xs[-count:]):
            return [prepare(rows, *xs), *[None] * (count - 1)]
        made = [np.empty_like(variable, order="C") for variable in xs[-count:]]  # the loop cannot skip their gaps
        prepare(rows, *xs[:-count], *made)()
        return [partial(np.copyto, *pair) for pair in zip(xs[-count:], made, strict=True)]

    return update


def _function_kernel(node: Node) -> Kernel | None:
    """A function such as exp, outside any chain. It has the same bits as inside one, so equal values stay equal."""
    dtype = node.outputs[0].dtype
    loop = _function_loop(node.op, *(value.dtype for value in node.inputs))
    if loop is None:
        return None

    def run(*xs: Any) -> np.ndarray:
        whole = np.broadcast(*xs)
        blocks = [np.empty((-(-whole.size // _BLOCK), _BLOCK), dtype) for _ in xs]
        for block, x in zip(blocks, xs, strict=True):
            block[-1:] = 1
            (result := np.ndarray(whole.shape, dtype, block))[...] = x
        loop(len(block), *blocks, block)
        return result

    return run


@cache
def _function_loop(op: str, *dtypes: np.dtype) -> Kernel | None:
    return loop_of(lambda *xs: bind(op, *xs), dtypes, _BLOCK, by_vector())


def _preparing(chain: Chain, outputs: Sequence[Value]) -> Callable[..., Callable[[], None]]:
    """From the number of rows, the operands and an array for each output, to what runs the loop."""
    width, inputs = chain.shape[-1], chain.reads()
    runs = _runs_of_axes(chain, [*inputs, *outputs])
    inner = tuple(math.prod(chain.shape[k] for k in run) for run in runs[1:])

    def steps(value: Value) -> tuple[int, ...]:
        own = chain.aligned[value]
        found = tuple(math.prod(own[run[-1] + 1 : -1]) if own[run[0]] != 1 else 0 for run in runs)
        return found or (int(chain.is_full(value)),)  # a vector is one row

    def reaching(value: Value) -> Callable[[Any], np.ndarray]:
        shape, count = sized(value), math.prod(chain.aligned[value][:-1])
        return partial(source, lead=max(k for k in range(len(shape) + 1) if math.prod(shape[:k]) == count))

    together = max(1, min(_PACKED_ROWS, _PACKED_ENTRIES // width)) if runs else 1
    loop = Loop(chain.nodes, inputs, outputs, width, steps, chain.is_wide, by_vector(), _totals(chain), inner, together)
    ready, reach = Compiled(loop).ready, [reaching(value) if any(steps(value)) else uniform for value in inputs]
    reach += [reaching(value) if any(steps(value)) else np.asarray for value in outputs]
    rows_a_round = math.prod(inner)
    return lambda rows, *xs: ready(rows // rows_a_round, [*map(call, reach, xs)], xs)


def _totals(chain: Chain) -> dict[Value, np.dtype]:
    return {v: summed_in(v, math.prod(chain.shape) // math.prod(chain.aligned[v])) for v in chain.totals}


def _runs_of_axes(chain: Chain, arrays: Sequence[Value]) -> list[list[int]]:
    """Neighbours that the same arrays have share one counter."""
    axes = (k for k, size in enumerate(chain.shape[:-1]) if size != 1)
    return [[*run] for _, run in groupby(axes, lambda k: [chain.aligned[value][k] != 1 for value in arrays])]


FAST = dict.fromkeys(TRANSCENDENTALS, Fast(_function_kernel))
