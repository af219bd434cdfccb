"""Planning without running."""

from sparcel.cluster.cluster import Cluster, as_cluster
from sparcel.graph.ir import Graph
from sparcel.graph.specialize import as_declared
from sparcel.partition.plan import Plan
from sparcel.partition.planner import make_plan
from sparcel.partition.strategy import Strategy, check_patterns


def plan(graph: Graph, devices: int | Cluster, strategy: Strategy | None = None) -> Plan:
    """How `graph` would run on `devices`. Nothing is started."""
    strategy = strategy or Strategy()
    check_patterns(strategy, [node.name for node in graph.nodes if node.op == "Variable"])
    return make_plan(as_declared(graph), as_cluster(devices)._hardware, strategy)
