"""Placement as numbers alone, and a first solver for it: list scheduling."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from sparcel.graph.errors import PlacementError


@dataclass(frozen=True, eq=False)
class Problem:
    """`times[task, device]` is infinite where a task cannot run; a tensor is `(producer, consumers, size)`."""

    times: Any
    tensors: Sequence[tuple[int, Sequence[int], float]]
    _: KW_ONLY
    bandwidth: Any = math.inf
    latency: Any = 0
    overhead: Any = 0
    memory: Any = None
    capacity: Any = None
    groups: Sequence[Sequence[int]] = ()


@dataclass(frozen=True, eq=False)
class Solution:
    device: np.ndarray
    start: np.ndarray
    cost: float
    bound: float


def solve(problem: Problem, objective: str = "latency", seed: int = 0, *, effort: float = 1.0) -> Solution:
    """Each task in turn, which must be after its producers, goes where it finishes first."""
    times = np.asarray(problem.times, float)
    tasks, devices = times.shape
    latency, bandwidth = (np.broadcast_to(x, (devices, devices)) for x in (problem.latency, problem.bandwidth))
    memory = np.zeros(tasks) if problem.memory is None else np.asarray(problem.memory, float)
    room = np.full(devices, np.inf) if problem.capacity is None else np.array(problem.capacity, float)
    members = {task: list(group) for group in problem.groups for task in group}
    reads: list[list[tuple[int, float]]] = [[] for _ in range(tasks)]
    for producer, consumers, size in problem.tensors:
        for consumer in consumers:
            reads[consumer].append((producer, size))
    device, start, finish, free = np.full(tasks, -1), np.zeros(tasks), np.zeros(tasks), np.zeros(devices)
    for task in range(tasks):
        ready = free.copy()
        for producer, size in reads[task]:
            arrival = finish[producer] + latency[device[producer]] + size / bandwidth[device[producer]]
            arrival[device[producer]] = finish[producer]
            np.maximum(ready, arrival, out=ready)
        if device[task] < 0:
            group = members.get(task, [task])
            ends = np.where(room >= memory[group].sum(), ready + times[group].sum(0), np.inf)
            if ends.min() == np.inf:
                raise PlacementError(
                    f"task {task} needs {memory[group].sum():.0f} bytes, and no device it may use has room"
                )
            device[group] = ends.argmin()
            room[device[task]] -= memory[group].sum()
        start[task] = ready[device[task]]
        free[device[task]] = finish[task] = start[task] + times[task, device[task]]
    return Solution(device, start, float(free.max()), float(times.min(1).sum() / devices))
