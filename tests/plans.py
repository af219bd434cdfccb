"""Running one model on each kind of plan."""

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph import tree

# devices, layout, micro-batches
PLANS = [(1, "single", 1), (2, "single", 2), (2, "mirrored", 1), (3, "mirrored", 2), (2, "rows", 1), (3, "rows", 2)]
every_plan = pytest.mark.parametrize("plan", PLANS, ids=lambda plan: "-".join(map(str, plan)))


def on(plan, tables="*"):
    """The keyword arguments of a Trainer or a Job."""
    devices, layout, microbatches = plan
    return {"devices": sp.Cluster.inline(devices), "strategy": sp.Strategy(devices, microbatches, {tables: layout})}


def computed(function, *arrays):
    with sp.Job(lambda s, b: (s, function(*b)), ()) as job:
        return job.step(arrays)


def fetched(handles):
    return tree.map_leaves(np.asarray, handles)


def ops_in(plan):
    return {node.op for node in plan.graph.nodes}
