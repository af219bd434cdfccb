"""Training graphs that TensorFlow wrote, against its own variables after 20 steps; see make_training.py."""

from pathlib import Path

import numpy as np
import pytest
from allocations import allocations
from tensorflow_graphs import filled, loaded, node, placeholder, variable

import sparcel as sp

STORED = np.load(Path(__file__).with_name("training.npz"))
MODELS = [key.removesuffix("/meta") for key in STORED if key.endswith("/meta")]
MAIN = ("adagrad", "momentum", "ftrl", "guarded", "phased")


def stored(model, folder):
    (folder / "model").write_bytes(STORED[f"{model}/meta"].tobytes())
    return sp.load(folder / "model")


@pytest.mark.parametrize(
    ("model", "devices"), [(m, n) for m in MODELS for n in ((1, 2, 3) if m[:-3] in MAIN else (2,))]
)
def test_variables_equal_tensorflows(model, devices, tmp_path):
    wanted = {key.partition("/")[2]: STORED[key] for key in STORED if key.startswith(f"{model}/")}
    del wanted["meta"]
    strategy = sp.Strategy(replicas=devices)
    with sp.Session(stored(model, tmp_path), devices=sp.Cluster.inline(devices), strategy=strategy) as session:
        for ids, targets in zip(STORED["ids"], STORED["targets"], strict=True):
            session.run({"ids": ids, "targets": targets}, ["train"])
        found = session.run({}, list(wanted))
    for (name, expected), x in zip(wanted.items(), found, strict=True):
        assert x.dtype == expected.dtype
        np.testing.assert_allclose(x, expected, 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize("model", ["zeros_v2", "partly_frozen_v2"])
def test_sparcels_own_gradient_is_tensorflows(model, tmp_path):
    stored(model, tmp_path).save(tmp_path / "graph")
    fn, params = sp.as_function(sp.load(tmp_path / "graph"), ["loss"])
    with sp.Trainer(lambda p, b: fn(p, b)[0], params, sp.optim.SGD(0.05), devices=sp.Cluster.inline(2)) as trainer:
        for ids, targets in zip(STORED["ids"], STORED["targets"], strict=True):
            trainer.step({"ids": ids, "targets": targets})
        for name in params:
            np.testing.assert_allclose(trainer.params[name], STORED[f"{model}/{name}"], 1e-4, 1e-5, err_msg=name)


def test_a_checkpoint_beside_the_graph_is_said_to_be_unread(tmp_path, caplog):
    stored("sgd_v1", tmp_path)
    assert not caplog.text
    (tmp_path / "model.index").touch()
    stored("sgd_v1", tmp_path)
    assert "checkpoints are not read" in caplog.text


@pytest.mark.parametrize("model", ["sgd_v1", "adagrad_v1", "ftrl_v2"])
def test_sparse_updates_get_their_concat_nodes(model, tmp_path):
    with sp.Session(stored(model, tmp_path), devices=sp.Cluster.inline(2), strategy=sp.Strategy(replicas=2)) as session:
        session.run({"ids": STORED["ids"][0], "targets": STORED["targets"][0]}, ["train"])
        graph = session.plan.graph
    updates = [node for node in graph.nodes if node.op == "SparseApply"]
    assert updates
    for update in updates:
        for suffix in ("aggr_concat", "aggr_concat2"):
            assert len(graph[f"{update.name}/{suffix}"].inputs) == 2


def test_the_slots_of_a_sparse_adam_are_not_copied_to_add_rows_to_them(tmp_path):
    with sp.Session(stored("adam_v1", tmp_path)) as session:
        session.run({"ids": STORED["ids"][0], "targets": STORED["targets"][0]}, ["train"])
        ops = [node.op for node in session.plan.graph.nodes if "ScatterAdd" in node.name]
    assert ops.count("Scatter") >= 2
    assert "SparseApply" not in ops


def test_a_scattered_product_does_not_overflow_where_each_write_would_not(tmp_path):
    nodes = [variable("table", 2.0**-100, 2), placeholder("ids"), filled("large", 2.0**70)]
    with sp.Session(loaded(tmp_path, *nodes, node("train", "ScatterMul", "table", "ids", "large"))) as session:
        assert session.run({"ids": [1, 1]}, ["train"])[0].tolist() == [2.0**-100, 2.0**40]


def test_a_slot_that_decays_ends_at_zero_as_tensorflows_does(tmp_path):
    nodes = [variable("w", 0, 4096), variable("speed", 2.0**-124, 4096), filled("g", 0, 4096), filled("half", 0.5)]
    train, speeds = node("train", "ApplyMomentum", "w", "speed", "half", "g", "half"), []
    with sp.Session(loaded(tmp_path, *nodes, train)) as session:
        for _ in range(3):
            session.run({}, ["train"])
            speeds.append(session.run({}, ["speed"])[0].max())
    assert speeds == [2.0**-125, 2.0**-126, 0]


@pytest.mark.parametrize(
    ("op", "ids", "new", "write"),
    [
        ("ScatterNdUpdate", [[7], [9], [7]], np.arange(24).reshape(3, 8), np.ndarray.__setitem__),
        ("ScatterUpdate", [7, 9, 7], 5, np.ndarray.__setitem__),
        ("ScatterMul", [7, 9, 7], np.arange(24).reshape(3, 8), np.multiply.at),
        ("ScatterDiv", [7, 9, 7], 2, np.divide.at),
        ("ScatterMax", [7, 9, 7], np.arange(24).reshape(3, 8), np.maximum.at),
        ("ScatterMin", [7, 9, 7], -np.arange(24).reshape(3, 8), np.minimum.at),
    ],
)
def test_writing_a_few_rows_does_not_copy_a_table(op, ids, new, write, tmp_path):
    nodes = [variable("table", 1, 1 << 16, 8), placeholder("ids"), placeholder("new", "DT_FLOAT")]
    feeds, wanted = {"ids": ids, "new": np.float32(new)}, np.ones((1 << 16, 8), np.float32)
    for _ in range(2):
        write(wanted, np.ravel(ids), new)
    train = node("write", op, "table", "ids", "new") + node("train", "NoOp", "^write")
    with sp.Session(loaded(tmp_path, *nodes, train)) as session:
        session.run(feeds, ["train"])
        with allocations() as found:
            session.run(feeds, ["train"])
        np.testing.assert_array_equal(session.run({}, ["table"])[0], wanted)
    assert found.peak < wanted.nbytes / 8
