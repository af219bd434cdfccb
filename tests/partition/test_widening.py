"""float16 products, sums and extremes, which run in float32, against NumPy's own in float16."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from plans import every_plan, on

import sparcel as sp

RNG = np.random.default_rng(0)
X, W = (RNG.integers(-40, 41, shape).astype(np.float16) for shape in ((96, 64), (64, 80)))  # float32 sums are exact


def results(w, x):
    scores = x @ w
    return scores, x.T @ x, (scores / 64).sum(1), scores.max(0), scores.min(1), (scores * 8) @ w.T


def dtypes_of_products(plan):
    nodes = [node for graph in plan._forecast.subgraphs for node in graph.nodes]  # those in loops too
    return {node.outputs[0].dtype.name for node in nodes if node.op == "Contract"}


@every_plan
def test_they_round_once_and_overflow_as_numpys_do(plan):
    with sp.Job(lambda w, x: (w, results(w, x)), W, **on(plan)) as job, np.errstate(all="ignore"):
        for found, expected in zip(job.step(X), results(W, X), strict=True):
            assert_array_equal(found, expected, strict=True)
        assert dtypes_of_products(job.plan) == {"float32"}


def test_the_top_scores_keep_their_order_and_their_ties():
    with sp.Job(lambda w, x: (w, sp.nn.top_k(x @ w, 5)[1]), W) as job:
        assert_array_equal(job.step(X), np.argsort(-(X @ W), 1, kind="stable")[:, :5])


@pytest.mark.parametrize(("memory", "dtype"), [("16MiB", "float32"), ("3MiB", "float16")])
def test_a_table_with_no_room_for_its_copy_stays_as_it_is(memory, dtype):
    with sp.Job(
        lambda t, x: (t, x @ t.T), np.ones((16384, 64), np.float16), devices=sp.Cluster.inline(1, memory)
    ) as job:
        assert (job.step(np.ones((2, 64), np.float16)) == 64).all()
        assert dtypes_of_products(job.plan) == {dtype}


@pytest.mark.parametrize("devices", [1, 2])
def test_so_do_products_in_a_loop_and_pinned_ones(devices):
    def powers(w, x):
        with sp.device(f"cpu:{devices - 1}"):
            x = x @ w / 64
        return sp.scan(lambda x, _: (np.floor(x @ w / 256), None), np.floor(x), np.arange(3))[0]

    with sp.Job(lambda w, x: (w, powers(w, x)), W[:, :64], devices=sp.Cluster.inline(devices)) as job:
        assert_array_equal(job.step(X), powers(W[:, :64], X), strict=True)
        assert dtypes_of_products(job.plan) == {"float32"}
