import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sparcel as sp
from sparcel.batches import Batches
from sparcel.cluster import private_ray


def epoch(examples, size, seed=0, number=0, start=0):
    return [batch.tolist() for batch in Batches(np.arange(examples), size, True, seed).epoch(number, start)]


def test_an_epoch_has_each_example_once_and_can_be_resumed():
    for examples in range(1, 25):
        for size in range(1, 28):
            batches = epoch(examples, size, seed=examples * size)
            assert sorted(k for batch in batches for k in batch) == list(range(examples))
            assert [*map(len, batches)] == [min(size, examples - k) for k in range(0, examples, size)]
            assert epoch(examples, size, seed=examples * size, start=2) == batches[2:]


def test_the_order_depends_on_the_seed_and_the_epoch():
    orders = [epoch(100, 8, seed, number) for seed in (0, 1) for number in (0, 1)]
    assert len({str(order) for order in orders}) == 4


def test_sorted_data_is_mixed_and_examples_meet_new_neighbours():
    first, second = (epoch(10_050, 100, number=number) for number in (0, 1))
    assert all(abs(np.mean(batch) - 5025) < 500 for batch in first[:-1])
    assert abs(np.corrcoef(first[0], np.arange(100))[0, 1]) < 0.4
    assert max(len(set(a) & set(b)) for a in first for b in second) < 10


def test_leaves_stay_together():
    x = np.arange(40).reshape(20, 2)
    data = {"column": x[:, 1], "rest": (x, sp.Ragged.from_lists([k] * (k % 3) for k in x[:, 1]))}
    for batch in Batches(data, 6, True).epoch(0):
        assert batch["column"].tolist() == batch["rest"][0][:, 1].tolist()
        assert batch["rest"][1].values.tolist() == np.repeat(batch["column"], batch["column"] % 3).tolist()


@pytest.mark.parametrize(
    "values",
    [np.arange(90, dtype=np.int8), np.arange(270.0).reshape(90, 3), np.arange(180)[::2], np.arange(90).astype(str)],
    ids=["bytes", "rows", "gaps", "texts"],
)
@pytest.mark.parametrize("size", [1, 7])
def test_shuffled_lists_keep_their_values(values, size):
    offsets = [0, 0, *sorted(np.random.default_rng(0).integers(90, size=28)), 90]
    for numbers, lists in Batches((np.arange(30), sp.Ragged(values, offsets)), size, True).epoch(0):
        assert lists.values.dtype == values.dtype
        assert [x.tolist() for x in lists] == [values[offsets[k] : offsets[k + 1]].tolist() for k in numbers]


LARGE = np.arange(6 << 20).reshape(-1, 24)


@pytest.mark.parametrize(
    "leaf",
    [
        *(LARGE[:, :width].astype(np.int8) for width in (5, 8, 13, 24)),
        *(LARGE[:, 3], LARGE[::-1, 2:9], LARGE[:, ::2], LARGE.reshape(-1, 4, 6), np.asfortranarray(LARGE)),
        *(LARGE[:, :2].astype(">f4"), np.ma.masked_equal(LARGE[:, 0] % 3, 0), np.broadcast_to(LARGE[0], LARGE.shape)),
    ],
)
def test_a_large_array_is_shuffled_as_numpy_would(leaf):
    for numbers, rows in Batches((np.arange(len(leaf)), leaf), 100_000, True).epoch(0):
        assert (rows.dtype, type(rows)) == (leaf.dtype, type(leaf))
        np.testing.assert_array_equal(rows, leaf[numbers])


def test_a_slice_of_lists_has_its_own_values():
    lists = [[1, 2], [], [3], [4, 5, 6], []]
    ragged = sp.Ragged.from_lists(lists)
    for part in (slice(1, 4), slice(-2, None), slice(3, 3), slice(9), slice(None, None, -2)):
        assert [x.tolist() for x in ragged[part]] == lists[part]
        assert not np.shares_memory(ragged[part].values, ragged.values)


def test_lists_are_cut_by_the_lengths_that_they_have_now():
    lists = sp.Ragged.from_lists([[1, 2], [3], [4]])
    assert lists[1].tolist() == [3]
    lists.lengths = np.array([1, 1, 2])
    assert lists[1].tolist() == [2]
    lists.lengths[:] = 0, 3, 1
    for shuffle in (False, True):
        (batch,) = Batches(lists, 3, shuffle).epoch(0)
        assert sorted(x.tolist() for x in batch) == [[], [1, 2, 3], [4]]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("by_function", [False, True])
def test_what_is_fed_is_apart_from_the_users_arrays(shuffle, by_function):
    data = {"small": np.arange(len(LARGE), dtype=np.int8), "large": LARGE}
    data["lists"] = sp.Ragged(LARGE[:, 0].copy(), np.arange(len(LARGE) + 1))
    (batch,) = Batches((lambda _: [data]) if by_function else data, None, shuffle).taken_apart(0)
    theirs = data["small"], LARGE, data["lists"].values, data["lists"].lengths
    assert batch.example_count() == len(LARGE)
    assert not any(np.may_share_memory(fed, x) for fed in batch.feeds.values() for x in theirs)


def test_lists_that_lost_their_values_are_refused():
    lists = sp.Ragged.from_lists([[1, 2], [3]])
    lists.values = lists.values[:2]
    with pytest.raises(IndexError, match="do not fit"):
        list(Batches(lists, 2, True).epoch(0))


@pytest.mark.parametrize(
    ("data", "size", "message"),
    [
        ({"a": np.ones(3), "b": np.ones(4)}, 2, "same number"),
        ({"a": [1, 2]}, 2, "must be arrays"),
        (np.ones(0), 2, "at least one"),
        (np.ones(3), 0, "batch_size"),
        (iter([]), None, "one epoch"),
        (lambda: [], None, "epoch's number"),
    ],
)
def test_bad_data_is_refused(data, size, message):
    with pytest.raises(sp.TraceError, match=message):
        Batches(data, size)


def test_a_ray_dataset_streams():
    """In a process of its own, whose environment keeps Ray on this host."""
    home = private_ray.private_folder()
    try:
        command = [sys.executable, Path(__file__).with_name("stream_dataset.py")]
        done = subprocess.run(command, env=private_ray.environment(home), cwd=home, capture_output=True, text=True)
    finally:
        shutil.rmtree(home, ignore_errors=True)
    assert done.returncode == 0, done.stderr[-4000:]
