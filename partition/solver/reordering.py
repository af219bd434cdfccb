"""Annealing of a whole schedule. Each move changes devices or the order a little, and is timed exactly."""

import math
from typing import NamedTuple

import numpy as np

from sparcel.partition.solver.compiling import jitable, run
from sparcel.partition.solver.model import Groups, Tasks
from sparcel.partition.solver.timing import Clock, Schedule, simulate, timed

SPREAD = 0.1  # the weight of the devices' mean finish, which shows progress that the last finish hides


class _State(NamedTuple):
    order: np.ndarray
    place: np.ndarray  # of each task in the order
    device: np.ndarray
    room: np.ndarray
    critical: np.ndarray  # the tasks that the last finish waited for
    moved: np.ndarray  # by the move being tried: groups, and where they were
    origin: np.ndarray
    best_order: np.ndarray
    best_device: np.ndarray


def annealed(
    tasks: Tasks,
    groups: Groups,
    schedule: Schedule,
    ahead: np.ndarray,
    heat: float,
    moves: int,
    rng: np.random.Generator,
    steps: float,
) -> Schedule:
    """The best schedule met while cooling from `heat`. `ahead` bounds the time from each start to the end."""
    order, device = schedule.order[np.argsort(schedule.start[schedule.order], kind="stable")], schedule.device
    room = groups.room(device[tasks.members.items[tasks.members.first[:-1]]])
    critical, moved, origin = np.zeros((3, len(order) + 1), np.int64)
    state = _State(order, np.argsort(order), device.copy(), room, critical, moved, origin, order.copy(), device.copy())
    run(steps, _anneal, tasks, groups.memory, state, Clock.of(tasks), ahead, heat, moves, rng)
    return timed(tasks, state.best_order, state.best_device, steps)


@jitable
def _anneal(
    tasks: Tasks,
    memory: np.ndarray,
    state: _State,
    clock: Clock,
    ahead: np.ndarray,
    heat: float,
    moves: int,
    rng: np.random.Generator,
) -> None:
    count = len(state.order)
    least = energy = spread = math.inf
    critical = 0
    for move in range(moves):
        pick = 2 * rng.random()
        task = state.critical[int(pick * critical)] if pick < 1 and critical else int(pick % 1 * count)
        was, moved = state.place[task], 0
        if move:  # the first only takes the measure of the schedule
            kind = rng.random()
            moved = _propose(tasks, memory, state, task, kind, rng) if kind < 0.8 else 0
            if kind > 0.4 or not moved:
                _slide(state, task, _new_place(tasks, state, task, rng))
        fits = True
        for k in range(moved):
            group = state.moved[k]
            fits &= memory[group] == 0 or state.room[state.device[tasks.members.items[tasks.members.first[group]]]] >= 0

        limit = energy - heat * (1.05 - move / moves) * math.log(1 - rng.random())
        cost = math.inf
        if fits and (moved or was != state.place[task] or not move):
            cost = simulate(tasks, state.order, state.device, clock, ahead, limit - 0.98 * spread if move else limit)
        extra = _spread(clock)
        if cost + extra > limit:
            _slide(state, task, was)
            for k in range(moved - 1, -1, -1):
                _settle(tasks, memory, state, state.moved[k], state.origin[k])
            continue
        energy, spread, critical = cost + extra, extra, _trace(state, clock)
        if cost <= least:
            least = cost
            for k in range(count):
                state.best_order[k], state.best_device[k] = state.order[k], state.device[k]


@jitable
def _propose(tasks: Tasks, memory: np.ndarray, state: _State, task: int, kind: float, rng: np.random.Generator) -> int:
    """Move a task's group: alone, with some that it is joined to, or in exchange. Gives how many groups moved."""
    group, here, choices = tasks.group[task], state.device[task], tasks.choices
    there = state.device[_neighbour(tasks, task, rng)]
    exchange = 0.25 < kind < 0.55
    other = task
    if exchange:
        span = 1 + int(len(state.order) * rng.random() ** 3) + len(state.room)
        other = state.order[(state.place[task] + int((2 * rng.random() - 1) * span)) % len(state.order)]
        there = state.device[other]
    elif there == here or rng.random() < 0.5:
        there = choices.items[
            choices.first[group] + int(rng.random() * (choices.first[group + 1] - choices.first[group]))
        ]
    if there == here:
        return 0
    moved = 0
    tries = 1 if rng.random() < 0.6 else 1 + int(16 * rng.random() ** 2) * 2
    for side in range(1 + exchange):
        first, joined = moved, other if side else task
        for _ in range(tries):
            group = tasks.group[joined]
            if state.device[joined] == here and tasks.times[joined, there] < math.inf and moved < len(state.moved):
                state.moved[moved], state.origin[moved] = group, here
                _settle(tasks, memory, state, group, there)
                moved += 1
            if moved == first or tries == 1:
                break
            group = state.moved[first + int(rng.random() * (moved - first))]
            low, high = tasks.members.first[group], tasks.members.first[group + 1]
            joined = _neighbour(tasks, tasks.members.items[low + int(rng.random() * (high - low))], rng)
        here, there = there, here
    return moved


@jitable
def _neighbour(tasks: Tasks, task: int, rng: np.random.Generator) -> int:
    inputs, outputs = tasks.inputs, tasks.outputs
    before, after = inputs.first[task + 1] - inputs.first[task], outputs.first[task + 1] - outputs.first[task]
    k = int(rng.random() * (before + after))
    if k < before:
        return inputs.task[inputs.first[task] + k]
    return outputs.task[outputs.first[task] + k - before] if after else task


@jitable
def _settle(tasks: Tasks, memory: np.ndarray, state: _State, group: int, there: int) -> None:
    members = tasks.members
    state.room[state.device[members.items[members.first[group]]]] += memory[group]
    state.room[there] -= memory[group]
    for k in range(members.first[group], members.first[group + 1]):
        state.device[members.items[k]] = there


@jitable
def _new_place(tasks: Tasks, state: _State, task: int, rng: np.random.Generator) -> int:
    """Anywhere after the task's producers and before its consumers."""
    low, high = 0, len(state.order)
    for edge in range(tasks.inputs.first[task], tasks.inputs.first[task + 1]):
        low = max(low, state.place[tasks.inputs.task[edge]] + 1)
    for edge in range(tasks.outputs.first[task], tasks.outputs.first[task + 1]):
        high = min(high, state.place[tasks.outputs.task[edge]])
    return low + int(rng.random() * (high - low))


@jitable
def _slide(state: _State, task: int, place: int) -> None:
    step = 1 if place > state.place[task] else -1
    for k in range(state.place[task], place, step):
        state.order[k] = state.order[k + step]
        state.place[state.order[k]] = k
    state.order[place], state.place[task] = task, place


@jitable
def _spread(clock: Clock) -> float:
    squares = 0.0
    for free in clock.free:
        squares += free * free
    return SPREAD * math.sqrt(squares / len(clock.free))


@jitable
def _trace(state: _State, clock: Clock) -> int:
    """Note the critical path, and give its length."""
    latest = state.device[0]
    for device in range(len(clock.free)):
        if clock.free[device] > clock.free[latest]:
            latest = device
    task, length = clock.last[latest], 0
    while task >= 0:
        state.critical[length] = task
        task, length = clock.cause[task], length + 1
    return length
