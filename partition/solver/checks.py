"""From a user's `Problem` to flat arrays, or to an error that says what is wrong with it."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sparcel.graph.errors import PlacementError
from sparcel.partition.solver.coarsening import root
from sparcel.partition.solver.model import Edges, Groups, Lists, Tasks

if TYPE_CHECKING:
    from sparcel.partition.problem import Problem

LARGEST = 1e100  # so that sums and products of costs stay finite


def checked(problem: "Problem") -> tuple[Tasks, Groups]:
    times = _array("times", problem.times)
    if times.ndim != 2 or not times.shape[1]:
        raise PlacementError(
            f"times must be a table of tasks x devices, with a device or more, not of shape {times.shape}"
        )
    count, devices = times.shape
    times = _numbers("times", times, times.shape, infinite=True)
    latency = _numbers("latency", problem.latency, (devices, devices), diagonal=0)
    bandwidth = _numbers(
        "bandwidth", problem.bandwidth, (devices, devices), 1 / LARGEST, infinite=True, diagonal=np.inf
    )
    overhead = _numbers("overhead", problem.overhead, (devices,))
    memory = _numbers("memory", 0 if problem.memory is None else problem.memory, (count,))
    capacity = _numbers("capacity", np.inf if problem.capacity is None else problem.capacity, (devices,), infinite=True)
    capacity *= 1 + 1e-15  # 0.1 and 0.2 fit in 0.3

    tensor, producer, consumer, size = _edges(problem.tensors, count)
    inputs = _listed(consumer, producer, tensor, size, count)
    outputs = _listed(producer, consumer, tensor, size, count)
    order = _ordered(inputs)

    none = Lists(np.zeros(1, np.int64), np.zeros(0, np.int64))
    alone = Groups(times, memory, capacity, overhead, np.zeros(0), none, none)
    alone = alone.wired(np.tile(tensor, 2), np.concatenate([producer, consumer]), size)
    group = _grouped(problem.groups, order)
    groups = alone.merged(group)
    members = Lists.of(group, np.arange(count), len(groups.times))
    allowed = _allowed(groups, members)
    groups.times[~allowed], times[~allowed[group]] = np.inf, np.inf
    owner, choice = np.nonzero(allowed)
    choices = Lists.of(owner, choice, len(allowed))
    return Tasks(times, inputs, outputs, order, latency, bandwidth, overhead, group, members, choices), groups


def _array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise PlacementError(f"{name} must be an array of numbers: {error}") from None


def _numbers(
    name: str,
    value: Any,
    shape: tuple[int, ...],
    least: float = 0,
    infinite: bool = False,
    diagonal: float | None = None,
) -> np.ndarray:
    """A checked copy of `value`, which is a scalar or has the given shape."""
    given = _array(name, value)
    if given.shape not in ((), shape):
        raise PlacementError(f"{name} must be a number or have shape {shape}, not {given.shape}")
    array = np.full(shape, given)
    if diagonal is not None:
        np.fill_diagonal(array, diagonal)
    valid = (array >= least) & ((array <= LARGEST) | (infinite & np.isinf(array)))
    if not valid.all():
        index = np.argwhere(~valid)[0].tolist()
        raise PlacementError(
            f"{name}{index if given.ndim else ''} is {array[tuple(index)]}, but must be "
            f"from {least:g} to {LARGEST:g}{', or infinite' if infinite else ''}"
        )
    return array


def _task_numbers(where: str, given: Any, count: int) -> list[int]:
    try:
        tasks = list(map(operator.index, given))
    except TypeError:
        raise PlacementError(f"{where} must list tasks by their numbers, not {given!r:.80}") from None
    for task in tasks:
        if not 0 <= task < count:
            raise PlacementError(f"{where} names task {task}, but times has {count} tasks, numbered from 0")
    return tasks


def _sequence(name: str, given: Any) -> list[Any]:
    try:
        return list(given)
    except TypeError:
        raise PlacementError(f"{name} must be a sequence, not {given!r:.80}") from None


def _edges(tensors: Any, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The tensor, producer and consumer of each edge, and each tensor's size."""
    edges: list[int] = []
    sizes = []
    for k, entry in enumerate(_sequence("tensors", tensors)):
        try:
            producer, consumers, size = entry
            ends = [producer, *consumers]
            sizes.append(float(size))
        except (TypeError, ValueError, OverflowError):
            raise PlacementError(f"tensors[{k}] must be (producer, [consumers], size), not {entry!r:.80}") from None
        producer, *consumers = _task_numbers(f"tensors[{k}]", ends, count)
        for consumer in dict.fromkeys(consumers):
            edges += k, producer, consumer
    table = np.array(edges, np.int64).reshape(-1, 3)
    return table[:, 0], table[:, 1], table[:, 2], _numbers("the size of tensors", sizes, (len(sizes),))


def _listed(owner: np.ndarray, other: np.ndarray, tensor: np.ndarray, size: np.ndarray, count: int) -> Edges:
    first, edge = Lists.of(owner, np.arange(len(owner)), count)
    carried = tensor[edge]
    return Edges(first, other[edge], carried, size[carried], size[carried] / np.bincount(tensor)[carried])


def _ordered(inputs: Edges) -> np.ndarray:
    """Depth first, and the deepest producer first, so that each weight or side branch comes just before its use."""
    first, producers = inputs.first.tolist(), inputs.task.tolist()
    depths = [0] * (len(first) - 1)
    for task in _walk(first, producers, range(len(depths))):
        depths[task] = 1 + max([depths[each] for each in producers[first[task] : first[task + 1]]], default=0)
    depth, consumer = np.array(depths, np.int64), Lists(inputs.first, inputs.task).owners()
    producers = inputs.task[np.lexsort((-depth[inputs.task], consumer))].tolist()
    return np.array(_walk(first, producers, np.argsort(-depth, kind="stable").tolist()), np.int64)


def _walk(first: list[int], producers: list[int], results: Sequence[int]) -> list[int]:
    edge, done = first[:-1], [False] * len(results)
    order = []
    for result in results:
        path = [] if done[result] else [result]
        while path:
            task = path[-1]
            if edge[task] == first[task + 1]:
                done[task] = True
                order.append(path.pop())
                continue
            producer = producers[edge[task]]
            edge[task] += 1
            if not done[producer]:
                if edge[producer] > first[producer]:  # begun and not done, so it is on the path
                    cycle = [producer, *reversed(path[path.index(producer) :])]
                    shown = cycle if len(cycle) <= 10 else [*cycle[:8], "...", producer]
                    raise PlacementError(
                        f"the tensors form a cycle, so no task of it can start: {' -> '.join(map(str, shown))}"
                    )
                path.append(producer)
    return order


def _grouped(groups: Any, order: np.ndarray) -> np.ndarray:
    """Each task's group. Groups that overlap are one.

    They are numbered along a line on which each new group in `order` follows that of the task before.
    So a backward pass whose groups lead back through the forward pass is folded onto it.
    """
    parent = list(range(len(order)))
    for k, given in enumerate(_sequence("groups", groups)):
        tasks = _task_numbers(f"groups[{k}]", given, len(order))
        for task in tasks[1:]:
            parent[root(parent, task)] = root(parent, tasks[0])
    roots = [root(parent, task) for task in range(len(order))]
    following, previous = {-1: -1}, -1
    for task in order.tolist():
        if roots[task] not in following:
            following[roots[task]], following[previous] = following[previous], roots[task]
        previous = roots[task]
    number, group = np.zeros_like(order), -1
    for place in range(len(following) - 1):
        group = following[group]
        number[group] = place
    return number[roots]


def _allowed(groups: Groups, members: Lists) -> np.ndarray:
    """The devices on which each group can run, and has room beside the groups that can go nowhere else."""

    def name(group: int) -> str:
        tasks = members.items[members.first[group] : members.first[group + 1]].tolist()
        listed = ", ".join(map(str, tasks[:8])) + (", ..." if len(tasks) > 8 else "")
        return f"the group of tasks {listed}" if len(tasks) > 1 else f"task {listed}"

    allowed = np.isfinite(groups.times)
    for group in np.flatnonzero(~allowed.any(1)).tolist():
        raise PlacementError(f"{name(group)} can run on no device: its time is infinite on each")
    pinned = allowed.sum(1) == 1
    needed = np.bincount(allowed[pinned].argmax(1), groups.memory[pinned], len(groups.capacity))
    for device in np.flatnonzero(needed > groups.capacity):
        largest = np.argmax(np.where(pinned & allowed[:, device], groups.memory, 0))
        raise PlacementError(
            f"the tasks that can run only on device {device} need {needed[device]:,.14g} of memory, but it has "
            f"{groups.capacity[device]:,.14g}; the largest is {name(int(largest))}"
        )
    room = np.where(allowed, groups.capacity - needed, -1)
    allowed &= pinned[:, None] | (groups.memory[:, None] <= room)
    for group in np.flatnonzero(~allowed.any(1)).tolist():
        raise PlacementError(
            f"{name(group)} needs {groups.memory[group]:,.14g} of memory, but no device that can run it "
            f"has more than {room[group].max():,.14g} to spare"
        )
    return allowed
