"""Sparcel: write a training step for one device in NumPy, and run it on many."""

from sparcel import data, init, nn, optim, random
from sparcel.cluster import Checkpoints, Cluster, Session, read_checkpoint
from sparcel.files import load
from sparcel.graph import Graph
from sparcel.graph.control import cond, scan, while_loop
from sparcel.graph.errors import (
    DeviceLostError,
    FormatError,
    GraphError,
    PlacementError,
    SparcelError,
    StepError,
    TraceError,
)
from sparcel.graph.function import as_function
from sparcel.graph.gradients import grad, stop_gradient, value_and_grad
from sparcel.graph.ragged import Ragged
from sparcel.graph.sparse import SparseRows
from sparcel.graph.tracer import asarray
from sparcel.graph.tracing import device, is_training, trace
from sparcel.job import Job
from sparcel.partition import Plan
from sparcel.partition.strategy import Strategy
from sparcel.planning import plan
from sparcel.scaling import scale
from sparcel.trainer import History, Trainer

__all__ = [
    "Checkpoints",
    "Cluster",
    "DeviceLostError",
    "FormatError",
    "Graph",
    "GraphError",
    "History",
    "Job",
    "PlacementError",
    "Plan",
    "Ragged",
    "Session",
    "SparcelError",
    "SparseRows",
    "StepError",
    "Strategy",
    "TraceError",
    "Trainer",
    "as_function",
    "asarray",
    "cond",
    "data",
    "device",
    "grad",
    "init",
    "is_training",
    "load",
    "nn",
    "optim",
    "plan",
    "random",
    "read_checkpoint",
    "scale",
    "scan",
    "stop_gradient",
    "trace",
    "value_and_grad",
    "while_loop",
]
