"""One compiled loop over rows for a run of element-wise ops and row sums: an update rule, or a fused chain.

Within a row a value is wide, with the row's shape, or narrow, with one element. An operand that differs from row
to row is passed as addresses; one that does not is passed as it is. No text from a graph reaches the source.
"""

from collections.abc import Callable, Sequence

import numpy as np

from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.jit import generated
from sparcel.graph.registry import OPS

_COMPUTED = (np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.bool_))
_HEADER = """\
import numpy as np
from sparcel.graph.jit import jit
from sparcel.runtime.kernels import fetch_ahead, row_sum
from sparcel.runtime.pointers import pointer

@jit
"""


def has_code(node: Node) -> bool:
    """Whether a loop can do this node's arithmetic, given operands of the right shapes."""
    if not (OPS[node.op].scalar_code or node.op in ("Sum", "Reshape")) or node.outputs[0].dtype not in _COMPUTED:
        return False
    return all(value.dtype != np.float16 for value in node.inputs) and not (
        node.op == "Sum" and node.outputs[0].dtype == bool
    )


def compile_loop(
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    varies: Callable[[Value], bool],
    is_wide: Callable[[Value], bool],
) -> Callable[..., None]:
    """`loop(count, width, *inputs, *outputs)`. Outputs are addresses, which may be those of inputs."""
    names = {value: f"v{k}" for k, value in enumerate([*inputs, *(node.outputs[0] for node in nodes)])}
    arguments = [f"a{k}" for k in range(len(inputs))] + [f"o{k}" for k in range(len(outputs))]
    before, body, wide = list[str](), list[str](), dict[Value, str]()

    def kind(value: Value) -> str:
        return "np.bool_" if value.dtype == bool else f"np.{value.dtype.name}"

    def stored(value: Value) -> str:
        return "np.uint8" if value.dtype == bool else kind(value)

    def across(wanted: Sequence[Value], stores: Sequence[str]) -> list[str]:
        """A loop along the row, which works out again whatever wide values the stores need."""
        needed = set(wanted)
        for value in reversed(wide):
            if value in needed and value not in inputs:
                needed.update(read_inputs(value.node))
        return [
            "for j in range(width):",
            *(f"    {line}" for line in (*(wide[v] for v in wide if v in needed), *stores)),
        ]

    for k, value in enumerate(inputs):
        if varies(value):
            body += [f"fetch_ahead(a{k}, i, {value.dtype.itemsize} * {'width' if is_wide(value) else 1})"]
            body += [f"p{k} = pointer(a{k}[i], {stored(value)})"]
        source = f"p{k}" if varies(value) else f"a{k}"
        if is_wide(value):
            wide[value] = f"{names[value]} = {kind(value)}({source}[j])"
        else:
            (body if varies(value) else before).append(f"{names[value]} = {kind(value)}({source}[0])")
    for node in nodes:
        result, operands = node.outputs[0], [names.get(value, "") for value in node.inputs]
        if node.op == "Sum" and is_wide(node.inputs[0]):
            before.append(f"t{names[result]} = np.empty(width, {kind(result)})")
            body += across(node.inputs, [f"t{names[result]}[j] = {operands[0]}"])
            body.append(f"{names[result]} = row_sum(t{names[result]})")
            continue
        line = f"{names[result]} = {kind(result)}({(OPS[node.op].scalar_code or '{0}').format(*operands)})"
        if any(value in wide for value in read_inputs(node)):
            wide[result] = line
        else:
            body.append(line)
    body += [f"q{k} = pointer(o{k}[i], {stored(value)})" for k, value in enumerate(outputs)]
    if stores := [f"q{k}[j] = {names[value]}" for k, value in enumerate(outputs) if is_wide(value)]:
        body += across(outputs, stores)
    body += [f"q{k}[0] = {names[value]}" for k, value in enumerate(outputs) if not is_wide(value)]
    lines = [f"def loop(count, width, {', '.join(arguments)}):", *(f"    {line}" for line in before)]
    lines += ["    for i in range(count):", *(f"        {line}" for line in body)]
    return generated(_HEADER + "\n".join(lines) + "\n", "sparcel.runtime").loop


def uniform(x: np.ndarray) -> np.ndarray:
    """An operand that all rows share, in the one form that loops are compiled for."""
    return np.array(x).reshape(-1)
