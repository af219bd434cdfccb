"""Running a workload on real devices."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from sparcel.cluster.cluster import Cluster
from sparcel.graph import tree
from sparcel.partition.plan import Plan
from sparcel.scaling.workload import Workload

_COMPARED_STEPS = 5  # they also compile the kernels, so they are not timed
_FEWEST_TIMED = 3


@dataclass(frozen=True)
class Measurement:
    plan: Plan
    outputs: Sequence[np.ndarray]  # of the first steps
    step_seconds: float


def measure(workload: Workload, cluster: Cluster, times: int, seconds: float) -> Measurement:
    requests, engine = workload.requests(times), workload.start(cluster)
    try:
        results = engine.stream(cycle(requests))
        outputs = [np.asarray(leaf) for leaf in tree.flatten(list(islice(results, _COMPARED_STEPS))).values()]
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds or steps < _FEWEST_TIMED:
            next(results)
            steps += 1
        assert engine.plan
        return Measurement(engine.plan, outputs, elapsed / steps)
    finally:
        engine.close()


def difference(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float | None:
    """The largest difference in any output, over that output's largest magnitude. It is at most 2."""
    return max(map(_relative, found, expected), default=None)


def _relative(a: np.ndarray, b: np.ndarray) -> float:
    if a.shape != b.shape:
        return 2.0
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return 2.0
    a, b = a[finite], b[finite]
    return float(np.abs(a - b).max(initial=0) / (np.abs([a, b]).max(initial=0) or 1))
