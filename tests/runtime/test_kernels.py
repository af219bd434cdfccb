"""The kernels that reach rows by address, against the reference ops."""

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph.ops.lookup import merge_rows
from sparcel.graph.ops.random import random_rows
from sparcel.runtime.draws import draw
from sparcel.runtime.grouping import route
from sparcel.runtime.lookups import merged
from sparcel.runtime.rows import identities, look_up


@pytest.mark.parametrize("seed", range(40))
def test_merging_and_dealing_equal_the_reference(seed):
    rng = np.random.default_rng(seed)
    width, shards = rng.choice([0, 1, 6, 7, 8, 9, 13, 24, 130]), rng.integers(1, 6)
    dtype = [np.float32, np.float64][seed % 2]
    pairs = []
    for count in rng.choice([0, 1, 50, 2000], rng.integers(1, 4)):
        pairs += [rng.zipf(1.3, count) % 2**40 - 2, rng.normal(size=(count, width + 3)).astype(dtype)[:, 3:]]
    local, rows, starts = merged(pairs, len(pairs) // 2, shards)
    ids = local * shards + np.repeat(np.arange(shards), np.diff(starts))
    wanted_ids, wanted_rows = merge_rows(*pairs)
    np.testing.assert_array_equal(np.sort(ids), wanted_ids)
    np.testing.assert_allclose(np.asarray(rows)[np.argsort(ids)], wanted_rows, atol=300 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shards", [1, 3])
def test_tables_that_share_a_call_do_not_share_their_ids(shards):
    rng = np.random.default_rng(0)
    pairs = [x for n in (300, 0, 0, 0, 1, 5, 700, 90) for x in (rng.integers(-1, 6, n), rng.normal(size=(n, 5)))]
    local, rows, starts = merged(pairs, 2, shards)
    ids = local * shards + np.repeat(np.arange(4 * shards) % shards, np.diff(starts))
    for table in range(4):
        mine = slice(starts[table * shards], starts[(table + 1) * shards])
        wanted_ids, wanted_rows = merge_rows(*pairs[4 * table : 4 * table + 4])
        np.testing.assert_array_equal(np.sort(ids[mine]), wanted_ids)
        np.testing.assert_allclose(np.asarray(rows)[mine][np.argsort(ids[mine])], wanted_rows)


@pytest.mark.parametrize("shards", [1, 2, 3, 7, 49, 4095])
def test_routed_ids_are_distinct_and_lead_back_to_the_given_ones(shards):
    rng = np.random.default_rng(shards)
    edges = np.ravel(rng.integers(2**50 // shards, size=(500, 1)) * shards + [-1, 0, 1])
    ids = rng.choice([-1, *range(50), *edges], 5000)
    places, local, starts = route(identities([ids]), shards)
    distinct = local[: starts[-1]] * shards + np.repeat(np.arange(shards), np.diff(starts))
    np.testing.assert_array_equal(np.sort(distinct), np.unique(ids[ids >= 0]))
    np.testing.assert_array_equal(np.append(distinct, -1)[places], ids)


@pytest.mark.parametrize("size", [1, 4, 15, 16, 17, 31, 32, 33, 64, 1000])
def test_rows_of_any_size_are_copied_whole_and_no_further(size):
    table, target = np.random.default_rng(0).integers(1, 256, (5, size), np.uint8), np.full((5, size), 7, np.uint8)
    look_up([table], [np.array([4, -1, 0])])[0].write_to(target[1:-1])
    np.testing.assert_array_equal(
        target, np.pad([table[4], 0 * table[0], table[0]], [(1, 1), (0, 0)], constant_values=7)
    )


@pytest.mark.parametrize("rows", [0, 1, 50])
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_looked_up_rows_and_arrays_are_joined_as_numpy_does(rows, dtype):
    def join(tables, x, ids):
        return np.concatenate([tables[0][ids], x[:, ::-2], *(table[ids] for table in tables[1:]), x[:, :0], x], 1)

    rng = np.random.default_rng(0)
    *tables, x = (rng.integers(99, size=size).astype(dtype) for size in [(9, 1), (9, 8), (9, 33), (9, 600), (rows, 7)])
    ids = rng.integers(9, size=rows)
    with sp.Job(lambda tables, batch: (tables, join(tables, *batch)), tables) as job:
        np.testing.assert_array_equal(job.step((x, ids)), join(tables, x, ids), strict=True)


@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("others", ["looked up", "contiguous", "stretched", "reversed", "transposed"])
def test_many_rows_are_joined_along_any_axis_as_numpy_does(axis, others):
    def join(x, ids):
        other = {
            "looked up": x.reshape(-1, 4)[ids],
            "contiguous": x + 1,
            "stretched": np.broadcast_to(x[:, :1], x.shape),
            "reversed": x[::-1, :, ::-1],
            "transposed": x.swapaxes(2, 3),
        }[others]
        return np.concatenate([other, x[(slice(None),) * axis + (slice(1, None),)], other], axis)

    rng = np.random.default_rng(0)
    x, ids = rng.normal(size=(1500, 3, 4, 4)), rng.integers(99, size=(1500, 3, 4))
    with sp.Job(lambda x, ids: (x, join(x, ids)), x) as job:
        np.testing.assert_array_equal(job.step(ids), join(x, ids), strict=True)


@pytest.mark.parametrize("shape", [(20_000,), (700, 33), (9, 50, 41)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("normal", [False, True])
def test_a_large_draw_has_the_references_bits(shape, dtype, normal):
    key, rows = np.array(-(2**62) - 7), np.arange(shape[0]) + 5
    attrs = {"row": shape[1:], "dtype": np.dtype(dtype), "normal": normal}
    np.testing.assert_array_equal(draw(key, rows, **attrs), random_rows(key, rows, **attrs), strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
def test_the_remainder_by_one_number_is_numpys(dtype):
    def hashed(x):
        return [x % dtype(n) for n in (0, 1, 7, np.iinfo(dtype).max, np.iinfo(dtype).min)]

    x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 3000, dtype)
    x[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    with sp.Job(lambda s, x: (s, hashed(x)), ()) as job, np.errstate(divide="ignore"):
        np.testing.assert_array_equal(job.step(x), hashed(x), strict=True)
