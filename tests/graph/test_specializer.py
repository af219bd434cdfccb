"""A Session on feeds whose sizes keep changing."""

import numpy as np
import pytest
from onnx_models import loaded, model

import sparcel as sp
from sparcel.partition.planner import make_plan

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(30, 4)).astype(np.float32)
POOLED = """g (int64[n] ids, float[batch, 4] x, float[4] fixed) => (float[batch, 4] y) {
    rows = Gather (table, ids)
    best = ReduceMax <axes = [0]> (rows)
    y = Mul (x, best)
}"""


def plans_for(session, sizes):
    plans = []
    for count, batch in sizes:
        ids, x = RNG.integers(0, 30, count), RNG.normal(size=(batch, 4)).astype(np.float32)
        np.testing.assert_allclose(session.run({"ids": ids, "x": x, "fixed": x[0]})[0], x * TABLE[ids].max(0), 1e-6)
        plans.append(session.plan)
    return plans


def fed_shapes(plan, name):
    return [node.outputs[0].shape for node in plan.graph.nodes if node.op == "Input" and node.attrs["feed"] == name]


@pytest.fixture
def session(tmp_path):
    graph = loaded(model(POOLED, table=TABLE), tmp_path)
    with sp.Session(graph, devices=sp.Cluster.inline(2), strategy=sp.Strategy(replicas=2)) as session:
        yield session


def test_a_count_of_ids_is_left_open_and_the_batch_is_still_split(session):
    plans = plans_for(session, [(count, 3 if count == 4 else 6) for count in range(1, 20)])
    assert all(plan is plans[-1] for plan in plans[8:])
    assert fed_shapes(plans[-1], "x") == [(3, 4), (3, 4)]


def test_the_batch_is_never_left_open(session):
    plans = plans_for(session, [(size, size) for size in range(2, 28, 2)])
    assert fed_shapes(plans[-1], "x") == [(13, 4), (13, 4)]


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("y = MatMul (a, b)", np.matmul),  # which broadcasts a fixed size of 1, and not an open one
        ("y = Squeeze (b)", lambda a, b: b.squeeze()),
        ("c, d = Split (a) y = Concat <axis = 0> (d, c)", lambda a, b: np.roll(a, len(a) // 2, 0)),
    ],
)
def test_what_needs_a_fixed_size_still_runs(nodes, wanted, tmp_path):
    graph = loaded(
        model(f"g (float[n, 2, 2] a, float[m, 2, 2] b, float[batch] k) => (float y) {{ {nodes} }}"), tmp_path
    )
    with sp.Session(graph, devices=sp.Cluster.inline(1)) as session:
        for sizes in [*((size, size) for size in range(2, 22, 2)), (4, 1)]:
            a, b = (RNG.normal(size=(n, 2, 2)).astype(np.float32) for n in sizes)
            np.testing.assert_allclose(session.run({"a": a, "b": b, "k": [1.0]})[0], wanted(a, b), 1e-4, 1e-5)


def test_a_plan_with_open_sizes_that_was_refused_is_not_tried_at_every_step(session, monkeypatch):
    def plan_if_fixed(graph, *arguments):
        if any(None in value.shape for value in graph.inputs):
            tried.append(graph)
            raise sp.PlacementError("it does not fit")
        return make_plan(graph, *arguments)

    tried = []
    monkeypatch.setattr("sparcel.cluster.programs.make_plan", plan_if_fixed)
    plans_for(session, [(count, 6) for count in range(1, 12)])
    first = len(tried)
    plans_for(session, [(count, 6) for count in range(12, 16)])
    assert len(tried) == first > 0
