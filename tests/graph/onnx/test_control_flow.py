"""Control flow stays control flow where shapes allow, and is settled while lowering where they do not."""

import numpy as np
import pytest
from onnx_models import loaded, model

import sparcel as sp
from sparcel.graph.specialize import specialize

X = np.float32([[1, 2], [3, 4], [5, 6]])
CONSTANTS = {"two": np.float32(2), "limit": np.float32(100), "yes": True, "many": np.int64(12), "first": [0]}

BRANCHES = """g (float[?, 2] x) => (float y) {{
    total = ReduceSum <keepdims = 0> (x)
    big = Greater (total, limit)
    y = If (big) <then_branch = t () => (float a) {{ a = {} }}, else_branch = e () => (float b) {{ b = Mul (x, two) }}>
}}"""
UNTIL_LIMIT = """g (float[?, 2] x) => (float {}) {{
    last{} = Loop ("", yes, x) <body = b (int64 i, bool c, float v) => (bool more, float w{}) {{
        w = {}
        total = ReduceSum <keepdims = 0> (w)
        more = Less (total, limit)
    }}>
}}"""
COUNTED = """g (float[?, 2] x, int64 n) => (float last, float all) {{
    last, all = Loop ({}, yes, x) <body = b (int64 i, bool c, float v) => (bool c, float w, float v) {{
        step = Cast <to = 1> (i)
        w = Add (v, step)
    }}>
}}"""


def counted(rounds):
    sums = np.cumsum([0, *range(rounds)], dtype=np.float32)[:, None, None] + X
    return [sums[-1], sums[:-1]]


# The model, the control ops left in it, and (feeds, outputs) pairs.
CASES = {
    "if": (BRANCHES.format("Neg (x)"), {"If"}, [({"x": X}, [2 * X]), ({"x": 9 * X}, [-9 * X])]),
    "if of two shapes": (BRANCHES.format("Transpose (x)"), set(), [({"x": X}, [2 * X]), ({"x": 9 * X}, [9 * X.T])]),
    "while": (
        UNTIL_LIMIT.format("last", "", "", "Mul (v, two)"),
        {"While"},
        [({"x": X}, [8 * X]), ({"x": 3 * X}, [6 * X])],
    ),
    "while that grows": (
        UNTIL_LIMIT.format("last", "", "", "Concat <axis = 0> (v, x)"),
        set(),
        [({"x": X}, [np.tile(X, (5, 1))]), ({"x": 2 * X}, [np.tile(2 * X, (3, 1))])],
    ),
    "while that collects": (
        UNTIL_LIMIT.format("all", ", all", ", float total", "Mul (v, two)"),
        set(),
        [({"x": X}, [np.float32([42, 84, 168])]), ({"x": 3 * X}, [np.float32([126])])],
    ),
    "for": (COUNTED.format("many"), {"While"}, [({"x": X}, counted(12))]),
    "for a fed count": (COUNTED.format("n"), None, [({"x": X, "n": n}, counted(n)) for n in (3, 0, 12)]),
    "scan": (
        """g (float[2] s, float[2, ?] x) => (float last, float all) {
            last, all = Scan (s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [1], body = b (float a, float v) => (float w, float w) { w = Add (a, v) }>
        }""",
        {"While"},
        [({"s": X[0], "x": np.tile(X.T, 4)}, [X[0] + 4 * X.sum(0), X[:1].T + np.tile(X.T, 4)[:, ::-1].cumsum(1)])],
    ),
    "sizes from values": (
        "g (float[?, 2] x) => (float y) { big = Greater (x, two)  at = NonZero (big)  t = Transpose (at)"
        "  y = GatherND (x, t) }",
        set(),
        [({"x": X}, [X[X > 2]]), ({"x": X - 2}, [np.float32([3, 4])]), ({"x": -X}, [np.float32([])])],
    ),
}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_control_flow(name, devices, tmp_path):
    text, kept, runs = CASES[name]
    loaded(model(text, **CONSTANTS), tmp_path).save(tmp_path / "saved")
    graph = sp.load(tmp_path / "saved")
    with sp.Session(graph, devices=sp.Cluster.inline(devices), strategy=sp.Strategy(replicas=devices)) as session:
        for feeds, expected in runs:
            for output, wanted in zip(session.run(feeds), expected, strict=True):
                np.testing.assert_array_equal(output, wanted, strict=True)
    if kept is not None:
        lowered = specialize(graph, runs[0][0], graph.outputs)
        assert {node.op for node in lowered.graph.nodes} & {"If", "While"} == kept
        assert bool(lowered.baked) == (not kept)


def test_random_values_follow_their_distribution_and_change(tmp_path):
    text = (
        "g (float[?] x) => (float y, float z) { y = RandomNormalLike <mean = 3.0, scale = 2.0> (x)  z = Bernoulli (x) }"
    )
    with sp.Session(loaded(model(text), tmp_path), devices=sp.Cluster.inline(2)) as session:
        (normal, coins), (again, _) = (session.run({"x": np.full(10_000, 0.3)}) for _ in range(2))
    np.testing.assert_allclose([normal.mean(), normal.std(), coins.mean()], [3, 2, 0.3], rtol=0.05)
    assert abs(np.corrcoef(normal, again)[0, 1]) < 0.05


def test_a_draw_may_decide_a_shape(tmp_path):
    text = "g (float[?] x) => (float coins, int64 heads) { coins = Bernoulli (x)  heads = NonZero (coins) }"
    with sp.Session(loaded(model(text), tmp_path), devices=sp.Cluster.inline(2)) as session:
        runs = [session.run({"x": np.full(100, 0.5)}) for _ in range(3)]
    assert all(np.array_equal(heads, np.nonzero(coins)) for coins, heads in runs)
    assert not np.array_equal(runs[0][0], runs[1][0])


def test_a_feed_that_decides_one_fetchs_shape_plans_no_other_again(tmp_path):
    text = "g (float[?] x) => (int64 places, float y) { places = NonZero (x)  y = Neg (x) }"
    with sp.Session(loaded(model(text), tmp_path)) as session:
        plans = []
        for x in np.float32([[0, 1], [1, 1]]):
            np.testing.assert_array_equal(session.run({"x": x}, ["places"])[0], np.nonzero(x))
            session.run({"x": x}, ["y"])
            plans.append(session.plan)
    assert plans[0] is plans[1]
