"""A problem as flat arrays, which compiled loops can read."""

from typing import NamedTuple

import numpy as np


class Lists(NamedTuple):
    """List `k` is `items[first[k] : first[k + 1]]`."""

    first: np.ndarray
    items: np.ndarray

    @staticmethod
    def of(owners: np.ndarray, items: np.ndarray, count: int) -> "Lists":
        first = np.concatenate([[0], np.bincount(owners, minlength=count).cumsum()])
        return Lists(first, items[np.argsort(owners, kind="stable")])

    def lengths(self) -> np.ndarray:
        return np.diff(self.first)

    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.first) - 1), self.lengths())


class Edges(NamedTuple):
    """For each task, as in `Lists`, the tasks at the other end of its edges and what those edges carry."""

    first: np.ndarray
    task: np.ndarray
    tensor: np.ndarray
    size: np.ndarray
    share: np.ndarray  # of the size, when it is divided among the tensor's consumers


class Tasks(NamedTuple):
    times: np.ndarray  # infinite wherever the task's group cannot go
    inputs: Edges
    outputs: Edges
    order: np.ndarray  # producers first, depth first
    latency: np.ndarray
    bandwidth: np.ndarray
    overhead: np.ndarray
    group: np.ndarray
    members: Lists  # of each group
    choices: Lists  # the devices open to each group

    def mirrored(self) -> "Tasks":
        """The same problem with time running backwards."""
        return self._replace(
            inputs=self.outputs,
            outputs=self.inputs,
            order=self.order[::-1].copy(),
            latency=self.latency.T.copy(),
            bandwidth=self.bandwidth.T.copy(),
        )

    def steps(self) -> int:
        """The work of one pass over the graph."""
        return len(self.times) + len(self.inputs.task)


class Groups(NamedTuple):
    """Tasks that move together, and nets: the sets of two or more groups that touch one tensor.

    Direction is left out, since a device pays for a net exactly when it holds some of it but not all.
    """

    times: np.ndarray
    memory: np.ndarray
    capacity: np.ndarray
    overhead: np.ndarray
    size: np.ndarray  # of each net
    ends: Lists  # the groups of each net, sorted
    nets: Lists  # of each group

    def steps(self) -> int:
        return len(self.times) + len(self.ends.items)

    def free(self) -> np.ndarray:
        """The groups that have a choice of devices."""
        return np.flatnonzero(np.isfinite(self.times).sum(1) > 1)

    def room(self, device: np.ndarray) -> np.ndarray:
        return self.capacity - np.bincount(device, self.memory, len(self.capacity))

    def held(self, device: np.ndarray) -> np.ndarray:
        """How many groups of each net each device holds."""
        shape = len(self.size), len(self.capacity)
        cells = self.ends.owners() * shape[1] + device[self.ends.items]
        return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)

    def loads(self, device: np.ndarray) -> np.ndarray:
        held = self.held(device)
        net, payer = np.nonzero((held > 0) & (held < self.ends.lengths()[:, None]))
        count = len(self.capacity)
        work = np.bincount(device, self.times[np.arange(len(device)), device], count)
        return work + self.overhead * np.bincount(payer, self.size[net], count)

    def merged(self, label: np.ndarray) -> "Groups":
        """Groups with equal labels, which run from 0 without a gap, become one."""
        count = int(label.max(initial=-1)) + 1
        times = np.stack([np.bincount(label, column, count) for column in self.times.T], 1, dtype=float)
        merged = self._replace(times=times, memory=np.bincount(label, self.memory, count))
        return merged.wired(self.ends.owners(), label[self.ends.items], self.size)

    def wired(self, net: np.ndarray, group: np.ndarray, size: np.ndarray) -> "Groups":
        """With these nets, where `group[k]` is in `net[k]`, less those that can never cost anything."""
        count = len(self.times)
        pairs = np.sort(net * count + group)
        net, group = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], max(count, 1))
        kept = (np.bincount(net, minlength=len(size)) > 1) & (size > 0)
        net, group = (kept.cumsum() - 1)[net[kept[net]]], group[kept[net]]
        return self._replace(size=size[kept], ends=Lists.of(net, group, kept.sum()), nets=Lists.of(group, net, count))

    def unwired(self) -> "Groups":
        nothing = np.zeros(0, np.int64)
        return self.wired(nothing, nothing, np.zeros(0))
