"""Data parallelism: a copy of each node for each piece that it runs on, as `propagation` decided.

Whole nodes run once, unless every replica needs the result and can compute the same bits itself.
"""

from collections.abc import Mapping
from typing import Any

from sparcel.graph.feeds import feed_name
from sparcel.graph.ir import Graph, Node, Value, read_inputs
from sparcel.graph.ops.movement import bounds_along
from sparcel.graph.ops.update import merged_for
from sparcel.graph.registry import OPS
from sparcel.graph.types import size_of
from sparcel.partition.distribution import Split
from sparcel.partition.emitter import Duplicated, Emitter, piece_shape
from sparcel.partition.expansions import EXPANSIONS
from sparcel.partition.propagation import Grid, Signature, grid_for, propagate
from sparcel.partition.regions import MARKS
from sparcel.partition.strategy import Candidate

# Sources that cost nothing to have on any device that needs them.
FREE = ("Const", "Input", "Iota")


def duplicate(graph: Graph, candidate: Candidate) -> Duplicated:
    """Each SparseApply is left with a pair from every replica, for `aggregate` to join."""
    grid = grid_for(graph, candidate)
    signatures, emitter = propagate(graph, grid), Emitter(grid)
    copied = _copied_nodes(graph, signatures, grid)
    for node in graph.nodes:
        signature = signatures[node]
        if signature.expansion:
            EXPANSIONS[signature.expansion](emitter, node, signature, node in copied)
        elif signature.lanes:
            _on_pieces(emitter, node, signature)
        else:
            _on_whole(emitter, node, signature, node in copied)
    result = emitter.result
    result.graph.outputs = [_output(emitter, value) for value in graph.outputs]
    for name, value in graph.updates.items():
        result.graph.updates |= _updates(emitter, graph[name].outputs[0], value)
    result.fallbacks = [node for node in graph.nodes if signatures[node].fallback]
    return result


def _copied_nodes(graph: Graph, signatures: Mapping[Node, Signature], grid: Grid) -> set[Node]:
    """The whole nodes that each replica runs for itself."""
    if grid.candidate.replicas == 1:
        return set()
    mirrored = {
        graph[name] for name, layout in grid.candidate.layouts.items() if layout == "mirrored" and name in graph
    }
    able = set(mirrored)

    def at_hand(value: Value) -> bool:
        node = value.node
        is_fixed = node.op in FREE and None not in value.shape  # work on a sparse tensor's entries is not repeated
        return node in able or is_fixed or signatures[node].lanes is not None or size_of(value.shape) == 1

    for node in graph.nodes:
        op, signature = OPS[node.op], signatures[node]
        read = read_inputs(node)
        if node.op in ("SparseApply", "Leave"):  # these run wherever their first input is
            able.update([node] if node.inputs[0].node in able and not signature.lanes else ())
            continue
        if node.op == "Choose":
            read = read[:2]
        if signature.expansion or signature.fallback or node.device or not op.exact:
            continue
        if read and not signature.lanes and all(map(at_hand, read)):
            able.add(node)
    wanted = mirrored | {value.node for name, value in graph.updates.items() if graph[name] in mirrored}
    wanted.update(node for node in graph.nodes if node.op == "Leave")  # and so all that loops carry
    for node in reversed(graph.nodes):
        if signatures[node].lanes or (node in wanted and node in able):
            wanted.update(value.node for value in node.inputs)
    copied = wanted & able
    return copied | {merge for merge, update in merged_for(graph).items() if update in copied}


def _on_whole(emitter: Emitter, node: Node, signature: Signature, copied: bool) -> None:
    made = []
    for lane in emitter.grid.replicas.all if copied else [None]:
        attrs = _whole_attrs(node, lane.replica if lane else 0)
        made.append(emitter.add(node, emitter.inputs(node, signature.inputs, lane), lane, attrs=attrs))
        _keep_with_table(emitter, made[-1])
    emitter.set_results(node, signature.outputs, made, copied)


def _whole_attrs(node: Node, copy: int) -> Mapping[str, Any]:
    if node.op == "Variable":
        return {**node.attrs, "variable": node.name, "copy": copy}
    return {**node.attrs, "feed": feed_name(node)} if node.op == "Input" else node.attrs


def _on_pieces(emitter: Emitter, node: Node, signature: Signature) -> None:
    assert signature.lanes
    made = []
    for piece, lane in enumerate(signature.lanes.all):
        inputs = emitter.inputs(node, signature.inputs, lane, piece)
        if signature.localized:
            k, partition = signature.localized
            part = (partition.ranges or ())[piece]
            bounds = {"start": part.start, "stop": part.stop, "step": part.step}
            inputs[k] = emitter.helper(node, "local_ids", "Localize", [inputs[k]], lane, **bounds)
        made.append(emitter.add(node, inputs, lane, attrs=_piece_attrs(emitter, node, signature, piece)))
        _keep_with_table(emitter, made[-1])
    for port, (value, lies) in enumerate(zip(node.outputs, signature.outputs, strict=True)):
        emitter.set_pieces(value, lies, [duplicate.outputs[port] for duplicate in made])


def _keep_with_table(emitter: Emitter, node: Node) -> None:
    """A table does not travel: its device serves the lookups, and takes it through branches and loops."""
    tables = [value.node for value in node.inputs[: 1 + (node.op == "Choose")] if value.node in emitter.tables]
    if node.op == "Leave" or (node.op == "Append" and node.inputs[0].node.op == "Carry"):  # nor does a growing stack
        emitter.tie(node, node.inputs[0].node)
    elif node.op == "Gather" and tables and not node.attrs.get("batch"):
        emitter.tie(node, tables[0])
        if tables[0].name not in emitter.result.lanes:
            emitter.result.lanes.pop(node.name, None)
    passes = node.op in ("Carry", "Choose", "Leave") and tables
    if passes and (tables[0].name in emitter.result.lanes) == (node.name in emitter.result.lanes):
        emitter.tie(node, tables[0])
        emitter.tables.add(node)
    elif node.op == "Variable":
        emitter.tables.add(node)


def _piece_attrs(emitter: Emitter, node: Node, signature: Signature, piece: int) -> Mapping[str, Any]:
    attrs, lies = dict(node.attrs), signature.outputs[0]
    if "shape" in attrs:
        attrs["shape"] = piece_shape(node.outputs[0], lies, piece)
    if "ranges" in attrs and isinstance(cut := signature.inputs[-1], Split) and attrs["ranges"][cut.axis]:
        taken = bounds_along(node, cut.axis)
        mine = (cut.partition.count_before(piece, taken.start), cut.partition.count_before(piece, taken.stop), None)
        return attrs | {"ranges": tuple(mine if k == cut.axis else bounds for k, bounds in enumerate(attrs["ranges"]))}
    if node.op == "Variable":
        assert isinstance(lies, Split)
        return attrs | {"variable": node.name, "shard": (piece, len(lies.lanes.all))}
    if node.op in ("Input", "Iota"):
        assert emitter.grid.examples and emitter.grid.examples.partition.ranges
        part = emitter.grid.examples.partition.ranges[piece]
        if node.op == "Iota":
            return {"start": attrs["start"] + part.start, "stop": attrs["start"] + part.stop}
        return attrs | {"feed": feed_name(node), "rows": (part.start, part.stop)}
    return attrs


def _output(emitter: Emitter, value: Value) -> Value:
    """From a node on one device, which an If or a While is not."""
    made = emitter.once(value)
    if made.node.op not in MARKS:
        return made
    result = emitter.helper(value.node, "result", "Identity", [made], None)
    emitter.tie(result.node, made.node)
    return result


def _updates(emitter: Emitter, variable: Value, value: Value) -> dict[str, Value]:
    """The next value of each of a variable's nodes."""
    lies = emitter.lying[variable]
    if lies:
        pairs = zip(emitter.pieces(variable, lies), emitter.pieces(value, lies), strict=True)
        return {old.node.name: new for old, new in pairs}
    if emitter.made_once(variable):
        return {emitter.once(variable).node.name: emitter.once(value)}
    replicas = range(emitter.grid.candidate.replicas)
    return {emitter.copy(variable, r).node.name: emitter.copy(value, r) for r in replicas}
