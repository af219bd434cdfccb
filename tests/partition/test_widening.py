"""float16 products, sums and extremes, which run in float32, against NumPy's own in float16."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plans import computed, every_plan, on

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


@every_plan
def test_the_pieces_of_a_short_sum_do_not_overflow_on_their_own(plan):
    x = np.repeat(np.float16([6e4, -6e4]), 6)
    with sp.Job(lambda w, x: (w, (x.sum(), x @ np.ones_like(x))), (), **on(plan)) as job:
        assert job.step(x) == (0, 0)


@pytest.mark.parametrize(
    ("subscripts", "values"),
    [("bd,bd,bd->b", (300, 300, 1e-3)), ("bd,bd,bd->b", (1e-4, 1e-4, 1e3)), ("ij,kl->k", (1e3, 1e-4))],
)
def test_an_einsum_of_several_steps_rounds_once(subscripts, values):
    arrays = [np.full((4, 64), value, np.float16) for value in values]
    found = computed(partial(np.einsum, subscripts), *arrays)
    assert found.dtype == np.float16
    assert_allclose(found, np.einsum(subscripts, *map(np.float64, arrays)), rtol=1e-3)


def test_an_einsum_of_several_steps_needs_no_room_to_copy_a_table():
    table, x = sp.init.full((1 << 18, 32), 1, dtype=np.float16), np.ones((2, 32), np.float16)
    with sp.Job(
        lambda t, x: (t, np.einsum("bd,bd,nd->bn", x, x, t)), table, devices=sp.Cluster.inline(1, "32MiB")
    ) as job:
        assert (job.step(x) == 32).all()


def test_more_ties_than_float16_can_count_share_a_maximums_gradient():
    assert sp.grad(np.max)(np.zeros(1 << 17, np.float16)).sum(dtype=float) == 1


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
