"""Join the replicas' sparse gradients on the device of each SparseApply.

replica_0: ids, rows --+--> n/aggr_concat2 (ids)  --+
                       |                            +--> n
replica_1: ids, rows --+--> n/aggr_concat  (rows) --+
"""

from collections.abc import Sequence

from sparcel.graph.ir import Graph, Node, Value, copy_node, rebuild, unused
from sparcel.graph.ops.update import operands
from sparcel.partition.emitter import Duplicated


def aggregate(duplicated: Duplicated) -> Duplicated:
    """Also drops the forms of values that `duplicate` made and nothing used."""
    lanes, origins, ties = dict(duplicated.lanes), dict(duplicated.origins), list(duplicated.ties)

    def rewrite(graph: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node.op != "SparseApply":
            return None
        tables, others, pairs = operands(inputs, node.attrs["rule"])

        def concat(suffix: str, parts: Sequence[Value]) -> Value:
            name = unused(f"{node.name}/{suffix}", duplicated.graph)
            made = copy_node(graph, node, parts, op="Concat", attrs={"axis": 0}, name=name)
            ties.append((made.name, node.name))
            origins[made.name] = origins[node.name]
            return made.outputs[0]

        rows, ids = concat("aggr_concat", pairs[1::2]), concat("aggr_concat2", pairs[0::2])
        return copy_node(graph, node, [*tables, *others, ids, rows]).outputs

    graph = rebuild(duplicated.graph, rewrite)
    ties = [(first, second) for first, second in ties if first in graph and second in graph]
    kept = {origins[node.name] for node in graph.nodes if node.inputs}
    return Duplicated(graph, lanes, origins, ties, [node for node in duplicated.fallbacks if node.name in kept])
