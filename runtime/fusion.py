"""A chain of element-wise ops on large arrays as one loop, which reads and writes memory once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparcel.graph.chains import Chain
from sparcel.graph.ir import Value
from sparcel.runtime.loops import compile_loop, uniform
from sparcel.runtime.reuse import donors
from sparcel.runtime.rows import every_row, source


def chain_kernel(chain: Chain, outputs: Sequence[Value], spare: Sequence[Value]) -> Callable[..., list[np.ndarray]]:
    """A kernel from `chain.reads()` to some of its values. It may write over the `spare` operands."""
    lead, inputs = chain.shape[:-1], chain.reads()
    rooms = donors(inputs, outputs, [value for value in spare if chain.aligned[value] == chain.shape])

    def varies(value: Value) -> bool:
        return math.prod(chain.aligned[value][:-1]) > 1

    loop = compile_loop(chain.nodes, inputs, outputs, chain.shape[-1], varies, chain.is_wide)
    shapes = [chain.aligned[value] if varies(value) else None for value in inputs]

    def rows(x: Any, aligned: Any, memory: list[object]) -> np.ndarray:
        found = source(x, len(x.shape) - (x.shape[-1] == aligned[-1]))
        if aligned[:-1] == lead:
            return found
        memory.append(found)
        return np.broadcast_to(every_row([found]).reshape(aligned[:-1]), lead).flatten()

    def run(*xs: Any) -> list[np.ndarray]:
        memory: list[object] = []
        read = [rows(x, shape, memory) if shape else uniform(x) for x, shape in zip(xs, shapes, strict=True)]
        made = [
            xs[k] if k is not None and xs[k].flags.c_contiguous else np.empty(value.shape, value.dtype)
            for value, k in zip(outputs, rooms, strict=True)
        ]
        loop(math.prod(lead), *read, *[source(x, len(lead)) for x in made])
        return made

    return run
