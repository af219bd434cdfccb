import hashlib
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

import sparcel as sp
from sparcel.data import Vocabulary, hash_ids
from sparcel.graph.codec import write_document

GOLDEN = Path(__file__).with_name("vocabulary-1.msgpack")
CONTAINERS = [
    list,
    tuple,
    iter,
    np.array,
    pd.Series,
    pd.Categorical,
    pl.Series,
    pa.array,
    lambda x: pa.chunked_array([x]),
]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("ids", [[30, 10, 30, 20], ["c", "a", "c", "007"]])
def test_rows_go_by_first_appearance_in_any_container(container, ids):
    vocabulary = Vocabulary()
    rows = vocabulary.add(container(ids))
    assert rows.tolist() == [0, 1, 0, 2] and rows.dtype == np.int64
    assert vocabulary.ids[rows].tolist() == ids
    assert hash_ids(container(ids), 1000).tolist() == [hash_ids(value, 1000) for value in ids]


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_millions_of_numbers_get_the_rows_that_pandas_gives(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    pool = np.append(rng.integers(limits.min, limits.max, 5000, dtype), np.array([limits.min, limits.max, 0], dtype))
    ids = rng.choice(pool, (1 << 20, 2))
    rows, distinct = pd.factorize(ids.ravel())
    vocabulary = Vocabulary()
    assert np.array_equal(vocabulary.add(ids), rows.reshape(ids.shape))
    assert vocabulary.rows(distinct.tolist()).tolist() == [*range(len(distinct))]


def test_growing_keeps_rows_and_unknown_ids_are_named():
    vocabulary = Vocabulary(["b", "a"])
    assert vocabulary.ids.tolist() == ["b", "a"]
    assert vocabulary.add([["c", "a"], ["b", "c"]]).tolist() == [[2, 1], [0, 2]]
    assert vocabulary.ids.tolist() == ["b", "a", "c"] and "c" in vocabulary and "z" not in vocabulary
    assert vocabulary.rows(["z", "a"], unknown=-1).tolist() == [-1, 1]
    with pytest.raises(sp.SparcelError, match="'z' is not in the vocabulary"):
        vocabulary.rows(["a", "z"])
    assert vocabulary.rows("c") == 2 and len(vocabulary) == 3


def test_a_number_and_its_plain_spelling_are_one_id():
    ids = [7, "7", 7.0, np.uint8(7), b"7", "007", "+7", 2**53 + 1, 2**53, uuid.UUID(int=7), 10**30, str(10**30)]
    assert Vocabulary().add(ids).tolist() == [0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 6]
    assert Vocabulary().add(hash_ids(ids, 2**62)).tolist() == Vocabulary().add(ids).tolist()


@pytest.mark.parametrize("ids", [["a", None], ["a", np.nan], np.float32([2**24]), [object()], [{}], {"a", "b"}])
def test_what_is_no_id_is_refused_and_nothing_is_added(ids):
    vocabulary = Vocabulary()
    for use in vocabulary.add, lambda values: hash_ids(values, 10):
        with pytest.raises(sp.SparcelError):
            use(ids)
    assert len(vocabulary) == 0


def test_bags_of_ids_give_bags_of_rows():
    lists = [["x", "y"], [], ["y"]]
    for given in lists, sp.Ragged.from_lists(lists), pa.array(lists), pd.Series(lists), pl.Series(lists):
        rows, hashed = Vocabulary().add(given), hash_ids(given, 99)
        assert (rows.values.tolist(), rows.offsets.tolist()) == ([0, 1, 1], [0, 2, 2, 3])
        assert hashed[0].tolist() == hash_ids(["x", "y"], 99).tolist()


def test_version_1_is_read_and_written(tmp_path):
    vocabulary = Vocabulary.load(GOLDEN)
    assert vocabulary.rows(["0104257", 7, "Zürich", -3, 2**64 - 1]).tolist() == [0, 1, 2, 3, 4]
    vocabulary.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == GOLDEN.read_bytes()


def test_a_damaged_vocabulary_is_refused(tmp_path):
    (tmp_path / "flipped").write_bytes(GOLDEN.read_bytes().replace(b"0104257", b"0104258"))
    write_document(tmp_path / "twice", "vocabulary", {"ids": [7, "7"]})
    write_document(tmp_path / "nested", "vocabulary", {"ids": [[7]]})
    for path in tmp_path.iterdir():
        with pytest.raises(sp.FormatError):
            Vocabulary.load(path)


def test_hashes_never_change():
    expected = [420947055, 680249319, 501059696, 592093069, 395241435, 487037011, 471268073, 886891282]
    assert hash_ids([0, 7, -1, 2**63, "0104257", "Zürich", "", 1.5], 10**9).tolist() == expected


def test_hashes_follow_the_documented_formula():
    def splitmix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    text = int.from_bytes(hashlib.blake2b(b"a", digest_size=8).digest(), "little")
    assert hash_ids(["a", -5], 1000, seed=3).tolist() == [splitmix(x ^ splitmix(3)) % 1000 for x in (text, 2**64 - 5)]
    assert hash_ids(np.int8([-5]), 1000, seed=3) == hash_ids("-5", 1000, seed=3)


@pytest.mark.parametrize("ids", [np.arange(20_000) << 20, [f"user{k}" for k in range(20_000)]], ids=["ints", "text"])
def test_hashes_are_even_and_seeds_are_independent(ids):
    pairs = hash_ids(ids, 16) * 16 + hash_ids(ids, 16, seed=1)
    assert stats.chisquare(np.bincount(pairs, minlength=256)).pvalue > 0.001


@pytest.mark.parametrize("container", [list, pd.Series, lambda ids: sp.Ragged.from_lists([ids])])
def test_numbers_beside_text_are_still_numbers(container):
    assert Vocabulary(container([7, 8.0, "x", "8"])).ids.tolist() == ["7", "8", "x"]
    with pytest.raises(sp.SparcelError, match="nan cannot be an id"):
        Vocabulary(container([7, np.nan, "x"]))


@pytest.mark.parametrize("dtype", [object, "str", "string"])
def test_a_list_that_pandas_marks_as_missing_is_empty(dtype):
    bags = Vocabulary().add(pd.Series([np.nan, "a|b", np.nan, "b"], dtype=dtype).str.split("|"))
    assert bags.values.tolist() == [0, 1, 1] and bags.lengths.tolist() == [0, 2, 0, 1]
