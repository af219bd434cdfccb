"""Planning without running."""

from sparcel.cluster.cluster import Cluster
from sparcel.graph.errors import GraphError
from sparcel.graph.ir import Graph
from sparcel.graph.specialize import as_declared
from sparcel.partition.devices import uniform
from sparcel.partition.plan import Plan
from sparcel.partition.planner import make_plan
from sparcel.partition.strategy import Strategy, check_patterns


def plan(graph: Graph, devices: int | Cluster, strategy: Strategy | None = None) -> Plan:
    """How `graph` would run on `devices`. Nothing is started. A count means devices that each have their own core."""
    if not isinstance(graph, Graph):
        raise GraphError(f"sp.plan takes a graph from sp.trace or sp.load, not a {type(graph).__name__}")
    strategy, variables = strategy or Strategy(), [node for node in graph.nodes if node.op == "Variable"]
    if any("shard" in node.attrs or node.attrs.get("copy") for node in variables):
        raise GraphError("this is a plan's graph, which is divided already; sp.plan takes one from sp.trace or sp.load")
    check_patterns(strategy, [node.name for node in variables])
    hardware = devices._hardware if isinstance(devices, Cluster) else uniform(devices)
    return make_plan(as_declared(graph), hardware, strategy)
