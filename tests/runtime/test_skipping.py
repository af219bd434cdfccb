"""The product that skips zeros, against NumPy. LLVM splits vectors that are too long, so it runs on any processor."""

from itertools import product

import numpy as np
import pytest
from guarded import beside_no_memory

import sparcel as sp
from sparcel.runtime import products, skipping, skipping_tiles

SKIPS, AVX512, _ = products.PROCESSORS.values()
in_each_order = pytest.mark.parametrize("orders", [*product("CF", repeat=2)], ids="".join)


def whole_numbers(rng, shape, filled=1.0, dtype=np.float32):
    """Their sums are exact in any order."""
    return (rng.integers(1, 10, shape) * rng.choice([-1, 1], shape) * (rng.random(shape) < filled)).astype(dtype)


def matrices_of(x, y):
    return skipping.Matrices(*x.shape, y.shape[1], x.strides, y.strides, x.dtype)


def among_nans(x, order, step):
    """With its lines apart, and perhaps reversed."""
    whole = np.full(np.add(x.shape, 2), np.nan, x.dtype, order)[1:-1, 1:-1]
    view = whole[::step] if order == "C" else whole[:, ::step]
    view[...] = x
    return view


@in_each_order
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_shape_layout_and_share_of_zeros_gives_the_exact_product(orders, dtype):
    rng = np.random.default_rng([*map(ord, orders), dtype().nbytes])
    for filled, most in product([0, 0.1, 0.5, 1], [(70, 70, 70), (700, 200, 140), (300, 140, 1200)]):
        rows, terms, columns = rng.integers(64, most)
        x, y = whole_numbers(rng, (rows, terms), filled, dtype), whole_numbers(rng, (terms, columns), 1, dtype)
        a, b = (among_nans(z, order, rng.choice([1, -1])) for z, order in zip((x, y), orders, strict=True))
        np.testing.assert_array_equal(skipping.multiply(matrices_of(a, b), a, b), x @ y, strict=True)


@in_each_order
def test_a_zero_times_an_infinity_is_still_nan(orders):
    rng = np.random.default_rng(0)
    x, y = whole_numbers(rng, (67, 150), 0.3), whole_numbers(rng, (150, 270))
    x[5, 149], x[66, 0], y[100, 269], y[0, 130], y[149, 3] = np.inf, np.nan, np.inf, np.nan, -np.inf
    a, b = x.copy(orders[0]), y.copy(orders[1])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(skipping.multiply(matrices_of(a, b), a, b), (x[:, :, None] * y).sum(1))


def test_a_long_sum_drifts_little():
    x, y = np.random.default_rng(0).random((2, 64, 50_000), np.float32)
    x[x < 0.5] = 0
    np.testing.assert_allclose(skipping.multiply(matrices_of(x, y.T), x, y.T), x.astype(float) @ y.T, rtol=3e-6)


@in_each_order
@pytest.mark.parametrize("end", [False, True])
@pytest.mark.parametrize(("rows", "terms", "columns"), [(64, 64, 64), (65, 129, 131), (577, 65, 1100)])
def test_nothing_beyond_an_operand_the_result_or_the_room_is_touched(rows, terms, columns, end, orders):
    x, y = beside_no_memory((rows, terms), orders[0], end=end), beside_no_memory((terms, columns), orders[1], end=end)
    form, numbers, room = skipping.laid_out(matrices_of(x, y))
    out, room = beside_no_memory((rows, columns), end=end), beside_no_memory(room, dtype=np.uint8, end=end)
    skipping_tiles.compiled(form)(0, numbers, x, y, out, room)
    np.testing.assert_array_equal(out, np.full((rows, columns), terms))


@pytest.mark.parametrize(
    ("processor", "x_filled", "g_filled", "skipped"),
    [
        (SKIPS, 0.3, 1, [(256, 600, 384), (600, 256, 384)]),
        (SKIPS, 1, 0.3, [(384, 600, 256), (600, 384, 256)]),
        (SKIPS, 0.9, 0.9, []),
        (AVX512, 0.3, 0.3, []),
    ],
)
def test_a_layer_and_its_gradients_skip_the_zeros_where_that_pays(monkeypatch, processor, x_filled, g_filled, skipped):
    def step(w, batch):
        x, g = batch
        return w, (x @ w, *sp.grad(lambda pair: (pair[0] @ pair[1] * g).sum())((x, w)))

    rng, seen, multiply = np.random.default_rng(0), [], skipping.multiply
    monkeypatch.setattr(products, "_processor", lambda: processor)
    monkeypatch.setattr(skipping, "multiply", lambda sizes, x, y: seen.append(sizes[:3]) or multiply(sizes, x, y))
    x, g = whole_numbers(rng, (3, 200, 256), x_filled), whole_numbers(rng, (3, 200, 384), g_filled)
    w = whole_numbers(rng, (256, 384))
    with sp.Job(step, w) as job:
        for found, wanted in zip(job.step((x, g)), (x @ w, g @ w.T, np.tensordot(x, g, [(0, 1)] * 2)), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
    assert sorted(seen) == skipped


def test_equal_columns_stay_equal_and_a_square_symmetric(monkeypatch):
    monkeypatch.setattr(products, "_processor", lambda: SKIPS)
    queries, items = np.random.default_rng(0).standard_normal((2, 512, 256), np.float32)
    items = np.tile(np.maximum(items[:256] - 0.5, 0), (2, 1))
    with sp.Job(lambda items, queries: (items, (queries @ items.T, items @ items.T)), items) as job:
        scores, square = job.step(queries)
    np.testing.assert_array_equal(scores[:, :256], scores[:, 256:])
    np.testing.assert_array_equal(square, square.T)
