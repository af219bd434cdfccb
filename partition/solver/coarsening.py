"""Fewer, larger groups, made by joining those that would be dearest to part."""

from typing import Any, NamedTuple

import numpy as np

from sparcel.partition.solver.compiling import jitable, run
from sparcel.partition.solver.model import Groups


class Level(NamedTuple):
    groups: Groups
    label: np.ndarray  # where each of the original groups went

    @property
    def steps(self) -> float:
        """What making and preparing a level is counted as."""
        return 30_000 + 20 * self.groups.steps() + 2 * (self.groups.times.size + len(self.label))


def levels(
    groups: Groups, side: np.ndarray, heaviest: float, fewest: float, rng: np.random.Generator, steps: float
) -> list[Level]:
    """From `groups` down to about `fewest` clusters. Each lies on one `side`, with no more work than `heaviest`."""
    found = [Level(groups, np.arange(len(side)))]
    while len(groups.times) > fewest:
        label = _clusters(groups, side, heaviest, rng, steps)
        if label.max() + 1 > 0.9 * len(label):
            break
        groups, side = groups.merged(label), side[np.unique(label, return_index=True)[1]]
        found.append(Level(groups, label[found[-1].label]))
    return found


def _clusters(groups: Groups, side: np.ndarray, heaviest: float, rng: np.random.Generator, steps: float) -> np.ndarray:
    """Labels that leave half as many groups, or more, in the order of their first members."""
    count, ends = len(groups.times), groups.ends
    net = ends.owners()
    link = np.flatnonzero(net[1:] == net[:-1])
    link = link[side[ends.items[link]] == side[ends.items[link + 1]]]
    pairs, pair = np.unique(ends.items[link] * count + ends.items[link + 1], return_inverse=True)
    strength = np.bincount(pair, (groups.size / (ends.lengths() - 1))[net[link]], len(pairs))
    left, right = np.divmod(pairs, count)
    work = groups.times.min(1)
    bulk = np.sqrt(work[left] + work[right] + work.mean())
    ranked = np.argsort(bulk / strength * rng.uniform(0.3, 1, len(pairs)), kind="stable")
    parent = np.arange(count)
    run(steps, _join, left[ranked], right[ranked], work, heaviest, parent)
    return np.unique(parent, return_inverse=True)[1]


@jitable
def root(parent: Any, item: int) -> int:
    while parent[item] != item:
        parent[item] = parent[parent[item]]
        item = parent[item]
    return item


@jitable
def _join(left: np.ndarray, right: np.ndarray, work: np.ndarray, heaviest: float, parent: np.ndarray) -> None:
    joins = len(parent) // 2
    for k in range(len(left)):
        one, other = root(parent, left[k]), root(parent, right[k])
        if joins and one != other and work[one] + work[other] <= heaviest:
            parent[max(one, other)] = min(one, other)
            work[min(one, other)] = work[one] + work[other]
            joins -= 1
    for group in range(len(parent)):
        parent[group] = root(parent, group)
