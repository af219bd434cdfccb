"""The tiled product, against NumPy. LLVM splits vectors that are too long, so each kind runs on any processor."""

from itertools import permutations, product

import numpy as np
import pytest
from guarded import beside_no_memory
from threadpoolctl import threadpool_limits

import sparcel as sp
from sparcel.graph.ops.contraction import as_matmul
from sparcel.runtime import products, tiles
from sparcel.runtime.nests import Operand, nest_of

_, AVX512, AVX2 = products.PROCESSORS.values()
on_each_processor = pytest.mark.parametrize("processor", [AVX512, AVX2], ids=["avx512", "avx2"])


def whole_numbers(rng, dtype, *shape):
    """Their sums are exact in any order."""
    return rng.integers(-9, 10, shape).astype(dtype)


def labels_of(spec):
    return map(tuple, spec.replace("->", ",").split(","))


def tiled(spec, a, b, processor):
    left, right, out = labels_of(spec)
    nest = nest_of(Operand(left, a.shape, a.strides), Operand(right, b.shape, b.strides), out, a.itemsize)
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    return nest and products.tiled(nest, [sizes[label] for label in out], a.dtype, processor.registers)(a, b)


def laid_out(rng, x):
    """With its axes in any order in memory, and perhaps reversed, spaced or repeated. All around it is NaN."""
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, 1, 1, -1, 2], x.ndim)
    margin = rng.integers(2)
    whole = np.full([abs(steps[k]) * x.shape[k] + margin for k in order], np.nan, x.dtype).transpose(np.argsort(order))
    view = whole[(slice(margin, None),) * x.ndim][tuple(slice(None, None, step) for step in steps)]
    view[...] = x
    return view if rng.integers(8) else np.broadcast_to(view[:1], x.shape)


@on_each_processor
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "spec",
    ["mk,kn->mn", "bmk,bnk->bmn", "bmjk,kjn->mbn", "jkm,jkn->mn", "mk,bkn->bmn", "bm,bn->bmn", "bmkn,bkn->bmn"],
)
def test_any_shape_and_layout_gives_the_exact_product(spec, dtype, processor):
    rng, done = np.random.default_rng([*spec.encode(), dtype().nbytes, processor.registers.nbytes]), 0
    while done < 10:
        sizes = dict(zip("bjkmn", rng.integers(1, [4, 6, 40, 20, 140 if done % 2 else 20]), strict=True))
        a, b = (laid_out(rng, whole_numbers(rng, dtype, *map(sizes.get, names))) for names in [*labels_of(spec)][:2])
        if (found := tiled(spec, a, b, processor)) is not None:
            np.testing.assert_array_equal(found, np.einsum(spec, a, b), strict=True)
            done += 1


@on_each_processor
@pytest.mark.parametrize(("depth", "columns"), [(129, 2100), (513, 65), (1025, 257), (128 * 127 + 1, 17)])
def test_a_right_operand_of_several_blocks_gives_the_exact_product(depth, columns, processor):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, np.float32, 19, depth), whole_numbers(rng, np.float32, depth, columns)
    for left, right in product("CF", repeat=2):
        np.testing.assert_array_equal(tiled("mk,kn->mn", a.copy(left), b.copy(right), processor), a @ b, strict=True)


@on_each_processor
@pytest.mark.parametrize("shape", [(5, 3, 300), (2, 90, 7), (70, 3, 10)])
def test_a_long_sum_over_several_axes_gives_the_exact_product(shape, processor):
    rng, spec = np.random.default_rng(0), "mijk,nijk->mn"
    a, b = (whole_numbers(rng, np.float32, rows, *np.add(shape, 1))[:, 1:, 1:, 1:] for rows in (7, 18))
    np.testing.assert_array_equal(tiled(spec, a, b, processor), np.einsum(spec, a, b), strict=True)


@on_each_processor
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("terms", [(1, 128), (1, 129), (2, 64), (5, 30), (3, 200)])
def test_a_transpose_that_is_copied_in_strips_gives_the_exact_product(terms, dtype, processor):
    rng, spec = np.random.default_rng(0), "bjkm,bjkn->bmn"
    a, b = (whole_numbers(rng, dtype, 2, *np.add(terms, 1), size)[:, 1:, 1:] for size in (23, 131))
    nest = nest_of(Operand("bjkm", a.shape, a.strides), Operand("bjkn", b.shape, b.strides), "bmn", a.itemsize)
    assert nest.copies_strips(processor.registers)
    np.testing.assert_array_equal(tiled(spec, a, b, processor), np.einsum(spec, a, b), strict=True)


@pytest.mark.parametrize("order", "CF")
def test_a_long_sum_drifts_little(order):
    a, b = np.random.default_rng(0).random((2, 16, 200_000), np.float32)
    np.testing.assert_allclose(tiled("mk,nk->mn", a.copy(order), b, AVX512), a.astype(float) @ b.T, rtol=2e-6)


def test_a_sum_of_equal_terms_drifts_no_more_than_one_of_512():
    a = np.full((16, 2048), 0.1, np.float32)
    drift = np.cumsum(a[0] * a[0])[511] / (512 * float(a[0, 0]) ** 2) - 1
    np.testing.assert_allclose(tiled("mk,nk->mn", a, a, AVX512), a.astype(float) @ a.T, rtol=1.5 * abs(drift))


@on_each_processor
def test_infinities_and_nans_reach_only_their_own_row_or_column(processor):
    a, b = np.ones((7, 19), np.float32), np.ones((19, 21), np.float32)
    a[0, 18], a[6, 0], b[18, 20], b[3, 2] = np.inf, np.nan, -np.inf, 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(tiled("mk,kn->mn", a, b, processor), (a[:, :, None] * b).sum(1))


@on_each_processor
@pytest.mark.parametrize("end", [False, True])
@pytest.mark.parametrize(("terms", "columns"), [(19, 21), (3, 3), (128 * 127 + 1, 17), (500, 257)])
def test_nothing_beyond_an_operand_the_result_or_the_panels_is_touched(terms, columns, end, processor):
    for left, right in product("CF", repeat=2):
        a, b = beside_no_memory((19, terms), left, end=end), beside_no_memory((terms, columns), right, end=end)
        nest = nest_of(Operand("mk", a.shape, a.strides), Operand("kn", b.shape, b.strides), "mn", 4)
        tiling, numbers, room = nest.tiled(a.dtype, processor.registers)
        out, room = beside_no_memory((19, columns), end=end), beside_no_memory(room, dtype=np.uint8, end=end)
        tiles.compiled(tiling)(0, numbers, a, b, out, room)
        np.testing.assert_array_equal(out, np.full((19, columns), terms))


@pytest.fixture
def tiled_on(monkeypatch):
    """Gives the list of the matrices that are tiled from then on."""

    def pretend(processor):
        matrices, tiled = [], products.tiled
        products._chosen.cache_clear()
        monkeypatch.setattr(products, "_processor", lambda: processor)
        monkeypatch.setattr(products, "tiled", lambda nest, *rest: matrices.append(nest.matrix) or tiled(nest, *rest))
        return matrices

    return pretend


@pytest.mark.parametrize(
    ("processor", "spec", "shapes", "matrices"),
    [
        (AVX512, "abi,ij->abj", [(3, 100, 90), (90, 80)], [(90, 300, 80), (300, 80, 90), (300, 90, 80)]),
        (AVX2, "abi,ij->abj", [(3, 100, 90), (90, 80)], []),
        (AVX512, "ai,ji->aj", [(32, 24), (3000, 24)], [(32, 24, 3000), (32, 3000, 24), (3000, 32, 24)]),
        (AVX512, "ai,ji->aj", [(32, 24), (4096, 24)], [(32, 24, 4096), (32, 4096, 24)]),
        (AVX512, "ai,ji->aj", [(32, 128), (4096, 128)], [(32, 128, 4096), (32, 4096, 128), (4096, 32, 128)]),
        (AVX512, "ai,ij->aj", [(520, 530), (530, 540)], [(520, 530, 540), (520, 540, 530), (530, 520, 540)]),
        (AVX512, "ai,ij->aj", [(128, 64), (64, 48)], [(64, 128, 48), (128, 48, 64), (128, 64, 48)]),
        (AVX512, "ai,ij->aj", [(64, 64), (64, 48)], []),
        (AVX2, "ai,ji->aj", [(32, 24), (3000, 24)], [(32, 24, 3000), (32, 3000, 24)]),
        (AVX2, "ai,ij->aj", [(1000, 16), (16, 24)], [(16, 1000, 24), (1000, 16, 24), (1000, 24, 16)]),
        (AVX2, "bihd,bjhd->bhij", [(70, 5, 2, 8), (70, 9, 2, 8)], [(5, 8, 9), (5, 9, 8), (9, 5, 8)]),
        (AVX512, "bij,bjk->bik", [(200, 3, 16), (200, 16, 40)], [(3, 16, 40), (16, 3, 40)]),
        (AVX2, "bij,bjk->bik", [(200, 3, 16), (200, 16, 40)], [(3, 16, 40), (3, 40, 16), (16, 3, 40)]),
        (AVX512, "bij,bjk->bik", [(2, 130, 130), (2, 130, 130)], [(130, 130, 130)] * 3),
        (AVX2, "bij,bjk->bik", [(2, 130, 130), (2, 130, 130)], []),
        (AVX512, "bd,hdk->bhk", [(300, 40), (6, 40, 8)], [(300, 48, 40)]),
        (AVX2, "bd,hdk->bhk", [(300, 40), (6, 40, 8)], [(40, 300, 8), (300, 40, 8), (300, 48, 40)]),
        (AVX512, "bid,bjd->bij", [(300, 3, 64), (300, 4, 64)], [(3, 4, 64), (4, 3, 64)]),
        (AVX2, "bihd,bjhd->bhij", [(7, 5, 2, 8), (7, 9, 2, 8)], []),
        (None, "bihd,bjhd->bhij", [(70, 5, 2, 8), (70, 9, 2, 8)], []),
    ],
)
def test_a_product_and_both_its_gradients_are_tiled_where_that_pays(tiled_on, processor, spec, shapes, matrices):
    def step(y, batch):
        x, g = batch
        return y, (np.einsum(spec, x, y), *sp.grad(lambda pair: (np.einsum(spec, *pair) * g).sum())((x, y)))

    rng, tiled, (left, right, out) = np.random.default_rng(0), tiled_on(processor), map("".join, labels_of(spec))
    x, y = (whole_numbers(rng, np.float32, *shape) for shape in shapes)
    g = whole_numbers(rng, np.float32, *np.einsum(spec, x, y).shape)
    answers = (
        np.einsum(spec, x, y),
        np.einsum(f"{out},{right}->{left}", g, y),
        np.einsum(f"{left},{out}->{right}", x, g),
    )
    with sp.Job(step, y) as job:
        for found, wanted in zip(job.step((x, g)), answers, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
    assert sorted(tiled) == matrices


@pytest.mark.parametrize(("threads", "dtype"), [(2, "f4"), (1, "i4")])
def test_a_large_product_on_several_threads_and_other_dtypes_are_left_to_numpy(tiled_on, threads, dtype):
    tiled, (x, w) = tiled_on(AVX512), np.random.default_rng(0).integers(-1, 2, (2, 200, 200)).astype(dtype)
    with threadpool_limits(threads), sp.Job(lambda w, x: (w, x @ w), w) as job:
        np.testing.assert_array_equal(job.step(x), x @ w, strict=True)
    assert not tiled


def test_sizes_that_depend_on_data_are_tiled_when_large_and_checked_always(tiled_on):
    rng, tiled = np.random.default_rng(0), tiled_on(AVX2)
    x = whole_numbers(rng, np.float32, 20_000, 16)
    with sp.Job(lambda x, masks: (x, x[masks[0]].T @ x[masks[1]]), x) as job:
        for count in (0, 1, 100, 10_001, 19_999):
            masks = [np.arange(len(x)) < count, np.arange(len(x))[::-1] < count]
            np.testing.assert_array_equal(job.step(masks), x[masks[0]].T @ x[masks[1]], strict=True)
        with pytest.raises(sp.StepError, match="differ along an axis"):
            job.step([masks[0], masks[0] | masks[1]])
    assert tiled == [(16, 10_001, 16), (16, 19_999, 16)]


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
