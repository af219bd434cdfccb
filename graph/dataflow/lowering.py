"""From If and While to Switch, Merge and frames."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sparcel.graph.dataflow.builder import CondBuilder
from sparcel.graph.ir import Graph, Node, Value, add_node, copy_node, unused


def lower_control_flow(graph: Graph) -> Graph:
    """A graph that computes the same with no If and no While."""
    top = _Inlining(Graph(), graph)
    top.add(graph)
    top.new.inputs, top.new.outputs = ([top.values[x] for x in values] for values in (graph.inputs, graph.outputs))
    top.new.updates = {name: top.values[value] for name, value in graph.updates.items()}
    return top.new


@dataclass
class _Inlining:
    """One graph or subgraph being written into `new`."""

    new: Graph
    outermost: Graph  # whose names are kept
    prefix: str = ""
    pivot: Sequence[Node] = ()  # what makes a node without inputs dead, or run once an iteration
    values: dict[Value, Value] = field(default_factory=dict)
    nodes: dict[Node, Node] = field(default_factory=dict)

    def add(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op == "_Arg" and self.prefix:
                continue
            inputs = [self.values[value] for value in node.inputs]
            control = [*(self.nodes[other] for other in node.control), *(() if inputs else self.pivot)]
            name = unused(self.prefix + node.name, self.outermost) if self.prefix else node.name
            outputs: Sequence[Value]
            if node.op in ("If", "While"):
                if control:
                    inputs[0] = self._add("Identity", f"{name}/after", inputs[:1], control).outputs[0]
                outputs, self.nodes[node] = (self._if if node.op == "If" else self._while)(node, name, inputs)
            else:
                changes = {"op": "Identity", "attrs": {}} if node.op == "_Retval" and self.prefix else {}
                self.nodes[node] = copy_node(self.new, node, inputs, name=name, control=control, **changes)
                outputs = self.nodes[node].outputs
            self.values.update(zip(node.outputs, outputs, strict=True))

    def _call(self, graph: Graph, name: str, arguments: Sequence[Value], pivot: Node) -> list[Value]:
        inner = _Inlining(self.new, self.outermost, f"{name}/", [pivot])
        inner.values.update(zip(graph.inputs, self._as_declared(graph, name, arguments), strict=True))
        inner.nodes.update({value.node: pivot for value in graph.inputs})
        inner.add(graph)
        return [inner.values[value] for value in graph.outputs]

    def _as_declared(self, graph: Graph, name: str, arguments: Sequence[Value]) -> list[Value]:
        """A subgraph may leave a size open that is known outside, as a loop does for what it collects."""
        return [
            x if x.shape == wanted.shape else self._add("Retype", f"{name}/Retype", [x], shape=wanted.shape).outputs[0]
            for x, wanted in zip(arguments, graph.inputs, strict=True)
        ]

    def _if(self, node: Node, name: str, inputs: list[Value]) -> tuple[Sequence[Value], Node]:
        builder = CondBuilder(self.new, name, inputs[0], node.device)
        sides = [builder.add_input(f"input_{k}", value) for k, value in enumerate(inputs[1:])]
        if_false = self._call(node.attrs["else_branch"], f"{name}/else", [side[0] for side in sides], builder.switch_f)
        if_true = self._call(node.attrs["then_branch"], f"{name}/then", [side[1] for side in sides], builder.switch_t)
        outputs = [
            builder.add_output(f"output_{k}", *pair) for k, pair in enumerate(zip(if_false, if_true, strict=True))
        ]
        return outputs, builder.control_successor

    def _while(self, node: Node, name: str, inputs: list[Value]) -> tuple[Sequence[Value], Node]:
        def each(op: str, values: Sequence[Value], *extra: Value, control: Sequence[Node] = ()) -> list[Node]:
            return [self._add(op, f"{name}/{op}", [value, *extra], control) for value in values]

        def ports(nodes: Sequence[Node], port: int = 0) -> list[Value]:
            return [node.outputs[port] for node in nodes]

        def seen_from(pivot: Node) -> list[Value]:
            """A constant is alive in every iteration, the last too, so it waits for the pivot."""
            return ports(each("Identity", ports(enters[count:]), control=[pivot]))

        count = len(node.outputs)
        enters = [
            self._add("Enter", f"{name}/Enter", [value], frame_name=name, is_constant=k >= count)
            for k, value in enumerate(self._as_declared(node.attrs["body"], name, inputs))
        ]
        merges = each("Merge", ports(enters[:count]))
        pred = self._call(node.attrs["cond"], f"{name}/cond", ports(merges) + seen_from(merges[0]), merges[0])
        [goes_on] = each("LoopCond", pred)
        goes_on.device = node.device
        switches = each("Switch", ports(merges), *goes_on.outputs)
        carried = each("Identity", ports(switches, 1))
        following = self._call(node.attrs["body"], f"{name}/body", ports(carried) + seen_from(carried[0]), carried[0])
        for merge, back_edge in zip(merges, each("NextIteration", following), strict=True):
            merge.attrs = {"back_edge": back_edge.name}
        exits = each("Exit", ports(switches))
        return ports(exits), exits[0]

    def _add(self, op: str, name: str, inputs: Sequence[Value], control: Sequence[Node] = (), **attrs: object) -> Node:
        return add_node(self.new, op, inputs, attrs, name=unused(name, self.outermost), control=control)
