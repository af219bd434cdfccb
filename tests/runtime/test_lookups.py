"""Lookups in computed arrays, and products of transposes, on the runtime's own kernels against NumPy."""

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph.by_address import gives_rows

RNG = np.random.default_rng(0)
ABOVE = np.triu_indices(7, 1)
INDEXES = {
    "rows": lambda x, ids: x[ids],
    "a middle axis": lambda x, ids: x[:, ids],
    "the last axis": lambda x, ids: x[..., ids],
    "two axes": lambda x, ids: x[:, ids, ids[::-1]],
    "a triangle": lambda x, ids: x[:, ABOVE[0], ABOVE[1]],
    "a transpose": lambda x, ids: x.T[ids],
    "a strided view": lambda x, ids: x[::-2][:, ids],
    "each example's own": lambda x, ids: np.take_along_axis(
        x, np.broadcast_to(ids.reshape(1, -1, 1), (7, ids.size, 1)), 1
    ),
}


@pytest.mark.parametrize("shape", [(0,), (5,), (3, 4), (3000,)], ids=["none", "few", "a matrix", "hot ids"])
@pytest.mark.parametrize("name", INDEXES)
def test_an_index_and_its_gradient_equal_numpy(name, shape):
    x, ids, index = RNG.normal(size=(7, 7, 7)), RNG.integers(-7, 7, shape), INDEXES[name]
    weights = RNG.normal(size=index(x, ids).shape)

    def step(s, batch):
        return s, (index(s[0] * 2, s[1]), sp.grad(lambda x: (index(x * 2, s[1]) * weights).sum())(s[0]))

    with sp.Job(step, (x, ids)) as job:
        found, gradient = job.step(())
    np.testing.assert_array_equal(found, index(x * 2, ids), strict=True)
    places = index(np.arange(x.size).reshape(x.shape), ids)
    np.testing.assert_allclose(gradient.ravel(), 2 * np.bincount(places.ravel(), weights.ravel(), x.size), atol=1e-9)


def test_padding_gives_a_computed_table_no_gradient():
    x, ids = RNG.normal(size=(5, 3)), np.array([1, 4, 1, 0, 4])
    with sp.Job(lambda x, ids: (x, sp.grad(lambda x: sp.nn.lookup(x * 2, ids, padding=4).sum())(x)), x) as job:
        np.testing.assert_array_equal(job.step(ids), np.array([[2.0], [4], [0], [0], [0]]).repeat(3, 1))


def test_a_hot_ids_sum_in_a_computed_table_does_not_drift():
    weights, x = np.full(1_000_000, 0.1, np.float32), np.ones(3, np.float32)
    with sp.Job(lambda x, b: (x, sp.grad(lambda x: np.abs(x)[b[0]] @ b[1])(x)), x) as job:
        assert job.step((np.ones(len(weights), int), weights))[1] == pytest.approx(100_000, rel=2e-6)


def test_stacked_rows_are_not_copied_one_table_at_a_time():
    graph = sp.trace(lambda t, ids: np.stack([t[ids], t[ids + 1]], 1), np.ones((9, 4)), np.arange(3))
    (stack,) = graph.outputs
    assert [gives_rows(part.node) for part in stack.node.inputs] == [True, True]


PRODUCTS = {
    "with its own transpose": lambda x, y: x @ x.swapaxes(1, 2),
    "of two transposes": lambda x, y: x.transpose(1, 2, 0) @ y.transpose(2, 0, 1),
    "with a diagonal": lambda x, y: np.einsum("iij,jkl->ikl", x.transpose(2, 0, 1), y.T),
    "that is transposed": lambda x, y: (x @ y).transpose(1, 0, 2).reshape(5, 25),
    "whose batch axis goes last": lambda x, y: (x @ y).transpose(2, 1, 0).reshape(5, 25),
    "that is read both ways": lambda x, y: (z := x @ y).ravel() * z.transpose(1, 0, 2).ravel(),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_of_a_transpose_and_its_gradient_equal_numpy(name):
    (x, y, way), product = RNG.normal(size=(3, 5, 5, 5)), PRODUCTS[name]

    def total(x):
        return np.sin(product(x, y + x)).sum()

    with sp.Job(lambda x, batch: (x, (product(x, y + x), sp.grad(total)(x))), x) as job:
        found, gradient = job.step(())
    np.testing.assert_allclose(found, product(x, y + x), atol=1e-12)
    assert (gradient * way).sum() == pytest.approx((total(x + 1e-6 * way) - total(x - 1e-6 * way)) / 2e-6, rel=1e-6)


def test_a_product_writes_its_heads_in_the_order_in_which_they_are_joined():
    with sp.Job(lambda x, _: (x, (x @ x).transpose(1, 0, 2).reshape(5, 15)), RNG.normal(size=(3, 5, 5))) as job:
        job.step(())
        assert "Transpose" not in [node.op for node in job.plan.graph.nodes]


@pytest.mark.parametrize("repeats", [1, 3, 64, 65, 700])
def test_added_rows_have_the_same_bits_in_any_form(repeats):
    """Or the copies of a mirrored table would drift apart, as a device has its own rows and receives the others."""

    def added(rows):
        sums = np.zeros_like(rows[:9])
        np.add.at(sums, ids, rows)
        return sums

    rng = np.random.default_rng(0)
    ids, order = rng.permutation(np.arange(9).repeat(repeats)), rng.permutation(9 * repeats)
    x = rng.normal(size=(len(ids), 21)).astype(np.float32)
    state = {"plain": x, "turned": x.T.copy(), "shuffled": x[np.argsort(order)]}
    with sp.Job(lambda s, _: (s, [*map(added, (s["plain"], s["turned"].T, s["shuffled"][order]))]), state) as job:
        plain, *others = job.step(())
    np.testing.assert_allclose(plain, added(x.astype(float)), atol=2e-5)
    assert all(other.tobytes() == plain.tobytes() for other in others)


@pytest.mark.parametrize("padding", [0, 4, -1, 5, -9, 2**64 - 1])
def test_padding_may_be_any_number_and_only_other_ids_are_checked(padding):
    def step(tables, ids):
        return tables, [sp.nn.lookup(table, ids, padding) for table in tables]

    tables, ids = [np.arange(1.0, 1 + rows) for rows in (5, 7)], [*range(-5, 5), *[padding] * (padding < 9)]
    with sp.Job(step, tables) as job:
        for found, table in zip(job.step(np.array(ids)), tables, strict=True):
            assert found.tolist() == [0 if padding in (k, k % len(table)) else table[k] for k in ids]
        with pytest.raises(sp.StepError, match="6 is out of range for 5 rows"):
            job.step(np.array([6, *ids[1:]]))
