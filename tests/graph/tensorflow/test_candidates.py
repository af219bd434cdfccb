"""The candidate samplers, against drawing one class after another as TensorFlow does."""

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
    return loaded(folder, placeholder("true", "DT_INT64"), node("y", f"{kind}CandidateSampler", "true", **attrs))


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
    with sp.Session(
        loaded(tmp_path, placeholder("true", "DT_INT64"), placeholder("sampled", "DT_INT64"), hits)
    ) as session:
        examples, ids, _ = session.run({"true": [[3, 1], [2, 2], [7, 3]], "sampled": [3, 1, 3, 2]}, FETCHES)
    assert (examples.tolist(), ids.tolist()) == ([0, 0, 1, 1, 2], [2, 1, 3, 3, 2])
