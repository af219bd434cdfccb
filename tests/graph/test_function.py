import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_cases import CASES
from onnx_models import encoder, loaded, model, tokens

import sparcel as sp
from sparcel.graph import evaluate


def slope(f, params, name, direction, step=1e-2):
    ahead, behind = (f(params | {name: params[name] + np.float32(h) * direction}) for h in (step, -step))
    return (ahead - behind) / (2 * step)


def test_an_imported_tables_gradient_is_sparse_and_right(tmp_path):
    fn, params = sp.as_function(loaded(encoder(), tmp_path))
    feeds, rng = tokens(2, 3), np.random.default_rng(0)
    np.testing.assert_allclose(fn(params, feeds), ReferenceEvaluator(encoder()).run(None, feeds), atol=1e-4)

    def loss(p):
        return np.sin(fn(p, feeds)[0]).sum()

    gradient = sp.grad(loss)(params)
    assert isinstance(gradient["words"], sp.SparseRows)
    np.testing.assert_array_equal(gradient["words"].indices, np.unique(feeds["input_ids"]))
    for name, weight in params.items():
        direction = rng.standard_normal(weight.shape, np.float32)
        assert np.vdot(np.asarray(gradient[name]), direction) == pytest.approx(
            slope(loss, params, name, direction, 1e-3), rel=0.02
        )


@pytest.mark.parametrize("name", ["conv_groups", "conv_wide", "conv_transpose", "LSTM_11", "GRU_4", "attention_causal"])
def test_a_layers_gradient_matches_finite_differences(name, tmp_path):
    proto, feeds = CASES[name]
    fn, params = sp.as_function(loaded(proto, tmp_path))

    def loss(p):
        return np.sin(fn(p, feeds)[0]).sum()

    direction = np.random.default_rng(0).standard_normal(params["w"].shape, np.float32)
    found = np.vdot(np.asarray(sp.grad(loss)(params)["w"]), direction)
    assert found == pytest.approx(slope(loss, params, "w", direction, 1e-3), rel=0.02, abs=0.01)


@pytest.mark.parametrize(
    ("nodes", "masked"),
    [
        ("kept = Mul (w, x) y = ReduceL2 <axes = [1]> (kept)", 0),
        ("kept = Mul (w, x) y = Sqrt (kept)", 0),
        ("kept = Mul (w, x) third = Constant <value_float = 0.3> () y = Pow (kept, third)", 0),
        ("kept = Add (w, x) p = Softmax (kept) bad = IsNaN (p) y = Where (bad, x, p)", -np.inf),
    ],
)
def test_a_masked_row_has_no_gradient(nodes, masked, tmp_path):
    proto = model(f"g (float[2, 2] x) => (float[2, ?] y) {{ {nodes} }}", w=np.float32([[1, 2], [3, 5]]))
    fn, params = sp.as_function(loaded(proto, tmp_path))
    feeds = {"x": np.float32([[1, 1], [masked, masked]])}
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(fn(params, feeds), ReferenceEvaluator(proto).run(None, feeds), 1e-6)
    gradient = sp.grad(lambda p: fn(p, feeds)[0][:, 0].sum())(params)["w"]
    assert abs(gradient[0, 0]) > 0 and np.all(gradient[1] == 0)


def test_a_long_float16_softmax_has_its_whole_gradient(tmp_path):
    proto = model("g (float16[4096] x) => (float16[4096] y) { y = Softmax (x) }")
    fn, params = sp.as_function(loaded(proto, tmp_path))
    weights = np.tile([0.04, 0.06], 2048)
    gradient = sp.grad(lambda x: (fn(params, {"x": x})[0] * weights).sum())(np.zeros(4096, np.float16))
    np.testing.assert_allclose(gradient, (weights - weights.mean()) / 4096, 0.05)


def test_params_are_the_weights_that_the_outputs_need(tmp_path):
    assert list(sp.as_function(loaded(encoder(), tmp_path), ["x"])[1]) == ["words", "places"]
    assert list(sp.as_function(loaded(CASES["batch_norm_9"][0], tmp_path))[1]) == ["s", "b"]


def test_a_traced_graph_becomes_a_function_again():
    def original(table, ids):
        rows = table[ids] * sp.random.uniform(ids.shape)[:, None]
        return sp.cond(ids.sum() > 2, lambda: rows.sum(), lambda: -rows.sum())

    graph, feeds = sp.trace(original, sp.init.normal((5, 2)), np.arange(2)), {"ids": np.array([1, 3])}
    fn, params = sp.as_function(graph)
    params = {name: np.asarray(value) for name, value in params.items()}
    np.testing.assert_allclose(fn(params, feeds), evaluate(graph, feeds))
    value, gradients = sp.value_and_grad(lambda p: fn(p, feeds)[0])(params)
    np.testing.assert_array_equal(gradients["table"].indices, [1, 3])
    assert np.vdot(np.asarray(gradients["table"]), params["table"]) == pytest.approx(value, abs=1e-5)


def test_bad_feeds(tmp_path):
    fn, params = sp.as_function(loaded(encoder(), tmp_path))
    with pytest.raises(sp.TraceError, match="holds 'attention_mask'"):
        sp.trace(fn, params, {"input_ids": tokens()["input_ids"]})
    with pytest.raises(sp.TraceError, match=r"'input_ids' has the type int64\[\?, \?\], but the feeds hold float64"):
        sp.trace(fn, params, tokens() | {"input_ids": np.ones((6, 5))})
    fn, params = sp.as_function(loaded(model("g (float[?] x) => (int64 y) { y = NonZero (x) }"), tmp_path))
    with pytest.raises(sp.GraphError, match=r"NonZero node 'y'.*depends on the values"):
        sp.trace(fn, params, {"x": np.ones(3, np.float32)})


def test_the_example_learns_the_same_on_any_devices(tmp_path, actors):
    fine_tune = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))["fine_tune"]
    data = tokens(48, 4, rows=6)
    data |= {"topic": data["input_ids"][:, 0] % 3}
    graph = loaded(encoder(), tmp_path)
    (alone, _), (shared, _) = (fine_tune(graph, data, data, devices, 10) for devices in (sp.Cluster.inline(1), actors))
    np.testing.assert_allclose(alone, shared, rtol=1e-4)
    assert alone[-2:].mean() < 0.95 * alone[0]
