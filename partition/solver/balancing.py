"""Even out the devices' loads, greedily or by annealing."""

import math
from typing import NamedTuple

import numpy as np

from sparcel.partition.solver.compiling import jitable, run
from sparcel.partition.solver.model import Groups

STAGES = 32  # of falling temperature


class _State(NamedTuple):
    device: np.ndarray
    load: np.ndarray
    room: np.ndarray
    held: np.ndarray
    best: np.ndarray
    moved: np.ndarray  # the groups moved since the best placement, so that keeping a new best is cheap


def dealt(groups: Groups, ranked: np.ndarray, steps: float) -> np.ndarray | None:
    """Each group in turn goes where it leaves the least load, nets aside. None if one finds no room."""
    device = np.zeros(len(ranked), np.int64)
    fits = run(steps, _deal, groups, ranked, device, np.zeros(len(groups.capacity)), groups.capacity.copy())
    return device if fits else None


@jitable
def _deal(groups: Groups, ranked: np.ndarray, device: np.ndarray, load: np.ndarray, room: np.ndarray) -> bool:
    for group in ranked:
        least = math.inf
        for option in range(len(load)):
            if load[option] + groups.times[group, option] < least and groups.memory[group] <= room[option]:
                least, device[group] = load[option] + groups.times[group, option], option
        if least == math.inf:
            return False
        load[device[group]] = least
        room[device[group]] -= groups.memory[group]
    return True


def annealed(
    groups: Groups,
    device: np.ndarray,
    price: np.ndarray,
    target: float,
    heat: float,
    moves: int,
    rng: np.random.Generator,
    steps: float,
) -> np.ndarray:
    """The best placement met while cooling from `heat`.

    The largest load alone would hide most progress. So the energy is the load above `target` on every
    device, plus all load at that device's `price`, which favours cheap cuts and fast devices.
    """
    free = groups.free()
    if not len(free):
        return device
    state = _State(
        device.copy(), groups.loads(device), groups.room(device), groups.held(device), device.copy(), device.copy()
    )
    run(steps, _anneal, groups, state, free, price, target, heat, moves, rng)
    return state.best


@jitable
def _anneal(
    groups: Groups,
    state: _State,
    free: np.ndarray,
    price: np.ndarray,
    target: float,
    heat: float,
    moves: int,
    rng: np.random.Generator,
) -> None:
    device, load, room = state.device, state.load, state.room
    least, unsaved = _largest(load), 0
    for move in range(moves):
        if move % (moves // STAGES + 1) == 0:
            heat *= 0.85
        group = free[int(rng.random() * len(free))]
        here, there = device[group], _destination(groups, device, group, rng)
        if here == there or groups.times[group, there] == math.inf:
            continue
        other = group  # or one that comes back in exchange
        if move % 2:
            for _ in range(2 * len(load)):
                pick = free[int(rng.random() * len(free))]
                if device[pick] == there and groups.times[pick, here] < math.inf:
                    other = pick
                    break
        weight = groups.memory[group] - (groups.memory[other] if other != group else 0.0)
        if weight > max(room[there], 0.0) or -weight > max(room[here], 0.0):
            continue

        at_here, at_there = _shift(groups, state, group, there)
        if other != group:
            back_there, back_here = _shift(groups, state, other, here)
            at_here, at_there = at_here + back_here, at_there + back_there
        rise = _rise(load[here], at_here, price[here], target) + _rise(load[there], at_there, price[there], target)
        if rise > 0 and (rise > 12 * heat or rng.random() > math.exp(-rise / heat)):
            _shift(groups, state, group, here)
            if other != group:
                _shift(groups, state, other, there)
            continue

        load[here] += at_here
        load[there] += at_there
        room[here] += weight
        room[there] -= weight
        if unsaved + 2 <= len(device):
            state.moved[unsaved], state.moved[unsaved + 1] = group, other
        unsaved += 2
        if _largest(load) <= least:
            for k in range(min(unsaved, len(device))):
                changed = state.moved[k] if unsaved <= len(device) else k
                state.best[changed] = device[changed]
            least, unsaved = _largest(load), 0


@jitable
def _destination(groups: Groups, device: np.ndarray, group: int, rng: np.random.Generator) -> int:
    """A neighbour's device, or any."""
    nets, ends = groups.nets, groups.ends
    first, last = nets.first[group], nets.first[group + 1]
    draw = 2 * rng.random()
    if draw < 1 and last > first:
        net = nets.items[first + int(draw * (last - first))]
        return device[ends.items[ends.first[net] + int(rng.random() * (ends.first[net + 1] - ends.first[net]))]]
    return int((draw - int(draw)) * len(groups.capacity))


@jitable
def _shift(groups: Groups, state: _State, group: int, there: int) -> tuple[float, float]:
    """Move a group. Gives the change in load where it was and where it goes; no other device's changes."""
    here, held = state.device[group], state.held
    left = entered = 0.0
    for k in range(groups.nets.first[group], groups.nets.first[group + 1]):
        net = groups.nets.items[k]
        whole = groups.ends.first[net + 1] - groups.ends.first[net]
        left += groups.size[net] * ((held[net, here] == whole) - (held[net, here] == 1))
        entered += groups.size[net] * ((held[net, there] == 0) - (held[net, there] == whole - 1))
        held[net, here] -= 1
        held[net, there] += 1
    state.device[group] = there
    return (
        left * groups.overhead[here] - groups.times[group, here],
        entered * groups.overhead[there] + groups.times[group, there],
    )


@jitable
def _rise(load: float, change: float, price: float, target: float) -> float:
    return price * change + max(load + change, target) - max(load, target)


@jitable
def _largest(load: np.ndarray) -> float:
    largest = 0.0
    for value in load:
        largest = max(largest, value)
    return largest
