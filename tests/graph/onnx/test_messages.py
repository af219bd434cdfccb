"""The scatters that PyTorch writes for a graph's messages, against plain NumPy."""

import numpy as np
import pytest
from onnx_models import loaded, model
from plans import on

import sparcel as sp

RNG = np.random.default_rng(0)
STATES, MESSAGES = RNG.normal(size=(6, 4)), RNG.normal(size=(20, 4))
COMBINE = {"add": np.add, "max": np.maximum, "min": np.minimum, "mul": np.multiply}


def scatter(folder, reduction):
    text = f"""g (double[n, d] states, int64[?, ?] targets, double[e, d] messages) => (double[n, d] y) {{
        shape = Shape (messages)
        places = Expand (targets, shape)
        y = ScatterElements <reduction = "{reduction}"> (states, places, messages)
    }}"""
    return loaded(model(text, 18), folder)


@pytest.mark.parametrize("reduction", COMBINE)
@pytest.mark.parametrize("shape", [(20, 1), (1, 4), (1, 1), (20, 4)])
def test_however_the_targets_are_expanded(tmp_path, reduction, shape):
    targets, wanted = RNG.integers(-6, 6, shape), STATES.copy()
    COMBINE[reduction].at(wanted, (targets, np.arange(4)[None].repeat(20, 0)), MESSAGES)
    feeds = {"states": STATES, "targets": targets, "messages": MESSAGES}
    with sp.Session(scatter(tmp_path, reduction), **on((2, "rows", 1))) as session:
        np.testing.assert_allclose(session.run(feeds)[0], wanted)
        with pytest.raises(sp.StepError, match="out of range"):
            session.run({**feeds, "targets": np.full(shape, 6)})


@pytest.mark.parametrize(("reduction", "op"), [("add", "Scatter"), ("max", "ScatterMax")])
def test_whole_rows_are_scattered(tmp_path, reduction, op):
    with sp.Session(scatter(tmp_path, reduction)) as session:
        session.run({"states": STATES, "targets": np.zeros((20, 1), int), "messages": MESSAGES})
        assert [node.inputs[1].shape for node in session.plan.graph.nodes if node.op == op] == [(20,)]


def test_the_largest_message_gets_the_gradient(tmp_path):
    fn, params = sp.as_function(scatter(tmp_path, "max"))
    feeds = {"states": STATES, "targets": RNG.integers(0, 6, (20, 1))}
    (largest,) = fn(params, {**feeds, "messages": MESSAGES})
    gradient = sp.grad(lambda x: fn(params, {**feeds, "messages": x})[0].sum())(MESSAGES)
    np.testing.assert_array_equal(gradient, largest[feeds["targets"][:, 0]] == MESSAGES)
