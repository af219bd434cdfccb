import numpy as np
import pytest

import sparcel as sp
from sparcel.partition.regions import open_regions
from sparcel.partition.sizes import Sizes

COUNTERS = [
    (0, lambda k: k < 20, lambda k: k + 1),
    (3, lambda k: k <= 20, lambda k: 4 + k),
    (0, lambda k: k <= 20, lambda k: k + 4),
    (0, lambda k: np.greater(21, k), lambda k: k + 3),
    (20, lambda k: k > 0, lambda k: k - 3),
    (21, lambda k: k >= 0, lambda k: k + -3),
    (0, lambda k: k != 20, lambda k: k + 2),
    (20, lambda k: k != 0, lambda k: k - 5),
    (0, lambda k: (k < 30) & (k < 20), lambda k: k + 1),
]


def estimated_rounds(function, *arguments):
    """Of each loop."""
    graph = open_regions(sp.trace(function, *arguments))
    return [*map(Sizes([graph]).rounds, dict.fromkeys(node.region for node in graph.nodes if node.op == "Carry"))]


def counting(first, test, advance):
    return lambda x: sp.while_loop(lambda c: test(c[0]), lambda c: (advance(c[0]), c[1] * 2), (first, x))[1]


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_counter_between_constants_gives_the_rounds_that_python_takes_there_and_back(counter):
    rounds = np.log2(counting(*counter)(1.0))
    assert set(estimated_rounds(sp.grad(counting(*counter)), 1.0)) == {rounds}


def test_a_limit_is_not_taken_to_be_reached_if_something_else_may_end_the_loop():
    def halve(x):
        return sp.while_loop(lambda c: (c[0] < 10**9) & (c[1] > 1), lambda c: (c[0] + 1, c[1] / 2), (0, x))[1]

    assert set(estimated_rounds(sp.grad(halve), 8.0)) == {1}


def test_a_loop_that_counts_down_from_anothers_sum_does_not_take_its_rounds():
    def function(x, flags):
        total, _ = sp.scan(lambda total, flag: (total + flag, None), np.int64(0), flags)
        return counting(total, lambda k: k > 0, lambda k: k - 1)(x)

    assert estimated_rounds(function, 1.0, np.arange(50)) == [50, 1]
