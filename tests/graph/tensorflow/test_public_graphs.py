"""Graphs that others made with TensorFlow, against the outputs stored with them."""

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph import evaluate, functionalize


def stored(folder, role):
    """The arrays in `<node>.<role>.csv` files, by node name."""
    arrays = {}
    for path in sorted(folder.rglob(f"*.{role}.csv")):
        shape = [int(size) for size in path.with_suffix(".shape").read_text().split() if size != "0"]  # 0: a scalar
        name = path.relative_to(folder).as_posix().removesuffix(f".{role}.csv")
        arrays[name] = np.array(path.read_text().split(), float).reshape(shape)
    return arrays


@pytest.mark.parametrize("devices", [None, 1, 3])
@pytest.mark.parametrize("file", ["frozen_model.pb", "frozen_graph.pbtxt"])
def test_frozen_graphs_give_tensorflows_outputs(data, file, devices):
    paths = sorted((data / "tensorflow/dl4j").rglob(file))
    assert len(paths) >= 11
    for path in paths:
        graph, feeds, wanted = sp.load(path), stored(path.parent, "placeholder"), stored(path.parent, "prediction")
        if devices is None:
            found = evaluate(graph, feeds, list(wanted))
        else:
            with sp.Session(graph, devices=sp.Cluster.inline(devices)) as session:
                found = session.run(feeds, list(wanted))
        assert wanted
        for x, expected in zip(found, wanted.values(), strict=True):
            assert x.shape == expected.shape, path
            np.testing.assert_allclose(x, expected, 1e-6, 1e-7, err_msg=str(path))


def test_an_imported_graph_can_be_functionalized(data):
    folder = data / "tensorflow/dl4j/simplewhile_nested"
    graph = functionalize(sp.load(folder / "frozen_model.pb"))
    [outer] = [node for node in graph.nodes if node.op == "While"]
    assert [node.op for node in outer.attrs["body"].nodes].count("While") == 1
    assert not {"Switch", "Merge", "Enter", "Exit"} & {node.op for node in graph.nodes}
    found = evaluate(graph, stored(folder, "placeholder"), ["output"])
    np.testing.assert_array_equal(found[0], stored(folder, "prediction")["output"])


def test_word2vec_trains_on_actors(data, actors):
    graph, rng, losses = sp.load(data / "tensorflow/tfnet/word2vec.meta"), np.random.default_rng(0), []
    with sp.Session(graph, devices=actors, strategy=sp.Strategy(replicas=2)) as session:
        for _ in range(150):
            words = rng.integers(0, 20, 128)
            feeds = {"Placeholder": words, "Placeholder_1": (words[:, None] + 1) % 20}
            losses.append(session.run(feeds, ["Mean", "GradientDescent"])[0])
        assert any(node.name.endswith("aggr_concat") for node in session.plan.graph.nodes)
    assert np.mean(losses[-20:]) < 0.8 * np.mean(losses[:20])


def test_xor_trains_on_actors(data, actors):
    graph = sp.load(data / "tensorflow/tfnet/xor.meta")
    features, labels = (value.name for value in graph.inputs)
    feeds = {features: [[1, 0], [1, 1], [0, 0], [0, 1]], labels: [1, 0, 0, 1]}
    with sp.Session(graph, devices=actors, strategy=sp.Strategy(replicas=2)) as session:
        losses = [session.run(feeds, ["loss", "train_op"])[0] for _ in range(300)]
    assert losses[-1] < 0.5 * losses[0]


def test_backward_loops_with_stacks_are_refused_by_name(data):
    graph = sp.load(data / "tensorflow/tfnet/lstm_crf_ner.meta")
    train = next(node.name for node in graph.nodes if node.name.endswith("/Adam") and node.control)
    with pytest.raises(sp.GraphError, match="StackPopV2"):
        evaluate(graph, {}, [train])
