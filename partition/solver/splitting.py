"""The best way to cut the groups, in their order, into one run for each device: a dynamic program."""

import itertools
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from sparcel.partition.solver.model import Groups

MOST_CELLS = 3_000_000  # states x places to cut x places to cut
MOST_STATES = 32  # ways to have used some of the devices; past that, they are used in one order


def split(groups: Groups, combine: np.ufunc, devices: np.ndarray) -> np.ndarray | None:
    """The device of each group, or None if no such placement is allowed. A device's run may be empty.

    `combine` joins the loads: `np.maximum` for a pipeline, `np.add` for one batch passing through.
    Devices of a few kinds are tried in every order, others in the order of `devices`.
    Groups that have no choice stay where they must, and count against their device.
    """
    device, free = groups.times.argmin(1), groups.free()
    if not len(free):
        return device
    pinned = np.ones(len(device), bool)
    pinned[free] = False
    busy = np.bincount(device[pinned], groups.times.min(1)[pinned], len(devices))
    room = groups.capacity - np.bincount(device[pinned], groups.memory[pinned], len(devices))
    loose = ~pinned[groups.ends.items]
    line = groups._replace(times=groups.times[free], memory=groups.memory[free]).wired(
        groups.ends.owners()[loose], np.searchsorted(free, groups.ends.items[loose]), groups.size
    )

    kinds: dict[tuple[object, ...], list[int]] = {}
    for each in devices.tolist():
        kinds.setdefault((line.times[:, each].tobytes(), busy[each], room[each], line.overhead[each]), []).append(each)
    queues = list(kinds.values()) if _states(list(kinds.values())) <= MOST_STATES else [devices.tolist()]
    block = _blocks(line, int((MOST_CELLS / _states(queues) / len(queues)) ** 0.5))
    line = line.merged(block)
    crossing, memory = _crossing(line), _run_sums(line.memory)

    @cache
    def loads(each: int) -> np.ndarray:
        barred = np.isinf(line.times[:, each])
        load = busy[each] + _run_sums(np.where(barred, 0, line.times[:, each])) + line.overhead[each] * crossing
        load[(_run_sums(barred) > 0) | (memory > room[each]) | np.tri(len(load), k=-1, dtype=bool)] = np.inf
        return load

    first_of_kind = {each: kind[0] for kind in kinds.values() for each in kind}
    chosen = _runs(queues, lambda each: loads(first_of_kind[each]), combine, len(line.times))
    if chosen is None:
        return None
    device[free] = chosen[block]
    return device if groups.room(device).min() >= 0 else None


def _states(queues: list[list[int]]) -> int:
    return math.prod(len(queue) + 1 for queue in queues)


def _runs(
    queues: list[list[int]], loads: Callable[[int], np.ndarray], combine: np.ufunc, count: int
) -> np.ndarray | None:
    """A state says how many devices of each queue are used. `loads(device)[i, j]` is its load with the run `i:j`."""
    first, *states = itertools.product(*(range(len(queue) + 1) for queue in queues))
    best = {first: np.r_[0.0, np.full(count, np.inf)]}  # the cost of placing each prefix

    def last_moves(state: tuple[int, ...]) -> list[tuple[int, tuple[int, ...]]]:
        return [(queues[k][used - 1], (*state[:k], used - 1, *state[k + 1 :])) for k, used in enumerate(state) if used]

    for state in states:
        best[state] = np.min([combine(best[old][:, None], loads(each)).min(0) for each, old in last_moves(state)], 0)
    state, end, chosen = states[-1], count, np.zeros(count, np.int64)
    if best[state][end] == np.inf:
        return None
    while end:
        moves = last_moves(state)
        costs = np.array([combine(best[old], loads(each)[:, end]) for each, old in moves])
        move, begin = divmod(int(costs.argmin()), count + 1)
        chosen[begin:end], state = moves[move]
        end = begin
    return chosen


def _blocks(line: Groups, most: int) -> np.ndarray:
    """Labels that leave about `most` places to cut: the cheapest in each equal stretch of count, work and memory."""
    count = len(line.times)
    if count <= most:
        return np.arange(count)
    first, last = _extent(line)
    crossing = (np.bincount(first + 1, line.size, count + 1) - np.bincount(last + 1, line.size, count + 1)).cumsum()
    bulk = sum(x / x.sum() for x in (np.ones(count), line.times.min(1), line.memory) if x.any())
    stretch = (np.cumsum(bulk) / np.sum(bulk) * most).astype(np.int64)
    ranked = np.lexsort((crossing[:count], stretch))
    begins = np.zeros(count, bool)
    begins[0] = begins[ranked[np.diff(stretch, prepend=-1) > 0]] = True
    return begins.cumsum() - 1


def _extent(line: Groups) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last group of each net."""
    return line.ends.items[line.ends.first[:-1]], line.ends.items[line.ends.first[1:] - 1]


def _run_sums(values: np.ndarray) -> np.ndarray:
    """`[i, j]` is the sum of `values[i:j]`."""
    prefix = np.r_[0, values.cumsum()]
    return prefix - prefix[:, None]


def _crossing(line: Groups) -> np.ndarray:
    """`[i, j]` is the size of the nets that lie partly inside the run `i:j` and partly outside."""
    net, group, count = line.ends.owners(), line.ends.items, len(line.times) + 1

    def within(low: np.ndarray, high: np.ndarray, size: np.ndarray) -> np.ndarray:
        table = np.bincount(low * count + high + 1, size, count * count).reshape(count, count)
        return table[::-1].cumsum(0)[::-1].cumsum(1)

    # A run that touches a net holds one more of its groups than of the gaps between them.
    gap = np.flatnonzero(net[1:] == net[:-1])
    touched = within(group, group, line.size[net]) - within(group[gap], group[gap + 1], line.size[net[gap]])
    return touched - within(*_extent(line), line.size)
