"""The arrays that a result may be written over. The runtime does so, and the planner counts on it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from sparcel.graph.alignment import FEWEST_ELEMENTS, REDUCTIONS
from sparcel.graph.chains import Chain
from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.registry import OPS

_SHARE_NOTHING = ("Contract", "Scatter", "Unslice", "Paste", *REDUCTIONS)  # their results are new arrays


def spare_operands(items: Sequence[Node | Chain], kept: Iterable[Value]) -> Mapping[Node | Chain, list[Value]]:
    """For each item, the arrays that it is the last to read, and that no view, message or other program can reach."""
    last, reached = dict[Value, Node | Chain | None](), set(kept)
    for item in items:
        reads, makes = (item.reads(), item.made) if isinstance(item, Chain) else (read_inputs(item), item.outputs)
        if isinstance(item, Chain) or isinstance(OPS[item.op].kernel, np.ufunc) or item.op in _SHARE_NOTHING:
            last |= {value: item for value in reads if value in last} | dict.fromkeys(makes)
        else:
            reached.update(reads)
    spare = defaultdict(list)
    for value, reader in last.items():
        if reader and value not in reached and None not in value.shape and math.prod(value.shape) >= FEWEST_ELEMENTS:
            spare[reader].append(value)
    return spare
