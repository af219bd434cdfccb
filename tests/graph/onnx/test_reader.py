import os
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_models import encoder, loaded, model, tokens

import sparcel as sp
from sparcel.graph import evaluate
from sparcel.graph.onnx import reader

X = np.float32([[1, -2], [3, 4]])


def test_one_graph_serves_every_batch_and_sequence_size(tmp_path):
    graph = loaded(encoder(), tmp_path)
    assert [(value.name, value.shape) for value in graph.outputs] == [("hidden", (None, None, None))]
    with sp.Session(graph, devices=sp.Cluster.inline(3), strategy=sp.Strategy(replicas=3)) as session:
        for feeds in (tokens(6, 5), tokens(1, 9), tokens(4, 4), tokens(6, 5)):
            expected = ReferenceEvaluator(encoder()).run(["hidden", "k"], feeds)
            for output, wanted in zip(session.run(feeds, ["hidden", "k"]), expected, strict=True):
                np.testing.assert_allclose(output, wanted, atol=1e-4)
        joins = [node for node in session.plan.graph.nodes if node.op == "Concat"]
        assert len(joins) == 2  # one for each output, so nothing fell back


def test_an_empty_batch_keeps_the_size_that_a_reshape_leaves_open(tmp_path):
    text = "g (float[batch, 2, 3] x) => (float[batch, 6] y) { y = Reshape (x, shape) }"
    with sp.Session(loaded(model(text, shape=[0, -1]), tmp_path)) as session:
        assert [session.run({"x": np.ones((n, 2, 3), np.float32)})[0].shape for n in (0, 4)] == [(0, 6), (4, 6)]


def test_a_model_runs_on_actors(tmp_path, actors):
    with sp.Session(loaded(encoder(), tmp_path), devices=actors, strategy=sp.Strategy(replicas=2)) as session:
        np.testing.assert_allclose(session.run(tokens()), ReferenceEvaluator(encoder()).run(None, tokens()), atol=1e-4)


def test_planning_needs_the_open_sizes(tmp_path):
    with pytest.raises(sp.GraphError, match=r"shapes=.*'input_ids' is int64\[\?, \?\]"):
        sp.plan(loaded(encoder(), tmp_path), 2)
    graph = loaded(encoder(), tmp_path, {"input_ids": (6, 5), "attention_mask": [6, 5]})
    assert sp.plan(graph, 2).graph.outputs[0].shape == (6, 5, 8)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"ids": (1, 2)}, "the inputs are"),
        ({"input_ids": (6,)}, "cannot take the shape"),
        ({"input_ids": (6, -1)}, "cannot take the shape"),
        ({"input_ids": 6}, "a sequence of sizes"),
    ],
)
def test_bad_shapes(shapes, message, tmp_path):
    with pytest.raises(sp.GraphError, match=message):
        loaded(encoder(), tmp_path, shapes)


def test_an_imported_graph_can_be_saved(tmp_path):
    graph = loaded(encoder(), tmp_path)
    graph.save(tmp_path / "saved")
    np.testing.assert_array_equal(evaluate(sp.load(tmp_path / "saved"), tokens()), evaluate(graph, tokens()))


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    text = """g (float[2, 2] x, bool c) => (float y) {
        a = Det (x)
        b = Cast <to = 16> (a)
        d = Relu <strength = 2> (b)
        y = If (c) <then_branch = t () => (float e) { e = local.Magic (d) }, else_branch = f () => (float d) {}>
    }"""
    with pytest.raises(
        sp.FormatError, match=r"support: Det, Relu .*'strength'.*, local.Magic, the element type bfloat16"
    ):
        loaded(model(text), tmp_path)


def test_a_node_that_cannot_run_is_named(tmp_path):
    graph = loaded(model("g (float[?, ?] x) => (float y) { y = MatMul (x, w) }", w=X), tmp_path)
    with pytest.raises(sp.GraphError, match=r"cannot be multiplied.*MatMul node 'y'"):
        evaluate(graph, {"x": np.ones((2, 3))})
    with pytest.raises(sp.StepError, match=r"input 'x'.*was not fed"):
        evaluate(graph, {})
    with pytest.raises(sp.StepError, match=r"index 50 is out of range.*Gather node 'vectors'"):
        evaluate(loaded(encoder(), tmp_path), tokens() | {"input_ids": np.full((6, 5), 50)})


def test_nodes_out_of_order_and_a_graph_of_no_nodes(tmp_path):
    graph = loaded(model("g (float[?, 2] x) => (float y) { y = Neg (a)  a = Relu (x) }"), tmp_path)
    np.testing.assert_array_equal(evaluate(graph, {"x": X})[0], -np.maximum(X, 0))
    with sp.Session(
        loaded(model("g (float[?, ?] x) => (float x) {}"), tmp_path), devices=sp.Cluster.inline(2)
    ) as session:
        np.testing.assert_array_equal(session.run({"x": X})[0], X)


def test_the_models_own_functions(tmp_path):
    text = """g (float[2, 2] x) => (float y) { a = local.Leaky <slope = 0.5> (x)  y = local.Twice (a) }
        <domain: "local", opset_import: ["": 17]>
        Leaky <slope: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Twice (x) => (y) { a = local.Leaky (x)  y = Add (a, a) }"""
    np.testing.assert_array_equal(evaluate(loaded(model(text), tmp_path), {"x": X})[0], [[2, -0.5], [6, 8]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float x) => (float y) { y = Neg (z) }", "'z' is used and never defined"),
        ("g (float x) => (float y) { y = Neg (x)  y = Abs (x) }", "'y' is defined twice"),
        ("g (float x) => (float y) { y = Neg (z)  z = Abs (y) }", "cycle"),
        (
            'g (float x) => (float y) { y = local.F (x) } <domain: "local"> F (x) => (y) { y = local.F (x) }',
            "nested more than",
        ),
    ],
)
def test_malformed_models(text, message, tmp_path):
    with pytest.raises(sp.FormatError, match=message):
        loaded(model(text), tmp_path)


def test_functions_that_multiply_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_NODES", 1000)
    calls = [
        f'<domain: "local"> F{k} (x) => (y) {{ a = local.F{k + 1} (x)  y = local.F{k + 1} (a) }}' for k in range(15)
    ]
    with pytest.raises(sp.FormatError, match="more than 1000 nodes"):
        loaded(model("g (float x) => (float y) { y = local.F0 (x) }" + " ".join(calls)), tmp_path)


def external(folder, **entries):
    """A model whose weight lies in another file."""
    proto = model("g (float[2, 2] x) => (float y) { y = Add (x, w) }", w=X)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def test_external_data_also_through_a_download_caches_links(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    path = external(tmp_path / "blobs")
    for name in ("model.onnx", "weights"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    for file in (path, tmp_path / "snapshot" / "model.onnx"):
        np.testing.assert_array_equal(evaluate(sp.load(file), {"x": X})[0], 2 * X)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../other"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "gone"}, "'gone' is missing"),
        ({"location": "pipe"}, "'pipe' is missing"),
        ({"offset": "8"}, "does not hold the 16 bytes"),
        ({"length": str(2**60)}, "does not hold the 16 bytes"),
    ],
)
def test_bad_external_data(entries, message, tmp_path):
    (tmp_path / "other").write_bytes(X.tobytes())
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "link").symlink_to(tmp_path / "other")
    os.mkfifo(tmp_path / "in" / "pipe")
    with pytest.raises(sp.FormatError, match=message):
        sp.load(external(tmp_path / "in", **entries))


def test_a_tensor_that_claims_to_be_huge(tmp_path):
    proto = model("g (float x) => (float y) { y = Add (x, w) }")
    proto.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.FLOAT, [1], [1]))
    proto.graph.initializer[0].dims[:] = [2**32, 2**32]
    with pytest.raises(sp.FormatError, match="not a valid ONNX model"):
        loaded(proto, tmp_path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sparcel.graph.onnx", None)
    with pytest.raises(sp.FormatError, match=r"pip install 'sparcel\[onnx\]'"):
        loaded(encoder(), tmp_path)


@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04", b"\x80\x04K\x01.", b"\x08", b"hello"])
def test_files_that_hold_no_graph(content, tmp_path):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(sp.FormatError, match="file'"):
        sp.load(tmp_path / "file")
