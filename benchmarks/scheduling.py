"""Latency on seeded task graphs: against HEFT, against exact optima, and against optima that were planted.

python benchmarks/scheduling.py [heft] [exact] [planted] [--effort 1]
"""

import argparse
import itertools
import math
import statistics
import sys
import time
from collections import defaultdict

import numpy as np
from task_graphs import SHAPES, Reference, generated, planted

from sparcel.partition import solve

DEARNESS = (0.1, 1, 10)


def against_heft(rng):
    for count, shape, equal, dearness in itertools.product(
        (10, 25, 60, 150, 400, 1000), SHAPES, (True, False), DEARNESS
    ):
        problem = generated(shape, count, int(rng.integers(2, 17)), equal, dearness, rng)
        labels = f"{count} tasks", shape.__name__, "equal" if equal else "unequal", f"transfers x{dearness}"
        yield labels, problem, Reference(problem).heft()


def against_exact(rng):
    for shape, equal, dearness in itertools.product(SHAPES, (True, False), DEARNESS):
        problem = generated(shape, 10, int(rng.integers(2, 4)), equal, dearness, rng)
        yield (f"transfers x{dearness}",), problem, Reference(problem).optimum()


def against_planted(rng):
    for count, devices, dearness in itertools.product((20, 50, 150, 500), (2, 4, 8), DEARNESS):
        yield (f"{count} tasks", f"transfers x{dearness}"), *planted(count, devices, dearness, rng)


# The problems with their reference costs, then the most that the mean and the worst ratio may be.
SETS = {
    "heft": (against_heft, 0.95, 1 + 1e-9),
    "exact": (against_exact, 1.01, math.inf),
    "planted": (against_planted, 1.01, math.inf),
}


def measure(name, effort):
    """Print the ratios of cost to reference, and say whether they meet the goals."""
    cases, mean, worst = SETS[name]
    ratios, seconds = defaultdict(list), []
    for labels, problem, reference in cases(np.random.default_rng(0)):
        began = time.process_time()
        solution = solve(problem, effort=effort)
        seconds.append(time.process_time() - began)
        cost = Reference(problem).last_finish(solution.device, solution.start)
        assert math.isclose(cost, solution.cost) and solution.bound <= reference * (1 + 1e-9)
        for label in ("all", *labels):
            ratios[label].append(cost / reference)
    print(f"{name:20}{'graphs':>7}{'mean':>8}{'best':>8}{'worst':>8}   goal: a mean of {mean}")
    for label, found in sorted(ratios.items(), key=lambda item: -len(item[1])):
        print(f"  {label:18}{len(found):7}{statistics.mean(found):8.4f}{min(found):8.4f}{max(found):8.4f}")
    print(f"  CPU seconds: {statistics.median(seconds):.2f} median, {sum(seconds):.0f} in all", flush=True)
    return statistics.mean(ratios["all"]) <= mean and max(ratios["all"]) <= worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=", ".join(SETS))
    parser.add_argument("--effort", type=float, default=1.0)
    options = parser.parse_args()
    met = [measure(name, options.effort) for name in options.sets]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
