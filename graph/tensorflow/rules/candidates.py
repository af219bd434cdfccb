"""The classes that a sampled softmax or a noise-contrastive loss scores. The work does not grow with the vocabulary."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.draws import draw
from sparcel.graph.tensorflow.rules.segments import firsts_of
from sparcel.graph.tensorflow.rules.sizes import sizing
from sparcel.graph.tensorflow.rules.table import FLOAT32, INT32, rule, take
from sparcel.graph.tracer import bind
from sparcel.graph.types import INDEX, Array

_SPARE = 128  # with 2k + this many new classes expected, fewer than k come with a chance below exp(-64), by Chernoff


def _log_of_draws(count: int) -> Array:
    return np.log1p(-draw([1, count], np.float64)[0])


@dataclass
class _Classes(ABC):
    """A distribution in which no class is likelier than an earlier one."""

    size: int

    @abstractmethod
    def chance(self, first: Array, count: int = 1) -> Array:
        """Of drawing one of `count` classes from `first` on."""

    @abstractmethod
    def quantile(self, u: Array) -> Array: ...

    def drawn(self, count: int) -> Array:
        return self.quantile(draw([count], np.float64)).astype(INDEX) % self.size

    def distinct(self, count: int) -> tuple[Array, Array]:
        """The first `count` distinct classes of a stream of draws, and how many draws that took."""
        enough = (2 * count + _SPARE) / self.chance(count - 1, self.size - count + 1)
        if enough > self.size:
            return self._raced(count)
        stream, places = self.drawn(math.ceil(enough)), np.arange(math.ceil(enough))
        firsts = np.sort(np.where(firsts_of(stream) == places, places, len(places)))[:count]
        return take(stream, firsts), firsts[-1] + 1

    def _raced(self, count: int) -> tuple[Array, Array]:
        """Each class first comes up after an exponential time, and a geometric number of repeats before the next."""
        sampled = bind("TopK", _log_of_draws(self.size) / self.chance(np.arange(self.size)), k=count)
        repeats = np.floor(_log_of_draws(count - 1) / np.log(np.cumsum(self.chance(sampled))[:-1]))
        return sampled, count + repeats.sum()


class _Uniform(_Classes):
    def chance(self, first: Array, count: int = 1) -> Array:
        return np.full_like(first, count / self.size, float)

    def quantile(self, u: Array) -> Array:
        return u * self.size


class _LogUniform(_Classes):
    def chance(self, first: Array, count: int = 1) -> Array:
        return np.log1p(count / (first + 1)) / math.log1p(self.size)

    def quantile(self, u: Array) -> Array:
        return np.expm1(u * math.log1p(self.size))


def _candidates(kind: Any, true_classes: Array, *, num_sampled: int, unique: bool, range_max: int) -> list[Array]:
    """The sampled classes, and how often each true and each sampled class is expected among them."""

    def expected(ids: Array) -> Array:
        chance = classes.chance(ids)
        return np.where(draws == num_sampled, chance * draws, -np.expm1(draws * np.log1p(-chance))).astype(FLOAT32)

    if unique and num_sampled > range_max:
        raise ValueError(f"{num_sampled} distinct classes cannot be sampled from {range_max}")
    classes = kind(range_max)
    sampled, draws = classes.distinct(num_sampled) if unique else (classes.drawn(num_sampled), num_sampled)
    return [sampled, expected(true_classes), expected(sampled)]


for _op, _kind in (("UniformCandidateSampler", _Uniform), ("LogUniformCandidateSampler", _LogUniform)):
    rule(_op, "sampled_candidates true_expected_count sampled_expected_count")(partial(_candidates, _kind))


@rule("ComputeAccidentalHits", "indices ids weights")
def _accidental_hits(true_classes: Array, sampled: Array) -> list[Array]:
    """A class that was sampled twice is hit at its last place."""
    from_the_end = sizing(bind("Find", sampled[::-1], true_classes))
    hits = np.nonzero(from_the_end >= 0)
    ids = sampled.shape[0] - 1 - from_the_end[hits]
    return [hits[0].astype(INT32), ids, np.full_like(ids, np.finfo(FLOAT32).min, FLOAT32)]
