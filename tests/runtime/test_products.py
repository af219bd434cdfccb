"""The tiled matrix product, against NumPy. LLVM splits its vectors on any CPU, so most of these run everywhere."""

import ctypes
import mmap
from itertools import permutations, product

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import sparcel as sp
from sparcel.graph.ops.contraction import as_matmul
from sparcel.runtime import products

LAYOUTS = {
    "rows": lambda x: x,
    "transposed": np.asfortranarray,
    "some columns": lambda x: np.pad(x, 3, constant_values=np.nan)[3:-3, 3:-3],
    "some rows of a transpose": lambda x: np.asfortranarray(np.pad(x, 3, constant_values=np.nan))[3:-3, 3:-3],
    "upside down": lambda x: x[::-1].copy()[::-1],
    "one row repeated": lambda x: np.broadcast_to(x[0], x.shape),
}
SCATTERED = {"every other column, backwards": lambda x: x[:, ::-1].repeat(2, 1)[:, ::-2]}


def whole_numbers(rng, dtype, *shape):
    """Their sums are exact in any order."""
    return rng.integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_layout_gives_the_exact_product(seed, dtype):
    rng = np.random.default_rng(seed)
    for left, right in product((LAYOUTS | SCATTERED).values(), LAYOUTS.values()):
        rows, depth, columns = rng.integers(1, [20, 40, 140])
        a, b = left(whole_numbers(rng, dtype, rows, depth)), right(whole_numbers(rng, dtype, depth, columns))
        np.testing.assert_array_equal(products.tiled(a, b), a @ b, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("depth", "columns"), [(129, 2100), (2048, 65), (2049, 130), (4500, 200)])
def test_a_right_operand_of_several_blocks_gives_the_exact_product(depth, columns, dtype):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, dtype, 13, depth), whole_numbers(rng, dtype, depth, columns)
    for left, right in product("CF", repeat=2):
        np.testing.assert_array_equal(products.tiled(a.copy(left), b.copy(right)), a @ b, strict=True)


@pytest.mark.parametrize("order", "CF")
def test_a_long_sum_drifts_little(order):
    a, b = np.random.default_rng(0).random((2, 16, 200_000), np.float32)
    np.testing.assert_allclose(products.tiled(a.copy(order), b.T), a.astype(float) @ b.T, rtol=2e-6)


def test_a_sum_of_equal_terms_drifts_no_more_than_one_of_512():
    a = np.full((16, 2048), 0.1, np.float32)
    drift = np.cumsum(a[0] * a[0])[511] / (512 * float(a[0, 0]) ** 2) - 1
    np.testing.assert_allclose(products.tiled(a, a.T), a.astype(float) @ a.T, rtol=1.5 * abs(drift))


def test_infinities_and_nans_reach_only_their_own_row_or_column():
    a, b = np.ones((7, 19), np.float32), np.ones((19, 21), np.float32)
    a[0, 18], a[6, 0], b[18, 20], b[3, 2] = np.inf, np.nan, -np.inf, 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(products.tiled(a, b), (a[:, :, None] * b).sum(1))


@pytest.mark.parametrize(("left", "right"), list(product("CF", repeat=2)))
def test_nothing_past_an_operand_is_read(left, right):
    def at_the_end_of_memory(shape, order):
        memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.float32).reshape(2, -1)
        memory[:] = 1
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[1].ctypes.data), mmap.PAGESIZE, 0)
        return memory[0, -np.prod(shape) :].reshape(shape, order=order)

    a, b = at_the_end_of_memory((7, 19), left), at_the_end_of_memory((19, 21), right)
    np.testing.assert_array_equal(products.tiled(a, b), np.full((7, 21), 19))


@pytest.fixture
def tiled_shapes(monkeypatch):
    shapes, tiled = [], products.tiled
    monkeypatch.setattr(products, "_has_avx512", lambda: True)
    monkeypatch.setattr(products, "tiled", lambda a, b: shapes.append((len(a), *b.shape)) or tiled(a, b))
    return shapes


def test_a_layer_and_both_its_gradients_are_tiled(tiled_shapes):
    def step(w, batch):
        x, g = batch
        return w, (x @ w, *sp.grad(lambda pair: (pair[0] @ pair[1] * g).sum())((x, w)))

    rng = np.random.default_rng(0)
    x, w, g = (whole_numbers(rng, np.float32, *shape) for shape in [(3, 100, 90), (90, 80), (3, 100, 80)])
    with sp.Job(step, w) as job:
        for found, wanted in zip(job.step((x, g)), [x @ w, g @ w.T, np.einsum("abi,abj->ij", x, g)], strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
    assert sorted(tiled_shapes) == [(90, 300, 80), (300, 80, 90), (300, 90, 80)]


@pytest.mark.parametrize(("threads", "dtype", "step"), [(2, "f4", 1), (1, "i4", 1), (1, "f2", 1), (1, "f4", 2)])
def test_several_threads_other_dtypes_and_scattered_right_operands_are_left_to_numpy(
    tiled_shapes, threads, dtype, step
):
    x, w = np.random.default_rng(0).integers(-1, 2, (2, 200, 200)).astype(dtype)
    with threadpool_limits(threads), sp.Job(lambda w, x: (w, x @ w[:, ::step]), w) as job:
        np.testing.assert_array_equal(job.step(x), x @ w[:, ::step], strict=True)
    assert not tiled_shapes


@pytest.mark.parametrize("spec", ["btd,bth->dh", "btd,hdt->bh", "btd,btd->", "btd,bdh->bth", "btd,bte->dte"])
def test_a_product_of_slices_in_any_order_of_memory_is_exact(spec):
    rng, sizes = np.random.default_rng(0), {"b": 3, "t": 4, "d": 5, "h": 6, "e": 2}
    names = spec.replace("->", ",").split(",")

    def sliced(name, order):
        whole = whole_numbers(rng, np.float32, *(sizes[name[k]] + 1 for k in order))
        return whole[1:, 1:, 1:].transpose(np.argsort(order))

    for orders in product(permutations(range(3)), repeat=2):
        a, b = map(sliced, names, orders)
        np.testing.assert_array_equal(as_matmul(*map(tuple, names))(a, b), np.einsum(spec, a, b), strict=True)
