"""Products of which only slices are read, against plain NumPy."""

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph import evaluate
from sparcel.graph.verify import verify

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(12, 5)), RNG.normal(size=(5, 10))

CASES = {  # with the shape of the product that is left
    "columns": (lambda x, w: [(y := x @ w)[:, 2:4], y[1:, 5:8]], (12, 6)),
    "rows, from the end and in strides": (lambda x, w: [(x @ w)[-9:-1:3]], (8, 10)),
    "an axis of both operands": (lambda x, w: [np.einsum("ij,ik->ijk", x, x)[3:5]], (2, 5, 5)),
    "slices that reach both ends": (lambda x, w: [(y := x @ w)[:, :1], y[:, -1:]], (12, 10)),
    "a slice backwards": (lambda x, w: [(x @ w)[:, 6:2:-1]], (12, 10)),
    "an empty slice": (lambda x, w: [(y := x @ w)[:, 6:2], y[:, :3]], (12, 10)),
    "also read whole": (lambda x, w: [(y := x @ w)[:, :3], y.sum()], (12, 10)),
    "also an output": (lambda x, w: [(y := x @ w)[:, :3], y], (12, 10)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_product_shrinks_to_what_is_read(name):
    function, shape = CASES[name]
    verify(graph := sp.plan(sp.trace(function, X, W), 1).graph)
    assert [node.outputs[0].shape for node in graph.nodes if node.op == "Contract"] == [shape]
    for ours, numpys in zip(evaluate(graph, {"x": X, "w": W}), function(X, W), strict=True):
        np.testing.assert_allclose(ours, numpys, strict=True)


@pytest.mark.parametrize("layout", ["mirrored", "single"])
def test_inputs_beside_embeddings_get_no_gradient(layout):
    def loss(p, b):
        return np.mean(np.tanh(np.concatenate([b["numbers"], p["table"][b["ids"]]], 1) @ p["w"]))

    params = {"table": RNG.normal(size=(30, 4)), "w": RNG.normal(size=(9, 3))}
    batch = {"numbers": X, "ids": RNG.integers(30, size=12)}
    options = {"devices": sp.Cluster.inline(2), "strategy": sp.Strategy(2, layouts={"*": layout})}
    with sp.Trainer(loss, params, sp.optim.SGD(1), **options) as trainer:
        trainer.step(batch)
        shapes = {node.outputs[0].shape for node in trainer.plan.graph.nodes if node.op == "Contract"}
        assert (6, 4) in shapes and (6, 9) not in shapes
        for name, gradient in sp.grad(loss)(params, batch).items():
            np.testing.assert_allclose(trainer.params[name], params[name] - np.asarray(gradient))
