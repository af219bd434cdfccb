"""Sampling classes, against drawing one after another as TensorFlow does; and the searches that it takes."""

import numpy as np
import pytest
from allocations import allocations
from scipy.stats import ks_2samp
from tensorflow_graphs import loaded, node, placeholder

import sparcel as sp

KINDS = ("Uniform", "LogUniform")
FEEDS, FETCHES = {"true": np.array([[0], [2]])}, ["y:0", "y:1", "y:2"]


def sampler(folder, kind, count, size, unique=True):
    attrs = {"num_sampled": f"i: {count}", "range_max": f"i: {size}", "unique": f"b: {unique}", "num_true": "i: 1"}
    return loaded(folder, placeholder("true"), node("y", f"{kind}CandidateSampler", "true", **attrs))


def one_by_one(chances, count, unique, rng):
    sampled, draws = [], 0
    for drawn in rng.choice(len(chances), 500, p=chances):
        draws += len(sampled) < count
        sampled += [drawn] * (len(sampled) < count and not (unique and drawn in sampled))
    expected = chances * count if draws == count else 1 - (1 - chances) ** draws
    return sampled, expected[FEEDS["true"]], expected[sampled]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "size", "unique"), [(5, 9, False), (1, 9, True), (12, 40, True), (30, 700, True)])
def test_the_classes_and_their_expected_counts_are_distributed_alike(tmp_path, kind, count, size, unique):
    rng = np.random.default_rng(0)
    weights = np.diff(np.log(np.arange(size + 1) + 1)) if "Log" in kind else np.ones(size)
    theirs = [one_by_one(weights / weights.sum(), count, unique, rng) for _ in range(600)]
    with sp.Session(sampler(tmp_path, kind, count, size, unique)) as session:
        ours = [session.run(FEEDS, FETCHES) for _ in range(600)]
    assert not unique or all(len(set(sampled)) == count for sampled, *_ in ours)
    for output in range(3):
        for place in (0, -1):
            a, b = (np.float64([np.ravel(run[output])[place] for run in runs]) for runs in (ours, theirs))
            assert ks_2samp(a.round(5), b.round(5), method="asymp").statistic < 0.12, (output, place)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_vocabulary_takes_no_memory(tmp_path, kind):
    with sp.Session(sampler(tmp_path, kind, 64, 10**7)) as session:
        session.run(FEEDS, FETCHES)
        with allocations() as found:
            sampled, *_ = session.run(FEEDS, FETCHES)
    assert len(set(sampled)) == 64 and found.peak < 1 << 20


@pytest.mark.parametrize("kind", KINDS)
def test_every_class_can_be_sampled_and_no_more(tmp_path, kind):
    with sp.Session(sampler(tmp_path, kind, 300, 300)) as session:
        assert sorted(session.run(FEEDS, FETCHES)[0]) == list(range(300))
    with sp.Session(sampler(tmp_path, kind, 5, 4)) as session, pytest.raises(sp.GraphError, match="5 distinct classes"):
        session.run(FEEDS, FETCHES)


def test_a_class_that_was_sampled_twice_is_hit_once(tmp_path):
    """The answer is TensorFlow's own."""
    hits = node("y", "ComputeAccidentalHits", "true", "sampled", num_true="i: 2")
    with sp.Session(loaded(tmp_path, placeholder("true"), placeholder("sampled"), hits)) as session:
        examples, ids, _ = session.run({"true": [[3, 1], [2, 2], [7, 3]], "sampled": [3, 1, 3, 2]}, FETCHES)
    assert (examples.tolist(), ids.tolist()) == ([0, 0, 1, 1, 2], [2, 1, 3, 3, 2])


def split(folder, op, feeds, **attrs):
    """An op's result on 2 replicas, and the most memory that it took."""
    types = {"float32": "DT_FLOAT", "int32": "DT_INT32"}
    inputs = [placeholder(name, types[x.dtype.name]) for name, x in feeds.items()]
    graph = loaded(folder, *inputs, node("y", op, *feeds, **attrs))
    with sp.Session(graph, devices=sp.Cluster.inline(2), strategy=sp.Strategy(replicas=2)) as session:
        session.run(feeds, ["y"])
        with allocations() as found:
            (y,) = session.run(feeds, ["y"])
    return y, found.peak


@pytest.mark.parametrize("classes", [5, 3000])
def test_a_categorical_draws_by_its_finite_logits(tmp_path, classes):
    logits, chances = np.full((3, classes), -np.inf, np.float32), np.zeros((3, classes + 1))
    chances[0, [0, 3, -2]], chances[1, 2], chances[2, -1] = [0.2, 0.5, 0.3], 1, 1
    logits[0, [0, 3, -1]], logits[1, :3] = 1000 + np.log([0.2, 0.5, 0.3]), [np.inf, np.nan, 0]
    drawn, peak = split(tmp_path, "Multinomial", {"logits": logits, "count": np.int32(4000)})
    shares = np.array([np.bincount(row, minlength=classes + 1) for row in drawn]) / 4000
    np.testing.assert_allclose(shares, chances, rtol=0.1)
    assert peak < 4 << 20


@pytest.mark.parametrize("size", [0, 7, 33, 64, 1000])
@pytest.mark.parametrize(("op", "side", "nan_is_last"), [("LowerBound", "left", False), ("UpperBound", "right", True)])
def test_each_row_is_searched(tmp_path, op, side, nan_is_last, size):
    rng = np.random.default_rng(0)
    rows, values = np.sort(rng.integers(0, 99, (4, size))), np.tile([*range(-1, 100), np.nan], (4, 1))
    found, _ = split(tmp_path, op, {"rows": np.float32(rows), "values": np.float32(values)})
    assert found.tolist() == [[*row.searchsorted(values[0, :-1], side), size * nan_is_last] for row in rows]


@pytest.mark.parametrize("x", [np.float32([np.nan, 0, -1, 2**24 + 4]), np.int32([2**24 + 3, 0, -1, 2**24 + 4])])
def test_buckets_compare_in_float32_and_nan_is_last(tmp_path, x):
    found, _ = split(tmp_path, "Bucketize", {"x": x}, boundaries="list { f: [0, 16777220] }")
    assert found.tolist() == [2, 1, 0, 2]
