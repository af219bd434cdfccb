"""Each Enter ... Exit frame becomes one While."""

from collections.abc import Callable

from sparcel.graph.dataflow.copying import Copy, as_subgraph, pruned
from sparcel.graph.dataflow.frames import Loop, is_loop_part, malformed, outermost_loops
from sparcel.graph.ir import Graph, Node


def without_loops(graph: Graph, within: Callable[[Graph], Graph]) -> Graph:
    """`within` does the same, and more, to the subgraphs."""
    new = Copy(graph)
    for item in outermost_loops(graph.nodes):
        if isinstance(item, Loop):
            _add_while(new, item, within)
        elif is_loop_part(item):
            raise malformed(item, "loop", "is in no frame, because no Enter leads to it")
        else:
            new.copy(item)
    return new.finished()


def _add_while(new: Copy, loop: Loop, within: Callable[[Graph], Graph]) -> None:
    for enter in loop.enters:
        new.forward(enter, new.values[enter.inputs[0]])
    constants = [enter for enter in loop.enters if enter.attrs.get("is_constant")]
    enters = [*(merge.inputs[0].node for merge in loop.merges), *constants]
    frame = _one_iteration(new.original, loop, enters)
    cond, body = (
        as_subgraph(within(pruned(frame.graph, [frame.values[node.outputs[0]] for node in ends])))
        for ends in ([loop.predicate], loop.back_edges)
    )
    inputs = [new.values[enter.outputs[0]] for enter in enters]
    made = new.add("While", inputs, loop.name, loop.predicate.device, cond=cond, body=body)
    for node in loop.exits:
        new.nodes.update(dict.fromkeys(node.control, made))
        merge = node.inputs[0].node.inputs[0].node
        new.forward(node, made.outputs[loop.merges.index(merge)], named=True)


def _one_iteration(graph: Graph, loop: Loop, enters: list[Node]) -> Copy:
    """The frame as straight-line code, which holds both the condition and the body."""
    frame = Copy(graph)
    for enter, argument in zip(enters, frame.arguments([enter.outputs[0] for enter in enters]), strict=True):
        frame.values[enter.outputs[0]], frame.nodes[enter] = argument, argument.node
    switches = {node for node in loop.inside if node.op == "Switch" and node.inputs[1].node is loop.predicate}
    passing = {*loop.merges, *switches, *loop.back_edges, loop.predicate}
    after = {node.outputs[0] for node in switches} | {node.outputs[1] for node in loop.merges}
    for node in loop.inside:
        for value in after.intersection(node.inputs):
            raise malformed(node, "loop", f"takes {value.name!r}, which nothing within the loop may use")
        if node in passing:
            frame.forward(node, frame.values[node.inputs[0]])
        else:
            frame.copy(node)
    return frame
