"""Conditionals as Switch and Merge, loops as Enter ... Exit: building that form, running it, and leaving it."""

from sparcel.graph.dataflow.builder import CondBuilder
from sparcel.graph.dataflow.evaluator import run_dataflow
from sparcel.graph.dataflow.functional import functional_part, functionalize
from sparcel.graph.dataflow.lowering import lower_control_flow
from sparcel.graph.dataflow.order import is_dataflow, needed

__all__ = [
    "CondBuilder",
    "functional_part",
    "functionalize",
    "is_dataflow",
    "lower_control_flow",
    "needed",
    "run_dataflow",
]
