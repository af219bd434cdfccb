"""One compiled loop over rows for a run of element-wise ops and reductions: an update rule, or a fused chain.

An array that differs from row to row is passed as a `rows.source`; one that does not is contiguous. No text from a
graph reaches the code.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.tracing import trace
from sparcel.runtime import native
from sparcel.runtime.codegen import new_function
from sparcel.runtime.instructions import Kernel
from sparcel.runtime.lanes import WORD, Emitters, instructions_for, shuffled
from sparcel.runtime.packs import Layout, Operand, layout_of, walk
from sparcel.runtime.passes import Passes

_COMPILED: dict[Hashable, Callable[..., None]] = {}
_strides = attrgetter("strides")


class Loop(NamedTuple):
    """An output may have an input's rows. `totals` take in each row.

    Rows span an axis of any size, and then the `inner` ones. Along each, an array moves by its `steps` of rows.
    """

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    width: int
    steps: Callable[[Value], tuple[int, ...]]
    is_wide: Callable[[Value], bool]
    library: Emitters
    totals: Mapping[Value, np.dtype] = {}  # the dtype of each one's array
    inner: tuple[int, ...] = ()
    together: int = 1  # the most rows in a pack


class Compiled:
    """A loop's code, for each layout of its arrays. Equal loops, as layers and time steps have, share a `form`."""

    def __init__(self, loop: Loop) -> None:
        nodes, inputs, outputs, width, steps, is_wide, library, totals, inner, together = loop
        numbers = {value: k for k, value in enumerate([*inputs, *(node.outputs[0] for node in nodes)])}
        self.form = (
            (width, inner, together, id(library), *((numbers[v], steps(v)) for v in (*inputs, *outputs))),
            *((v.dtype, is_wide(v), totals.get(v)) for v in numbers),
            *((node.op, node.attrs.get("reducer"), *map(numbers.get, read_inputs(node))) for node in nodes),
        )
        self._for_strides = lru_cache(maxsize=8)(partial(_for_strides, loop, self.form))

    def __call__(self, count: int, *arrays: np.ndarray) -> None:
        """The first axis's size, the inputs and the outputs."""
        self._for_strides(*map(_strides, arrays))(count, *arrays)

    def ready(self, count: int, arrays: Sequence[np.ndarray], kept_alive: object) -> Callable[[], None]:
        """A call for later, which cannot fail."""
        return partial(_run, self._for_strides(*map(_strides, arrays)), count, arrays, kept_alive)


def _run(function: Callable[..., None], count: int, arrays: Sequence[Any], kept_alive: object) -> None:
    function(count, *arrays)


def _row(loop: Loop, value: Value) -> tuple[np.dtype, int]:
    return loop.totals.get(value, value.dtype), loop.width if loop.is_wide(value) else 1


def _for_strides(loop: Loop, form: Hashable, *strides: Sequence[int]) -> Callable[..., None]:
    def layout(value: Value, own: Sequence[int]) -> Layout:
        dtype, width = _row(loop, value)
        return layout_of(own, width * dtype.itemsize) if any(loop.steps(value)) else Layout.DENSE

    key = form, tuple(map(layout, [*loop.inputs, *loop.outputs], strides))
    return _COMPILED.get(key) or _COMPILED.setdefault(key, _compile(loop, key[1]))


def _compile(loop: Loop, layouts: Sequence[Layout]) -> Callable[..., None]:
    b, values, is_wide = new_function(len(layouts)), [*loop.inputs, *loop.outputs], loop.is_wide
    count, *identities = b.function.args
    arrays = [
        (value, Operand(b, identity, *_row(loop, value), loop.steps(value), layout))
        for value, identity, layout in zip(values, identities, layouts, strict=True)
    ]
    inputs, outputs = arrays[: len(loop.inputs)], arrays[len(loop.inputs) :]
    scalars = {
        value: array.pack([WORD(0)] * len(array.steps), 1).load([WORD(0)], 1)
        for value, array in inputs
        if not any(array.steps) and not is_wide(value)
    }
    for place, rows in walk(b, count, loop.inner, loop.together):
        passes = Passes(b, rows, loop.width, loop.library)
        for value, array in inputs:
            if value in scalars:
                passes.narrow[value] = shuffled(b, scalars[value], [0] * rows)
            else:
                passes.read(value, array.pack(place, rows, fetches=True), is_wide(value))
        for node in loop.nodes:
            passes.compute(node, sums=not is_wide(node.outputs[0]) and any(map(is_wide, read_inputs(node))))
        targets = [(value, array.pack(place, rows)) for value, array in outputs]
        passes.write_wide([target for target in targets if is_wide(target[0])], loop.totals)
        for value, pack in targets:
            if not is_wide(value):
                pack.store(passes.narrow[value], WORD(0))
    b.ret_void()
    return native.compiled(str(b.module), len(layouts))


def loop_of(op: Callable[..., Any], dtypes: Sequence[np.dtype], width: int, library: Emitters) -> Kernel | None:
    """The loop of one element-wise `op` on rows of these `dtypes`, if there are instructions for it."""
    graph = trace(op, *(np.zeros(1, dtype) for dtype in dtypes))
    loop = Loop(graph.nodes[-1:], graph.inputs, graph.outputs, width, lambda _: (1,), lambda _: True, library)
    return Compiled(loop) if instructions_for(graph.nodes[-1], library) else None


def uniform(x: Any) -> np.ndarray:
    """An operand that all rows share. It is a copy, as it may be part of a table that the loop writes."""
    return np.array(x, order="C")
