"""The kernels that reach rows by address, against the reference ops."""

import numpy as np
import pytest

from sparcel.graph.ops.lookup import merge_rows
from sparcel.runtime.lookups import merged
from sparcel.runtime.rows import look_up


@pytest.mark.parametrize("seed", range(40))
def test_merging_and_dealing_equal_the_reference(seed):
    rng = np.random.default_rng(seed)
    width, shards, dtype = rng.choice([0, 1, 7, 8, 9, 24, 130]), rng.integers(1, 6), [np.float32, np.float64][seed % 2]
    pairs = []
    for count in rng.choice([0, 1, 50, 2000], rng.integers(1, 4)):
        pairs += [rng.zipf(1.3, count) % 2**40 - 2, rng.normal(size=(count, width + 3)).astype(dtype)[:, 3:]]
    local, rows, starts = merged(pairs, shards)
    ids = local * shards + np.repeat(np.arange(shards), np.diff(starts))
    wanted_ids, wanted_rows = merge_rows(*pairs)
    np.testing.assert_array_equal(np.sort(ids), wanted_ids)
    np.testing.assert_allclose(np.asarray(rows)[np.argsort(ids)], wanted_rows, atol=300 * np.finfo(dtype).eps)


@pytest.mark.parametrize("size", [1, 31, 32, 33, 64, 1000])
def test_rows_of_any_size_are_copied_whole_and_no_further(size):
    table, target = np.random.default_rng(0).integers(1, 256, (5, size), np.uint8), np.full((3, size + 2), 7, np.uint8)
    look_up(table, np.array([4, -1, 0])).write_to(target[:, 1:-1])
    np.testing.assert_array_equal(
        target, np.pad([table[4], 0 * table[0], table[0]], [(0, 0), (1, 1)], constant_values=7)
    )
