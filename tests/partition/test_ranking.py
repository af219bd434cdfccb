"""The ends of a sort, found without one."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from plans import on, ops_in

import sparcel as sp

ENDS = [
    "[:, :9]",
    "[:, -9:]",
    "[:, ::-1][:, :9]",
    "[:, :-9:-1]",
    "[:, 8::-2]",
    "[:, 3:20][:, -4:]",
    "[:, 0]",
    "[:, -1]",
]


def scores(dtype):
    """Ties, and rows in which infinities and NaN reach either end."""
    rng, top = np.random.default_rng(0), np.finfo(dtype).max
    x = rng.integers(-40, 40, (6, 800)).astype(dtype)
    x[1], x[2] = rng.choice([np.inf, np.nan, top], (2, 800), p=[0.003, 0.994, 0.003])
    x[3], x[4] = rng.choice([-np.inf, np.nan, np.inf, -0.0, 0.0], (2, 800), p=[0.005, 0.005, 0.005, 0.5, 0.485])
    return x


@pytest.mark.parametrize("plan", [(1, "single", 1), (3, "rows", 1)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("end", ENDS)
def test_they_are_those_of_a_stable_sort(end, dtype, plan):
    def ranked(state, _):
        return state, eval(f"np.argsort(x, kind='stable'){end}", {"np": np, "x": state.T})

    with sp.Job(ranked, scores(dtype).T, **on(plan)) as job:
        assert_array_equal(job.step(0), ranked(scores(dtype).T, 0)[1])
        if dtype == np.float32:
            assert "TopK" in ops_in(job.plan) and "turns float64" not in str(job.plan)


@pytest.mark.parametrize(("last", "ops"), [(9, ["TopK"]), (700, ["ArgSort"])])
def test_many_slices_share_one_search_or_one_sort(last, ops):
    def columns(state, x):
        order = np.argsort(x, kind="stable")
        return state, np.stack([order[:, k] for k in (0, 3, last)])

    with sp.Job(columns, 0) as job:
        assert_array_equal(job.step(scores("f4")), columns(0, scores("f4"))[1])
        assert [node.op for node in job.plan.graph.nodes if node.op in ("TopK", "ArgSort")] == ops
