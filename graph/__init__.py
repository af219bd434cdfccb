"""Graphs: tracing, gradients, the reference interpreter and file formats."""

from sparcel.graph import dispatch, ops  # noqa: F401 (they fill the registries)
from sparcel.graph.dataflow import CondBuilder, functionalize, lower_control_flow
from sparcel.graph.gradients import add_gradients
from sparcel.graph.interpreter import evaluate
from sparcel.graph.ir import Graph

__all__ = ["CondBuilder", "Graph", "add_gradients", "evaluate", "functionalize", "lower_control_flow"]
