import numpy as np
import pytest

from sparcel.partition.report.folding import Entry, fold


def entries(names, kinds=None):
    return [
        Entry(k, name, "Op", kind, 1.0)
        for k, (name, kind) in enumerate(zip(names, kinds or ["compute"] * len(names), strict=True))
    ]


def leaves(items):
    """Also checks that each fold is the run that it says, with few branches."""
    found = []
    for item in items:
        if isinstance(item, dict):
            inside = leaves(item["items"])
            assert inside == list(range(item["first"], item["last"] + 1)) and len(item["items"]) <= 16
        found += inside if isinstance(item, dict) else [item]
    return found


@pytest.mark.parametrize("seed", range(12))
def test_every_node_appears_once_and_in_order(seed):
    rng = np.random.default_rng(seed)
    count, run = int(rng.integers(1, 3000)), int(rng.choice([1, 5, 300]))
    names = np.repeat(["/".join(rng.choice(["a", "b", ""], rng.integers(1, 6))) for _ in range(count)], run)[:count]
    kinds = np.repeat(rng.choice(["compute", "source", "send", "concat"], count, p=[0.7, 0.1, 0.1, 0.1]), run)[:count]
    items = fold(entries(names.tolist(), kinds.tolist()))
    assert leaves(items) == list(range(count)) and len(items) <= 150


def test_scopes_fold_and_a_constant_does_not_cut_one():
    names = ["net/a/x", "Const", "net/a/y", "net/b/x", "net/b/y", "net/z"]
    [net] = fold(entries(names, ["compute", "source", *["compute"] * 4]))
    a, b, z = net["items"]
    assert (net["scope"], a["scope"], b["scope"], z) == ("net/", "net/a/", "net/b/", 5) and a["items"] == [0, 1, 2]


def test_scopes_of_any_depth():
    assert leaves(fold(entries(["a/" * k + "x" for k in range(300)]))) == list(range(300))
