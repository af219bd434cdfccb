"""Small models for the planner's tests, and plans for them that start nothing."""

import numpy as np

import sparcel as sp
from sparcel.partition.devices import uniform
from sparcel.partition.planner import make_plan


def step_graph(loss, params, batch, optimizer=None):
    with sp.Trainer(loss, params, optimizer or sp.optim.Adagrad(0.1)) as trainer:
        job = trainer._job
        return job._request(job._step, batch, is_step=True).computation.graph


def planned(model, devices, optimizer=None, memory=None, **strategy):
    hardware = uniform(devices, memory) if isinstance(devices, int) else devices
    return make_plan(step_graph(*model, optimizer), hardware, sp.Strategy(**strategy))


def tables(rows=(100_000, 10), batch=64, width=16):
    def loss(p, b):
        return np.mean(np.tanh(sum(table[ids] for table, ids in zip(p["tables"], b, strict=True)) @ p["w"]) ** 2)

    rng = np.random.default_rng(0)
    params = {"tables": [sp.init.normal((n, width)) for n in rows], "w": sp.init.normal((width,))}
    return loss, params, [rng.integers(0, n, batch) for n in rows]


def network(layers=8, width=256, batch=16):
    def loss(p, b):
        h = b["x"]
        for layer in p:
            h = np.tanh(h @ layer["w"] + layer["b"])
        return np.mean((h - b["y"]) ** 2)

    rng = np.random.default_rng(0)
    layer = {"w": sp.init.normal((width, width), std=width**-0.5), "b": sp.init.zeros((width,))}
    return loss, [layer] * layers, {name: rng.standard_normal((batch, width), np.float32) for name in "xy"}
