"""How long planning takes: python benchmarks/planning_time.py

The figures are processor seconds, and include the plan's estimate.
"""

import sys
import time

import numpy as np
from workloads import clicks, ratings

import sparcel as sp
from sparcel.partition.devices import uniform
from sparcel.partition.plan import homes_in
from sparcel.partition.planner import make_plan


def step_graph(trainer, batch):
    return trainer._job._request(trainer._job._step, batch, is_step=True).computation.graph


def deep(nodes, batch):
    """A step of about that many nodes, which trains a residual network."""

    def loss(p, x):
        for w, bias in p:
            x = x + np.tanh(x @ w + bias)
        return np.mean(x**2)

    layer = sp.init.normal((32, 32), std=0.01), sp.init.zeros((32,))
    with sp.Trainer(loss, [layer] * (nodes // NODES_A_LAYER), sp.optim.SGD(0.1)) as trainer:
        return step_graph(trainer, np.zeros((batch, 32), np.float32))


NODES_A_LAYER = 22


def timed(label, graph, devices, strategy=None, limit=None):
    start = time.process_time()
    plan = sp.plan(graph, devices, strategy)
    step, seconds = plan.estimate.step_seconds, time.process_time() - start
    shape = f"{len(graph.nodes):,} nodes -> {len(plan.graph.nodes):,} in {plan._candidate.replicas} replica(s)"
    print(f"{label:<34}{seconds:7.2f} s (limit {limit or '-'})   {shape}, {step * 1e3:.1f} ms a step", flush=True)
    return seconds


def new_batch_size(workload):
    """Tracing and planning again, once the variables have homes."""
    loss, params, batches = workload()
    with sp.Trainer(loss, params, sp.optim.Adagrad(0.05)) as trainer:
        homes = homes_in(make_plan(step_graph(trainer, batches[0]), uniform(2), sp.Strategy()))
        start = time.process_time()
        shorter = step_graph(trainer, {name: column[:-7] for name, column in batches[0].items()})
        make_plan(shorter, uniform(2), sp.Strategy(), homes)
        return time.process_time() - start


def main(largest=100_000):
    loss, params, batches = clicks()
    with sp.Trainer(loss, params, sp.optim.Adagrad(0.05)) as trainer:
        graph = step_graph(trainer, batches[0])
    timed("clicks, 64 devices", graph, 64, limit="10 s")
    timed("clicks, 64 replicas forced", graph, 64, sp.Strategy(replicas=64), limit="10 s")
    for name, workload in (("ratings", ratings), ("clicks", clicks)):
        print(f"{f'{name}, a new batch size':<34}{new_batch_size(workload):7.2f} s (limit 0.2 s)", flush=True)
    for batch in (8, 4096):
        small = timed(f"deep, batch {batch}, 8 devices", deep(largest // 10, batch), 8)
        large = timed(f"deep, batch {batch}, 8 devices", deep(largest, batch), 8, limit="30 s")
        print(f"{'  ten times the nodes':<34}{large / small:7.1f} x (limit 15 x)", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
