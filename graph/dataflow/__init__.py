"""Conditionals as Switch and Merge, loops as Enter ... Exit: building that form, running it, and leaving it."""

from sparcel.graph.dataflow.builder import CondBuilder as CondBuilder
from sparcel.graph.dataflow.evaluator import run_dataflow as run_dataflow
from sparcel.graph.dataflow.functional import functional_part as functional_part, functionalize as functionalize
from sparcel.graph.dataflow.lowering import lower_control_flow as lower_control_flow
from sparcel.graph.dataflow.order import is_dataflow as is_dataflow, needed as needed
