"""List scheduling: each task in turn takes the device, and the earliest gap on it, that looks best.

A sweep can look ahead in two ways. A table says how long the rest will take from each device.
Or a guide does: a whole schedule, made in the opposite direction of time, whose finishes are
therefore the lengths of the paths that remain. Sweeps to and fro, each guided by the last,
close gaps and shorten the critical path.
"""

import math
from typing import NamedTuple

import numpy as np

from sparcel.partition.solver.compiling import jitable, run
from sparcel.partition.solver.model import Groups, Tasks
from sparcel.partition.solver.timing import flight

MOST_GAP_VISITS = 200_000_000  # only the latest gaps are tried where all of them would take more


class Swept(NamedTuple):
    order: np.ndarray
    device: np.ndarray
    finish: np.ndarray  # with overheads only estimated


class Style(NamedTuple):
    """How a guide is followed."""

    paths: float = 0.0  # the weight of the path through a task's consumers
    queues: float = 0.0  # and of the path through the next task that the guide has on the device
    noise: float = 0.0  # the most that chance adds to a device's score
    loyalty: float = 0.0  # the chance that a group stays where the guide has it


class _Board(NamedTuple):
    home: np.ndarray  # of each group, or -1
    room: np.ndarray
    start: np.ndarray
    finish: np.ndarray
    gaps: np.ndarray  # how many each device has; the last never ends
    opens: np.ndarray
    closes: np.ndarray
    queue: np.ndarray  # for each device, the guide's first task that is still to come, or -1
    behind: np.ndarray  # the task after each in its queue


def ranked(tasks: Tasks, weight: np.ndarray, steps: float) -> np.ndarray:
    """HEFT's order: by the longest path to the end, with these weights and mean transfers."""
    apart = ~np.eye(len(tasks.overhead), dtype=bool)
    links = max(1, apart.sum())
    latency, pace = tasks.latency.sum() / links, (1 / tasks.bandwidth).sum() / links + 2 * tasks.overhead.mean()
    rank = weight.copy()
    run(steps, _lengthen, tasks, rank, latency, pace, True)
    return tasks.order[np.argsort(-rank[tasks.order], kind="stable")]


def prioritised(tasks: Tasks, priority: np.ndarray, steps: float) -> np.ndarray:
    """The order of falling priority, but with producers pulled ahead of their consumers."""
    rank = priority.copy()
    run(steps, _lengthen, tasks, rank, 0.0, 0.0, False)
    return tasks.order[np.argsort(-rank[tasks.order], kind="stable")]


@jitable
def _lengthen(tasks: Tasks, rank: np.ndarray, latency: float, pace: float, add: bool) -> None:
    for place in range(len(rank) - 1, -1, -1):
        task, longest = tasks.order[place], 0.0
        for edge in range(tasks.outputs.first[task], tasks.outputs.first[task + 1]):
            longest = max(longest, latency + pace * tasks.outputs.size[edge] + rank[tasks.outputs.task[edge]])
        rank[task] = rank[task] + longest if add else max(rank[task], longest)


def sweep(
    tasks: Tasks,
    groups: Groups,
    order: np.ndarray,
    ahead: np.ndarray,
    guide: Swept | None,
    style: Style,
    rng: np.random.Generator,
    steps: float,
) -> Swept | None:
    """None if a group finds no room. With a guide that cannot happen, as each keeps its place there until its turn."""
    count, devices = tasks.times.shape
    held = np.where(np.diff(tasks.choices.first) == 1, tasks.choices.items[tasks.choices.first[:-1]], -1)
    home = held.copy()
    if guide is None:
        guide = Swept(order[:0], np.full(count, -1), np.zeros(count))
    else:
        held[tasks.group] = guide.device
    board = _Board(
        home,
        groups.capacity - np.bincount(held + 1, groups.memory, devices + 1)[1:],
        np.zeros(count),
        np.full(count, -1.0),
        np.ones(devices, np.int64),
        np.zeros((devices, count + 1)),
        np.full((devices, count + 1), np.inf),
        np.full(devices, -1),
        np.zeros(count, np.int64),
    )
    reach = max(16, MOST_GAP_VISITS // len(tasks.choices.items) * len(home) // count)
    if not run(steps, _sweep, tasks, groups, order, ahead, guide, style, board, reach, rng):
        return None
    return Swept(order[np.argsort((board.start + board.finish)[order], kind="stable")], home[tasks.group], board.finish)


@jitable
def _sweep(
    tasks: Tasks,
    groups: Groups,
    order: np.ndarray,
    ahead: np.ndarray,
    guide: Swept,
    style: Style,
    board: _Board,
    reach: int,
    rng: np.random.Generator,
) -> bool:
    for task in guide.order:
        board.behind[task], board.queue[guide.device[task]] = board.queue[guide.device[task]], task
    for task in order:
        group, before = tasks.group[task], guide.device[task]
        board.finish[task] = 0.0
        while before >= 0 and board.queue[before] >= 0 and board.finish[board.queue[before]] >= 0:
            board.queue[before] = board.behind[board.queue[before]]
        if board.home[group] < 0 and style.loyalty and rng.random() < style.loyalty:
            board.home[group] = before
        free = board.home[group] < 0

        least, chosen, chosen_gap = math.inf, -1, 0
        for k in range(
            tasks.choices.first[group], tasks.choices.first[group + 1] if free else tasks.choices.first[group] + 1
        ):
            here = tasks.choices.items[k] if free else board.home[group]
            if free and here != before and groups.memory[group] > max(board.room[here], 0.0):
                continue
            ready, busy = _arrival(tasks, board, task, here)
            if ready + busy + ahead[task, here] >= least:
                continue
            gap = _gap(board, here, ready, busy, reach)
            start = max(ready, board.opens[here, gap])
            score = start + busy + ahead[task, here]
            if here != before:
                score += max(0.0, groups.times[group, here] - tasks.times[task, here])
            if free and before >= 0 and score < least:
                waiting = board.queue[here] if gap == board.gaps[here] - 1 else -1
                queue = style.queues * guide.finish[waiting] if waiting >= 0 else 0.0
                path = style.paths * _path(tasks, guide, task, here) if style.paths else 0.0
                score += max(queue, path) + style.noise * rng.random()
            if score < least:
                least, chosen, chosen_gap = score, here, gap
                board.start[task], board.finish[task] = start, start + busy
        if chosen < 0:
            return False
        if free:
            board.home[group] = chosen
            board.room[chosen] -= groups.memory[group]
            if before >= 0:
                board.room[before] += groups.memory[group]
        _occupy(board, chosen, chosen_gap, board.start[task], board.finish[task])
    return True


@jitable
def _arrival(tasks: Tasks, board: _Board, task: int, here: int) -> tuple[float, float]:
    """When the inputs are here, and how long the task then takes. Both ends' overheads are laid on the consumers."""
    inputs, ready, busy = tasks.inputs, 0.0, tasks.times[task, here]
    for edge in range(inputs.first[task], inputs.first[task + 1]):
        there = board.home[tasks.group[inputs.task[edge]]]
        arrival = board.finish[inputs.task[edge]]
        if there != here:
            both = tasks.overhead[there] + tasks.overhead[here]
            arrival += flight(tasks, there, here, inputs.size[edge]) + both * (inputs.size[edge] - inputs.share[edge])
            busy += both * inputs.share[edge]
        ready = max(ready, arrival)
    return ready, busy


@jitable
def _path(tasks: Tasks, guide: Swept, task: int, here: int) -> float:
    outputs, longest = tasks.outputs, 0.0
    for edge in range(outputs.first[task], outputs.first[task + 1]):
        there, length = guide.device[outputs.task[edge]], guide.finish[outputs.task[edge]]
        if there != here:
            size = outputs.size[edge]
            length += flight(tasks, here, there, size) + (tasks.overhead[there] + tasks.overhead[here]) * size
        longest = max(longest, length)
    return longest


@jitable
def _gap(board: _Board, here: int, ready: float, busy: float, reach: int) -> int:
    """The earliest of the last `reach` gaps that is long enough."""
    found = board.gaps[here] - 1
    for gap in range(found - 1, max(found - reach, -1), -1):
        if board.closes[here, gap] < ready + busy:
            break
        if board.opens[here, gap] + busy <= board.closes[here, gap]:
            found = gap
    return found


@jitable
def _occupy(board: _Board, here: int, gap: int, start: float, finish: float) -> None:
    if start > board.opens[here, gap]:
        for later in range(board.gaps[here], gap, -1):
            board.opens[here, later] = board.opens[here, later - 1]
            board.closes[here, later] = board.closes[here, later - 1]
        board.gaps[here] += 1
        board.closes[here, gap] = start
        gap += 1
    board.opens[here, gap] = finish
