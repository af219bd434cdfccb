"""The search for the placement whose busiest device has the least to do.

Moving one small group at a time gets stuck behind dear tensors. So each cycle joins groups into
ever fewer clusters, anneals those, and undoes the joins level by level while it cools.
Several placements start, and the worst drop out as the work runs down.
"""

from typing import NamedTuple

import numpy as np

from sparcel.partition.solver.balancing import annealed
from sparcel.partition.solver.bounds import load_bound, reached, speeds
from sparcel.partition.solver.coarsening import levels
from sparcel.partition.solver.model import Groups, Tasks
from sparcel.partition.solver.packing import packed
from sparcel.partition.solver.splitting import split
from sparcel.partition.solver.timing import timed

MOST_STEPS = 100_000_000
STEPS_PER_PAIR = 10_000  # of free groups, for each device
STARTS = 8


class _Placed(NamedTuple):
    cost: float
    device: np.ndarray


def search(
    tasks: Tasks, groups: Groups, rng: np.random.Generator, effort: float
) -> tuple[np.ndarray, np.ndarray, float, float]:
    if not groups.overhead.any():
        groups = groups.unwired()
    bound = load_bound(groups, effort)
    work = effort * min(MOST_STEPS, STEPS_PER_PAIR * len(groups.free()) ** 2 * len(groups.capacity))
    device = balanced(groups, packed(groups, rng), bound, work, rng)
    schedule = timed(tasks, tasks.order, device[tasks.group], tasks.steps())
    return schedule.device, schedule.start, groups.loads(device).max(), bound


def balanced(groups: Groups, fitting: np.ndarray, bound: float, work: float, rng: np.random.Generator) -> np.ndarray:
    """The device of each group, no worse than `fitting`, after about `work` steps."""

    def best_of(*devices: np.ndarray | None) -> _Placed:
        placed = (_Placed(groups.loads(device).max(), device) for device in devices if device is not None)
        return min(placed, key=lambda each: each.cost)

    fastest = np.argsort(-speeds(groups), kind="stable")
    best = best_of(fitting, split(groups, np.maximum, fastest))
    pool, spent = [best], 0.0
    while spent < work and not reached(best.cost, bound):
        if len(pool) < STARTS and spent < work / 4:
            device, steps = _fresh(groups, best.cost, rng, work)
            pool.insert(0, best_of(fitting, device))
            spent += steps
        elif len(pool) > 1 + (1 - spent / work) * STARTS:
            pool.pop(int(np.argmax([each.cost for each in pool])))
        oldest = pool.pop(0)
        device, steps = _cycle(groups, oldest.device, best.cost, work - spent, rng, work)
        spent += steps
        pool.append(best_of(device, oldest.device))
        best = min(pool[-1], best, key=lambda each: each.cost)
    return best.device


def _fresh(groups: Groups, cost: float, rng: np.random.Generator, work: float) -> tuple[np.ndarray | None, float]:
    """A split of clusters, which can mend what is bad about the order of the groups. Also the steps taken."""
    kinds = np.isfinite(groups.times) @ rng.random(len(groups.capacity))
    fewest = len(groups.capacity) * rng.uniform(4, 16)
    coarse = levels(groups, kinds, cost / 4, fewest, rng, work)
    device = split(coarse[-1].groups, np.maximum, rng.permutation(len(groups.capacity)))
    return None if device is None else device[coarse[-1].label], sum(level.steps for level in coarse)


def _cycle(
    groups: Groups, device: np.ndarray, cost: float, left: float, rng: np.random.Generator, work: float
) -> tuple[np.ndarray, float]:
    """Try to beat `cost` from `device`. Each cycle draws its own settings, as no one choice suits all graphs."""
    count = len(groups.capacity)
    coarse = levels(groups, device, cost * rng.uniform(0.1, 1), count * rng.uniform(2, 12), rng, work)
    price = speeds(groups) * 0.4 * 10 ** rng.uniform(-1.5, 0)
    target = cost * (1 - 0.15 * 10 ** rng.uniform(-2, 0))
    heat = cost * 0.04 * 10 ** rng.uniform(-1, 0) * min(1, 20 * count / len(coarse[-1].groups.times))
    per_move = sum(4 + level.groups.steps() / len(level.groups.times) for level in coarse)
    moves = int(min(100 * count * len(coarse[-1].groups.times), left / per_move)) + 1
    for level in reversed(coarse):
        clustered = np.zeros(len(level.groups.times), np.int64)
        clustered[level.label] = device
        device = annealed(level.groups, clustered, price, target, heat, moves, rng, work)[level.label]
        heat *= 0.4
    return device, moves * per_move + sum(level.steps for level in coarse)
