"""Loops over long vectors, and over rows whose number depends on data, against plain NumPy."""

import numpy as np
import pytest
from allocations import allocations
from numpy.testing import assert_allclose
from scipy import special

import sparcel as sp
from sparcel.graph.chains import Chain, chained
from sparcel.graph.simplify import simplify

RNG = np.random.default_rng(0)
TABLE, ROW = RNG.normal(size=(60, 3, 19)), RNG.normal(size=19)

ON_SOME_ROWS = {  # of two selections from a table
    "a weight for each row": lambda x, y: (np.tanh(x) * x[:, :1, :1] + ROW,),
    "sums along the row": lambda x, y: (x * np.exp((x * ROW).sum(-1))[..., None], x.max(-1) * 2),
    "sums across rows": lambda x, y: ((x * x).sum(), (x + 1).sum(0), (x * 2).sum(1)),
    "two sizes in turn": lambda x, y: (a := x * 2, b := y * ROW, a + ROW, b - 1, a * a, b * b),
    "a size that is only told": lambda x, y: (np.ones_like(x) * ROW + 1,),
    "a gradient": lambda x, y: (sp.grad(lambda x: np.sum(np.tanh(x @ ROW)))(x) + 0 * x,),
}


def loops_in(function, *arrays):
    return [item for item in chained(simplify(sp.trace(function, *arrays)).nodes) if isinstance(item, Chain)]


@pytest.mark.parametrize("name", ON_SOME_ROWS)
def test_rows_whose_number_depends_on_data(name):
    def compute(table, first, second):
        return ON_SOME_ROWS[name](table[first], table[second])

    batches = [(TABLE, np.arange(60) < m, np.arange(60) < n) for m, n in [(9, 50), (60, 1), (1, 0), (0, 7)]]
    assert loops_in(compute, *batches[0])
    with sp.Job(lambda s, b: (s, compute(*b)), ()) as job:
        for batch in batches:
            for ours, numpys in zip(job.step(batch), compute(*batch), strict=True):
                assert_allclose(ours, numpys, atol=1e-12, strict=True)


def test_sizes_that_turn_out_to_differ_are_stretched_or_refused_as_in_numpy():
    def compute(table, first, second):
        return (other := table[second] * 2), np.tanh(table[first] + other)

    with sp.Job(lambda s, b: (s, compute(*b)), ()) as job:
        for m, n in [(5, 5), (5, 1), (1, 5), (0, 1)]:
            batch = (TABLE, np.arange(60) < m, np.arange(60) < n)
            for ours, numpys in zip(job.step(batch), compute(*batch), strict=True):
                assert_allclose(ours, numpys, strict=True)
        with pytest.raises(sp.StepError, match=r"\(5,3,19\) \(4,3,19\)"):
            job.step((TABLE, np.arange(60) < 5, np.arange(60) < 4))


def test_a_size_that_depends_on_data_may_be_that_of_the_row():
    def compute(table, wanted):
        return np.tanh(table[wanted][:, 0] * table[wanted][:, 0, 0]) + table[:19, 0]

    with sp.Job(lambda s, b: (s, compute(*b)), ()) as job:
        assert_allclose(job.step((TABLE, np.arange(60) < 19)), compute(TABLE, np.arange(60) < 19))


@pytest.mark.parametrize("shape", [(20_001,), (20_001, 1), (7001, 3), (1, 20_001), (9, 1000, 2)])
def test_a_long_vector_is_one_row(shape):
    def compute(x, y, scale):
        z = np.where(x > 0, np.exp(y[::-1]) * scale, x)
        return z / np.sqrt((z * z).sum()), z.max(), z > y

    arrays = (RNG.normal(size=shape), RNG.normal(size=shape), np.array([0.5]))
    assert loops_in(compute, *arrays)
    with sp.Job(lambda s, b: (s, compute(*b)), ()) as job:
        for ours, numpys in zip(job.step(arrays), compute(*arrays), strict=True):
            assert_allclose(ours, numpys, atol=1e-12, strict=True)


def test_a_long_vector_is_updated_in_place():
    def step(s, x):
        mean = 0.9 * s["mean"] + x
        return {"mean": mean, "w": s["w"] - mean / np.sqrt(mean * mean + 1)}, ()

    state, x = {name: RNG.normal(size=200_000) for name in ("w", "mean")}, np.float64(0.5)
    with sp.Job(step, state) as job:
        job.step(x)
        with allocations() as memory:
            job.step(x)
            job.state["w"][:1]  # which waits for the commit
        assert memory.peak < state["w"].nbytes / 2
        assert_allclose(job.state["w"], step(step(state, x)[0], x)[0]["w"])


def test_a_vector_with_an_entry_for_each_row_does_not_end_their_loop():
    def compute(x, y):
        scores = (x * x).sum(-1)
        return x * (scores - np.sqrt(y) * 2)[:, None]

    assert len(loops_in(compute, np.ones((20_000, 8)), np.ones(20_000))) == 1


def test_unrelated_arrays_share_a_loop_only_a_few_at_a_time():
    loops = loops_in(lambda xs: [np.where(x > 0, x, 0) for x in xs], [np.ones((256, 16))] * 20)
    assert [sum(map(loop.is_full, loop.reads())) for loop in loops] == [8, 8, 4]


@pytest.mark.parametrize("shape", [(300, 256), (2, 131, 512)])
def test_a_loop_reads_a_transpose_whose_stride_is_a_power_of_two(shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)

    def turned(state, x):
        return state, np.maximum(x.swapaxes(-1, -2) * 2 + 1, 0) * 3

    with sp.Job(turned, 0) as job:
        np.testing.assert_array_equal(job.step(x), turned(0, x)[1])


@pytest.mark.parametrize("shape", [(300, 50, 1), (300, 50, 1, 1)])
def test_last_axes_of_size_one_do_not_keep_a_softmax_out_of_a_loop(shape):
    x = RNG.normal(size=shape)
    (loop,) = loops_in(lambda x: sp.nn.softmax(x, 1), x)
    assert loop.shape == (300, 50)
    assert {"Max", "Exp", "Sum", "Div"} <= {node.op for node in loop.nodes}
    with sp.Job(lambda s, x: (s, sp.nn.softmax(x, 1)), ()) as job:
        assert_allclose(job.step(x), special.softmax(x, 1), strict=True)


def test_a_column_with_an_entry_for_each_row_does_not_end_their_loop():
    def compute(x, y):
        return x * ((x * x).sum(-1, keepdims=True) - np.sqrt(y) * 2)

    assert len(loops_in(compute, np.ones((100, 50, 8)), np.ones((100, 50, 1)))) == 1


def test_a_product_of_large_and_small_factors_in_turn_does_not_overflow():
    x = np.tile(np.float32([1e15, 1e-15]), (30, 99))
    assert loops_in(lambda x: x.prod(-1), x)
    with sp.Job(lambda s, x: (s, x.prod(-1)), ()) as job:
        np.testing.assert_array_equal(job.step(x), x.prod(-1), strict=True)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_products_gradient_is_the_product_of_the_others_with_any_number_of_zeros(axis):
    x = RNG.normal(size=(200, 5, 9)) * (RNG.random((200, 5, 9)) < 0.85)
    wanted = np.stack([np.delete(x, k, axis).prod(axis) for k in range(x.shape[axis])], axis)
    with sp.Job(lambda s, x: (s, sp.grad(lambda x: x.prod(axis).sum())(x)), ()) as job:
        assert_allclose(job.step(x), wanted, strict=True)


@pytest.mark.parametrize(("rows", "width", "inside"), [(4096, 16, False), (4096, 64, True), (256, 16, True)])
def test_a_function_of_each_rows_sum_waits_for_all_of_them_if_rows_are_short_and_many(rows, width, inside):
    def compute(x):
        return x * np.tanh((x * x).sum(-1, keepdims=True) / 99)

    x = RNG.normal(size=(rows, width))
    assert any(node.op == "Tanh" for loop in loops_in(compute, x) for node in loop.nodes) == inside
    with sp.Job(lambda s, x: (s, compute(x)), ()) as job:
        assert_allclose(job.step(x), compute(x))


@pytest.mark.parametrize("reduce", [np.sum, np.max, np.min])
@pytest.mark.parametrize("axes", [(2, 4), (3, 4), (0, 3, 4), (2, 3, 4), (0, 4)])
def test_a_reduction_of_short_stretches_of_memory_goes_to_a_loop(reduce, axes):
    x = RNG.normal(size=(50, 7, 2, 9, 3))
    x[3, 1, 1, 2, 0] = np.nan
    assert loops_in(lambda x: reduce(x, axes), x)
    with sp.Job(lambda s, x: (s, reduce(x, axes)), (), devices=sp.Cluster.inline(2), strategy=sp.Strategy(2)) as job:
        assert_allclose(job.step(x), reduce(x, axes), atol=1e-12, strict=True)


def test_a_transpose_is_reduced_at_once_and_a_table_with_no_array_between():
    x = RNG.normal(size=(50_000, 16, 2))
    assert [node.op for node in simplify(sp.trace(lambda x: x.swapaxes(1, 2).max((1, 2)), x)).nodes].count("Max") == 1
    with sp.Job(lambda table, _: (table, table.max((1, 2))), x) as job:
        assert_allclose(job.step(()), x.max((1, 2)))
        with allocations() as memory:
            job.step(())
        assert memory.peak < x.nbytes / 4
