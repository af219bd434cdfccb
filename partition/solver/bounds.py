"""Costs that no placement can beat."""

import numpy as np

from sparcel.partition.solver.compiling import jitable, run
from sparcel.partition.solver.model import Groups, Tasks


def reached(cost: float, bound: float) -> bool:
    return cost <= bound * (1 + 1e-9)


def speeds(groups: Groups) -> np.ndarray:
    """How fast each device runs what it can run, next to the fastest."""
    allowed = np.isfinite(groups.times)
    taken = np.where(allowed, groups.times, 0).sum(0)
    least = np.where(allowed, groups.times.min(1)[:, None], 0).sum(0)
    return np.divide(least, taken, out=np.ones_like(taken), where=least > 0)


def load_bound(groups: Groups, effort: float) -> float:
    """The busiest device has at least any weighted mean of the loads, and each group adds its least to that mean.

    The weights climb towards the best ones, which give the bound of the linear relaxation.
    """
    least, count = groups.times.min(1), len(groups.capacity)
    pinned = np.isfinite(groups.times).sum(1) == 1
    busy = np.bincount(groups.times[pinned].argmin(1), least[pinned], count)
    bound = max(least.max(), busy.max(), least.sum() / count)
    if len(least) > count:  # two of the longest must share a device
        bound = max(bound, np.sort(least)[-count - 1 :][:2].sum())
    times, weight = groups.times[~pinned], speeds(groups)
    for done in range(50 if effort and times.any() else 1):
        device = (times * weight).argmin(1)
        load = busy + np.bincount(device, times[np.arange(len(times)), device], count)
        bound = max(bound, (load * weight).sum() / weight.sum())
        if not load.any():
            break
        weight = weight * (1 + load / load.max() / (2 + done))
    return float(bound)


def remaining(tasks: Tasks, steps: float) -> np.ndarray:
    """`[task, device]`: the least time from its finish there to the end, were no device ever busy."""
    elsewhere = np.where(np.eye(len(tasks.overhead), dtype=bool), np.nan, 1)
    latency = np.fmin.reduce(tasks.latency * elsewhere, 1, initial=tasks.latency.max())
    bandwidth = np.fmax.reduce(tasks.bandwidth * elsewhere, 1, initial=tasks.bandwidth.min())
    rest = np.zeros_like(tasks.times)
    pace = 1 / bandwidth + tasks.overhead
    run(steps, _remaining, tasks, latency, pace, rest, np.full(len(rest), np.inf))
    return rest


@jitable
def _remaining(tasks: Tasks, latency: np.ndarray, pace: np.ndarray, rest: np.ndarray, soonest: np.ndarray) -> None:
    outputs, choices = tasks.outputs, tasks.choices
    for place in range(len(tasks.order) - 1, -1, -1):
        task = tasks.order[place]
        group = tasks.group[task]
        for k in range(choices.first[group], choices.first[group + 1]):
            device, longest = choices.items[k], 0.0
            for edge in range(outputs.first[task], outputs.first[task + 1]):
                consumer = outputs.task[edge]
                away = latency[device] + outputs.size[edge] * pace[device] + soonest[consumer]
                longest = max(longest, min(away, tasks.times[consumer, device] + rest[consumer, device]))
            rest[task, device] = longest
            soonest[task] = min(soonest[task], tasks.times[task, device] + longest)
