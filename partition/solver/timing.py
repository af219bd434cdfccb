"""When each task runs, given its device and one order for all: the definition of a schedule's cost."""

import math
from typing import NamedTuple

import numpy as np

from sparcel.partition.solver.compiling import jitable, run
from sparcel.partition.solver.model import Tasks


class Schedule(NamedTuple):
    order: np.ndarray  # producers first; each device runs its tasks in this order
    device: np.ndarray
    start: np.ndarray
    cost: float


class Clock(NamedTuple):
    """What `simulate` writes."""

    start: np.ndarray
    sent: np.ndarray  # when each task's outputs have left
    cause: np.ndarray  # the task that each one waited for, or -1
    free: np.ndarray  # when each device is
    last: np.ndarray  # the task that each device ran last
    unread: np.ndarray  # [tensor, device]: sent there, and not yet received

    @staticmethod
    def of(tasks: Tasks) -> "Clock":
        count, devices = tasks.times.shape
        tensors = tasks.inputs.tensor.max(initial=-1) + 1 if tasks.overhead.any() else 0
        return Clock(
            np.zeros(count),
            np.zeros(count),
            np.zeros(count, np.int64),
            np.zeros(devices),
            np.zeros(devices, np.int64),
            np.zeros((tensors, devices), bool),
        )


def timed(tasks: Tasks, order: np.ndarray, device: np.ndarray, steps: float) -> Schedule:
    clock = Clock.of(tasks)
    cost = run(steps, simulate, tasks, order, device, clock, tasks.times, math.inf)
    return Schedule(order, device, clock.start, cost)


@jitable
def flight(tasks: Tasks, sender: int, receiver: int, size: float) -> float:
    return tasks.latency[sender, receiver] + size / tasks.bandwidth[sender, receiver]


@jitable
def simulate(
    tasks: Tasks, order: np.ndarray, device: np.ndarray, clock: Clock, ahead: np.ndarray, limit: float
) -> float:
    """The last finish; or infinity, once a start plus `ahead[task, device]` passes `limit`.

    When its inputs have arrived, a task's device receives those that are new to it, runs it, and sends its outputs.
    """
    inputs, outputs, overheads = tasks.inputs, tasks.outputs, len(clock.unread) > 0
    for here in range(len(clock.free)):
        clock.free[here], clock.last[here] = 0.0, -1
    end = 0.0
    for task in order:
        here = device[task]
        now, cause = clock.free[here], clock.last[here]
        for edge in range(inputs.first[task], inputs.first[task + 1]):
            producer = inputs.task[edge]
            arrival = clock.sent[producer] + flight(tasks, device[producer], here, inputs.size[edge])
            if arrival > now:
                now, cause = arrival, producer
        if overheads:
            for edge in range(inputs.first[task], inputs.first[task + 1]):
                if device[inputs.task[edge]] != here and clock.unread[inputs.tensor[edge], here]:
                    clock.unread[inputs.tensor[edge], here] = False
                    now += tasks.overhead[here] * inputs.size[edge]
        if now + ahead[task, here] > limit:
            return math.inf
        clock.start[task], clock.cause[task] = now, cause
        now += tasks.times[task, here]
        end = max(end, now)
        if overheads:
            paid = -1  # a tensor's edges are adjacent
            for edge in range(outputs.first[task], outputs.first[task + 1]):
                tensor, there = outputs.tensor[edge], device[outputs.task[edge]]
                clock.unread[tensor, there] = True
                if there != here and tensor != paid:
                    now, paid = now + tasks.overhead[here] * outputs.size[edge], tensor
        clock.sent[task] = clock.free[here] = now
        clock.last[here] = task
    return end
