"""What whole models bring: initialisers of large tables, statistics, seeds and custom gradients."""

import numpy as np
import pytest
from tensorflow_graphs import filled, loaded, node, placeholder, started_from, variable, whole

import sparcel as sp

FLOAT = {"dtype": "type: DT_FLOAT"}


def stateless(name, op, seed, *shape):
    inputs = f"{name}/shape", f"{name}/key", f"{name}/key:1", f"{name}/algorithm"
    key = node(f"{name}/key", "StatelessRandomGetKeyCounter", seed)
    return whole(f"{name}/shape", *shape) + key + whole(f"{name}/algorithm", 1) + node(name, op, *inputs, **FLOAT)


@pytest.mark.parametrize(
    ("op", "mean", "deviation", "most"),
    [
        ("StatelessRandomUniformV2", 0.5, 12**-0.5, 1),
        ("StatelessRandomNormalV2", 0, 1, 6),
        ("StatelessTruncatedNormalV2", 0, 0.8796, 2),
        ("TruncatedNormal", 0, 0.8796, 2),
    ],
)
def test_a_table_too_large_to_compute_has_its_distribution(op, mean, deviation, most, tmp_path):
    shape = 10**9, 64
    drawn = whole("seed", 1, 2) + stateless("drawn", op, "seed", *shape)
    if op == "TruncatedNormal":
        drawn = whole("shape", *shape) + node("drawn", op, "shape", **FLOAT)
    scaled = filled("scale", 0.5) + node("scaled", "Mul", "drawn", "scale")
    loaded(tmp_path, drawn, scaled, started_from("table", "scaled", *shape)).save(tmp_path / "saved")
    table = sp.as_function(sp.load(tmp_path / "saved"), ["table"])[1]["table"]
    rows = table[np.arange(0, 10**9, 10**6)] * 2
    np.testing.assert_allclose([rows.mean(), rows.std()], [mean, deviation], atol=0.01)
    assert abs(rows).max() < most and np.array_equal(table[np.array([5 * 10**6])] * 2, rows[5:6])


def test_a_large_variable_may_be_filled_with_one_draw(tmp_path):
    drawn = whole("seed", 1, 2) + stateless("drawn", "StatelessRandomNormalV2", "seed")
    full = whole("shape", 10**9, 1) + node("full", "Fill", "shape", "drawn")
    _, params = sp.as_function(loaded(tmp_path, drawn, full, started_from("table", "full", 10**9, 1)), ["table"])
    assert params["table"][np.array([7])] == sp.as_function(sp.load(tmp_path / "graph"), ["drawn"])[0]({}, {})


@pytest.mark.parametrize("op", ["StatelessTruncatedNormalV2", "StatelessRandomNormalV2"])
def test_a_checkpoint_may_lack_only_an_optional_variable(op, tmp_path, caplog):
    counter = variable("n", 1) + node("train", "AssignAdd", "n", "n/first")
    with sp.Session(loaded(tmp_path, counter)) as session:
        session.run({}, ["train"])
        session.save(tmp_path / "saved")
    head = whole("seed", 1, 2) + stateless("drawn", op, "seed", 3) + started_from("head", "drawn", 3)
    with sp.Session(loaded(tmp_path, counter, head)) as session:
        _, first = session.run({}, ["train", "head"])
        session.run({}, ["train"])
        if "Truncated" in op:
            session.restore(tmp_path / "saved")
            np.testing.assert_equal(session.run({}, ["n", "head"]), [2, first])
            assert "lacks ['head']" in caplog.text
        else:
            with pytest.raises(sp.FormatError, match="it lacks 'head'"):
                session.restore(tmp_path / "saved")


def test_a_draw_that_decides_a_shape_stays_fixed(tmp_path, caplog):
    seed = whole("first", 2, 3) + started_from("seed_generator_state", "first", 2, dtype="DT_INT32")
    fn, _ = sp.as_function(loaded(tmp_path, seed, filled("x", 1, 6), node("y", "Reshape", "x", "seed_generator_state")))
    with sp.Job(lambda state, _: (state, fn({}, {})[0]), 0.0) as job:
        assert job.step(np.zeros(2)).shape == (2, 3) and "draw the same at every step" in caplog.text


def test_statistics_take_no_gradient(tmp_path):
    weights = variable("norm/gamma", 2, 3), variable("norm/moving_variance", 4, 3)
    fn, params = sp.as_function(loaded(tmp_path, *weights, node("y", "Mul", "norm/gamma", "norm/moving_variance")))
    with sp.Trainer(lambda p, _: fn(p, {})[0].sum(), params, sp.optim.SGD(0.25)) as trainer:
        trainer.step(np.zeros(1))
        assert {name: x[[0]].item() for name, x in trainer.params.items()} == {
            "norm/gamma": 1,
            "norm/moving_variance": 4,
        }


def test_a_layers_seed_moves_on_with_the_steps(tmp_path):
    seed = whole("first", 1, 2) + started_from("dropout/seed_generator_state", "first", 2, dtype="DT_INT32")
    fn, _ = sp.as_function(
        loaded(tmp_path, seed, stateless("y", "StatelessRandomUniformV2", "dropout/seed_generator_state", 8))
    )
    runs = []
    for devices in (1, 2):
        with sp.Job(lambda state, _: (state, fn({}, {})[0]), 0.0, devices=sp.Cluster.inline(devices)) as job:
            runs.append([job.step(np.zeros(2)).tolist() for _ in range(2)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


@pytest.mark.parametrize(("output", "warns"), [("rounded", True), ("negated", False)])
def test_a_custom_gradient_is_pointed_out(output, warns, tmp_path, caplog):
    nodes = node("negated", "Neg", "w"), node("rounded", "Round", "negated", _gradient_op_type='s: "Identity"')
    sp.as_function(loaded(tmp_path, variable("w", 1, 3), *nodes), [output])
    assert ("custom gradient of 'rounded'" in caplog.text) == warns


def test_a_feed_may_name_its_port(tmp_path):
    graph = loaded(tmp_path, filled("one", 1), node("keep", "PlaceholderWithDefault", "one", **FLOAT))
    assert sp.as_function(graph)[0]({}, {"keep:0": 0.5}) == [0.5]
    assert sp.scale(loaded(tmp_path, placeholder("x"), node("y", "Neg", "x")), {"x:0": np.arange(4)}, measure=0).rows
    with sp.Session(graph) as session:
        assert session.run({"keep:0": 0.5}) == [0.5]
        with pytest.raises(sp.StepError, match="no input named 'keep:0'"):
            session.run({"keep:0": 0.5, "keep": 0.25})


def test_a_placeholder_that_freezing_left_over_is_no_output(tmp_path):
    graph = loaded(tmp_path, placeholder("x"), node("y", "Neg", "x"), placeholder("unused", "DT_VARIANT"))
    assert [value.name for value in graph.outputs] == ["y"]


def test_a_frozen_graph_has_nothing_to_train(tmp_path, caplog):
    fn, params = sp.as_function(loaded(tmp_path, filled("w", 1), node("y", "Neg", "w")))
    sp.Trainer(lambda p, batch: fn(p, batch)[0], params, sp.optim.SGD(1)).close()
    assert "nothing will be trained" in caplog.text


@pytest.mark.parametrize("name", ["", "saved_model.pb"])
def test_a_saved_model_is_called_one(name, tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12\x00")
    with pytest.raises(sp.FormatError, match="SavedModel"):
        sp.load(tmp_path / name)
