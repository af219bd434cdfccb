"""Placement as numbers alone: tasks, the tensors between them, and devices."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from sparcel.graph.errors import PlacementError
from sparcel.partition.solver import latency, throughput
from sparcel.partition.solver.checks import checked


@dataclass(frozen=True, eq=False)
class Problem:
    """Tasks to place on devices, which run one task at a time.

    `times[task, device]` is infinite where a task cannot run. A tensor is `(producer, consumers, size)`,
    and reaches another device `latency + size / bandwidth` later (scalars, or sender x receiver).
    `overhead[device] * size` keeps a device busy, once for the sender and once for each device that receives.
    `memory[task]` adds up to at most `capacity[device]`. The tasks of a group share a device.
    """

    times: ArrayLike
    tensors: Sequence[tuple[int, Sequence[int], float]]
    _: KW_ONLY
    bandwidth: ArrayLike = math.inf
    latency: ArrayLike = 0
    overhead: ArrayLike = 0
    memory: ArrayLike | None = None
    capacity: ArrayLike | None = None
    groups: Sequence[Sequence[int]] = ()


@dataclass(frozen=True, eq=False)
class Solution:
    """Where and when each task runs, what that costs, and a cost that no solution can beat."""

    device: np.ndarray
    start: np.ndarray
    cost: float
    bound: float


def solve(problem: Problem, objective: str = "latency", seed: int = 0, *, effort: float = 1.0) -> Solution:
    """Minimise the time of the last finish (`"latency"`) or the busiest device's load (`"throughput"`).

    The search does a fixed amount of work, proportional to `effort`, so equal arguments give equal results.
    """
    searches = {"latency": latency.search, "throughput": throughput.search}
    if not isinstance(objective, str) or objective not in searches:
        raise PlacementError(f"objective must be 'latency' or 'throughput', not {objective!r}")
    if not isinstance(seed, Integral) or seed < 0:
        raise PlacementError(f"seed must be a whole number, 0 or more, not {seed!r}")
    if not isinstance(effort, Real) or not 0 <= effort < math.inf:
        raise PlacementError(f"effort must be a finite number, 0 or more, not {effort!r}")
    tasks, groups = checked(problem)
    if not len(tasks.times):
        return Solution(np.zeros(0, np.int64), np.zeros(0), 0.0, 0.0)
    device, start, cost, bound = searches[objective](tasks, groups, np.random.default_rng(seed), effort)
    return Solution(device, start, float(cost), float(min(bound, cost)))  # a tight bound may be rounded past the cost
