"""Small graphs whose sizes come from the ids that are fed, against NumPy."""

import numpy as np
import pytest
from tensorflow_graphs import loaded, node, placeholder, variable

import sparcel as sp
from sparcel.partition.sizes import Sizes

RNG = np.random.default_rng(0)


@pytest.fixture
def segments(tmp_path):
    nodes = placeholder("x", "DT_FLOAT"), placeholder("ids"), node("sums", "SegmentSum", "x", "ids")
    with sp.Session(loaded(tmp_path, *nodes, node("count", "Size", "sums"))) as session:
        yield session


def test_a_number_of_segments_is_fixed_until_it_changes(segments):
    def run(*ids):
        (sums,) = segments.run({"x": [1.0, 2, 4], "ids": ids}, ["sums"])
        assert sums.tolist() == np.bincount(ids, [1, 2, 4]).tolist()
        return segments.plan

    assert run(0, 0, 2).graph.outputs[0].shape == (3,)
    with pytest.raises(sp.StepError):
        segments.run({"x": [1.0, 2, 4], "ids": [0, 0, 2**60]}, ["sums"])
    assert run(1, 2, 2).graph.outputs[0].shape == (3,)
    run(0, 0, 1)
    assert run(0, 1, 5) is run(0, 0, 0)


def test_a_guess_is_checked_even_if_only_the_shape_is_used(segments):
    assert [segments.run({"x": [1.0, 2], "ids": [0, last]}, ["count"])[0] for last in (4, 2, 6)] == [5, 3, 7]


@pytest.mark.parametrize(
    "x",
    [np.array([3, -1, -(2**63), 3, 2**63 - 1, -1, -(2**63), 0]), np.float32([2, np.nan, -0.0, 2, np.nan, 0, -np.inf])],
)
def test_distinct_values_of_any_kind(tmp_path, x):
    firsts = [k if value != value else x.tolist().index(value) for k, value in enumerate(x.tolist())]
    kept, places = np.unique(firsts, return_inverse=True)
    fed = placeholder("x", "DT_FLOAT" if x.dtype.kind == "f" else "DT_INT64")
    with sp.Session(loaded(tmp_path, fed, node("y", "Unique", "x"))) as session:
        np.testing.assert_equal(session.run({"x": x}, ["y:0", "y:1"]), [x[kept], places])


def test_feeds_that_had_one_size_may_part(tmp_path):
    fed = placeholder("a", "DT_FLOAT"), placeholder("b", "DT_FLOAT"), placeholder("offsets")
    with sp.Session(loaded(tmp_path, *fed, node("y", "Mul", "a", "b"))) as session:
        plans = []
        for count, others in (40, 40), (50, 50), (60, 1), (70, 70):
            a, b, offsets = RNG.random(count), RNG.random(others), np.append(np.arange(20), count)
            np.testing.assert_allclose(session.run({"a": a, "b": b, "offsets": offsets}, ["y"])[0], a * b, 1e-6)
            plans.append(session.plan)
    assert [*map(plans.index, plans)] == [0, 0, 2, 2]


def test_each_tables_entries_are_worked_on_beside_it_and_the_rest_is_split(tmp_path):
    nodes, batch, width = [placeholder("scale", "DT_FLOAT")], 2048, 32
    for k in range(4):
        nodes += variable(f"t{k}", 1, 100_000, width), *map(placeholder, (f"ids{k}", f"examples{k}", f"offsets{k}"))
        nodes += (
            node(f"mean{k}", "SparseSegmentMean", f"t{k}", f"ids{k}", f"examples{k}"),
            node(f"y{k}", "Mul", f"mean{k}", "scale"),
        )
    with sp.Session(
        loaded(tmp_path, *nodes), devices=sp.Cluster.inline(2), strategy=sp.Strategy(replicas=2)
    ) as session:
        feeds = {"scale": RNG.random((batch, 1), np.float32)}
        for k, lengths in enumerate(RNG.integers(1, 20, (4, batch))):
            examples, offsets = np.repeat(np.arange(batch), lengths), np.append(0, np.cumsum(lengths))
            feeds |= {f"ids{k}": RNG.integers(0, 99, offsets[-1]), f"examples{k}": examples, f"offsets{k}": offsets}
        found, plan = session.run(feeds, [f"y{k}" for k in range(4)]), session.plan
    np.testing.assert_allclose(found, np.broadcast_to(feeds["scale"], (4, batch, width)), 1e-6)
    for graph in plan.subgraphs.values():
        tables = {node.name[1:] for node in graph.nodes if node.op == "Variable"}
        assert len(tables) == 2
        assert {node.name[4] for node in graph.nodes if node.op == "Scatter"} == tables
        assert {node.outputs[0].shape for node in graph.nodes if node.op == "Mul"} == {(batch // 2, width)}


def test_the_planner_expects_a_row_for_each_id_and_each_segment(tmp_path):
    count = node("count", "Size", "labels", out_type="type: DT_INT64")
    nodes = variable("t", 1, 5, 3), *map(placeholder, ("ids", "labels", "offsets", "others")), count
    with sp.Session(
        loaded(tmp_path, *nodes, node("y", "SparseSegmentSumWithNumSegments", "t", "ids", "ids", "count"))
    ) as session:
        offsets, others = np.append(np.arange(20), 300), np.append(np.arange(20), 70)
        session.run({"ids": np.arange(300) % 5, "labels": np.arange(70), "offsets": offsets, "others": others}, ["y"])
        graph = session.plan.graph
    assert graph.outputs[0].shape == (None, 3)
    assert Sizes([graph]).shape(graph.outputs[0]) == (70, 3)


@pytest.mark.parametrize(("how", "reduce"), [("Max", np.max), ("Min", np.min)])
def test_one_plan_takes_the_extremes_of_any_number_of_rows(tmp_path, how, reduce):
    fed = placeholder("x", "DT_FLOAT"), placeholder("ids"), placeholder("offsets")
    with sp.Session(loaded(tmp_path, *fed, node("y", f"Segment{how}", "x", "ids"))) as session:
        plans = set()
        for more in range(30, 33):
            offsets = np.append(np.arange(0, 40, 2), 40 + more)
            x, ids = RNG.random((offsets[-1], 3), np.float32), np.repeat(np.arange(20), np.diff(offsets))
            (found,) = session.run({"x": x, "ids": ids, "offsets": offsets}, ["y"])
            np.testing.assert_array_equal(found, [reduce(run, 0) for run in np.split(x, offsets[1:-1])])
            plans.add(id(session.plan))
    assert len(plans) == 1
