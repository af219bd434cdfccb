"""Seeded scheduling problems, and references for them that share no code with the solver."""

import itertools
import math
from collections import defaultdict

import numpy as np

from sparcel.partition import Problem


def layered(count, rng):
    width = max(2, round(count**0.5 * rng.uniform(0.5, 2)))
    return [
        (int(producer), task)
        for task in range(width, count)
        for producer in (task // width - 1) * width + rng.choice(width, min(width, rng.integers(1, 4)), replace=False)
    ]


def scattered(count, rng):
    return [
        (int(producer), task) for task in range(1, count) for producer in set(rng.integers(0, task, rng.integers(4)))
    ]


def fork_join(count, rng):
    edges, fork = [], 0
    while fork < count - 1:
        join = min(count - 1, fork + int(rng.integers(4, 30)))
        edges += [edge for task in range(fork + 1, join) for edge in ((fork, task), (task, join))] or [(fork, join)]
        fork = join
    return edges


def tree(count, rng):
    edges = [((task - 1) // int(rng.integers(2, 4)), task) for task in range(1, count)]
    return edges if rng.random() < 0.5 else [(count - 1 - child, count - 1 - parent) for parent, child in edges]


def stencil(count, rng):
    width = max(3, round(count**0.5))
    return [
        (task - width + step, task)
        for task in range(width, count)
        for step in (-1, 0, 1)
        if 0 <= task % width + step < width
    ]


def butterfly(count, rng):
    bits = max(1, int(math.log2(count)) // 2 + 1)
    width = 2**bits
    return [(task - width ^ flip, task) for task in range(width, count) for flip in (0, 1 << task // width % bits)]


SHAPES = [layered, scattered, fork_join, tree, stencil, butterfly]


def generated(shape, count, devices, equal, dearness, rng):
    """A tensor for each edge. A mean transfer takes `dearness` times as long as a mean task."""
    times = rng.uniform(1, 19, (count, 1)) * (np.ones(devices) if equal else rng.uniform(0.5, 1.5, (count, devices)))
    links = np.ones((devices, devices)) if equal else rng.uniform(0.5, 1.5, (devices, devices))
    tensors = [(producer, [consumer], rng.uniform(0, 20 * dearness)) for producer, consumer in shape(count, rng)]
    return Problem(times, tensors, bandwidth=(links + links.T) / 2)


def planted(count, devices, dearness, rng):
    """A problem made from a schedule in which no device is ever idle, and that schedule's length: the optimum."""
    length, slots = 40 * count // devices, []
    for device, share in enumerate(np.array_split(np.arange(count), devices)):
        cuts = [0, *sorted(1 + rng.choice(length - 1, len(share) - 1, replace=False)), length]
        slots += [(device, begin, end) for begin, end in itertools.pairwise(cuts)]
    slots, tensors = [slots[k] for k in rng.permutation(count)], []
    for producer, consumer in rng.integers(0, count, (6 * count, 2)).tolist():
        (here, _, end), (there, begin, _) = slots[producer], slots[consumer]
        if end <= begin:
            size = rng.uniform(0, 80 * dearness)
            tensors.append((producer, [consumer], size if here == there else min(size, begin - end)))
    return Problem([[end - begin] * devices for _, begin, end in slots], tensors, bandwidth=1), length


class Reference:
    """A problem in plain Python."""

    def __init__(self, problem):
        self.problem, self.times = problem, np.asarray(problem.times, float).tolist()
        count, devices = np.shape(problem.times)
        self.tasks, self.devices = range(count), range(devices)
        self.latency = np.broadcast_to(problem.latency, (devices, devices)).tolist()
        self.bandwidth = np.broadcast_to(problem.bandwidth, (devices, devices)).tolist()
        self.overhead = np.broadcast_to(problem.overhead, devices).tolist()
        self.reads, self.feeds = defaultdict(list), defaultdict(list)
        for producer, consumers, size in problem.tensors:
            for consumer in consumers:
                self.reads[consumer].append((producer, size))
                self.feeds[producer].append((consumer, size))

    def flight(self, sender, receiver, size):
        return 0 if sender == receiver else self.latency[sender][receiver] + size / self.bandwidth[sender][receiver]

    def allows(self, device):
        problem = self.problem
        used = np.bincount(device, problem.memory, len(self.devices)) if problem.memory is not None else 0
        return (
            all(self.times[task][device[task]] < math.inf for task in self.tasks)
            and all(len({device[task] for task in group}) <= 1 for group in problem.groups)
            and (problem.capacity is None or bool(np.all(used <= np.asarray(problem.capacity))))
        )

    def busiest(self, device):
        load = [0.0 for _ in self.devices]
        for task in self.tasks:
            load[device[task]] += self.times[task][device[task]]
        for producer, consumers, size in self.problem.tensors:
            touched = {device[task] for task in (producer, *consumers)}
            for each in touched if len(touched) > 1 else ():
                load[each] += self.overhead[each] * size
        return max(load)

    def last_finish(self, device, start):
        """Fails unless every task has its inputs and its device to itself, sending and receiving included."""
        finish = [start[task] + self.times[task][device[task]] for task in self.tasks]
        begin, end, slack = list(start), list(finish), 1e-9 * max(finish)
        for producer, consumers, size in self.problem.tensors:
            away = {device[task] for task in consumers} - {device[producer]}
            end[producer] += self.overhead[device[producer]] * size * bool(away)
            for there in away:
                first = min((start[task], finish[task], task) for task in consumers if device[task] == there)[-1]
                begin[first] -= self.overhead[there] * size
        for task in self.tasks:
            assert begin[task] >= -slack
            for producer, size in self.reads[task]:
                assert begin[task] >= end[producer] + self.flight(device[producer], device[task], size) - slack
        queue = sorted(self.tasks, key=lambda task: (device[task], begin[task] + end[task]))
        for one, other in itertools.pairwise(queue):
            assert device[one] != device[other] or end[one] <= begin[other] + slack
        return max(finish)

    def heft(self):
        """Topcuoglu, Hariri and Wu's algorithm, with insertion, for tasks numbered producers first."""
        pairs = list(itertools.permutations(self.devices, 2))
        latency = sum(self.latency[a][b] for a, b in pairs) / len(pairs)
        pace = sum(1 / self.bandwidth[a][b] for a, b in pairs) / len(pairs)
        rank, where, finish, busy = {}, {}, {}, [[] for _ in self.devices]
        for task in reversed(self.tasks):
            rest = max((latency + pace * size + rank[consumer] for consumer, size in self.feeds[task]), default=0)
            rank[task] = sum(self.times[task]) / len(self.devices) + rest
        for task in sorted(self.tasks, key=lambda task: -rank[task]):
            options = []
            for device, time in enumerate(self.times[task]):
                start = max(
                    (finish[p] + self.flight(where[p], device, size) for p, size in self.reads[task]), default=0
                )
                for begin, end in busy[device]:
                    if start + time <= begin:
                        break
                    start = max(start, end)
                options.append((start + time, device, start))
            finish[task], where[task], start = min(options)
            busy[where[task]] = sorted([*busy[where[task]], (start, finish[task])])
        return max(finish.values())

    def optimum(self):
        """The least latency without overheads, by branch and bound over schedules in the order of their starts."""
        least, where, finish = [min(row) for row in self.times], {}, {}
        tail = [0.0 for _ in self.tasks]
        for _, task in itertools.product(self.tasks, self.tasks):
            tail[task] = max((least[consumer] + tail[consumer] for consumer, _ in self.feeds[task]), default=0)

        def extend(free, latest, best):
            left = [task for task in self.tasks if task not in where]
            if not left:
                return min(best, max(free)) if self.allows([where[task] for task in self.tasks]) else best
            work = sum(max(time, latest) for time in free) + sum(least[task] for task in left)
            if max(work / len(free), latest + max(least[task] + tail[task] for task in left)) >= best:
                return best
            for task, device in itertools.product(left, self.devices):
                if all(producer in where for producer, _ in self.reads[task]):
                    arrivals = [finish[p] + self.flight(where[p], device, size) for p, size in self.reads[task]]
                    start = max([free[device], *arrivals])
                    end = start + self.times[task][device]
                    if start >= latest and end + tail[task] < best:
                        where[task], finish[task] = device, end
                        best = extend([*free[:device], end, *free[device + 1 :]], start, best)
                        del where[task]
            return best

        return extend([0.0 for _ in self.devices], 0.0, math.inf)
