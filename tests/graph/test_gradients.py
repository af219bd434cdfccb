import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plans import every_plan, on

import sparcel as sp
from sparcel.graph import add_gradients, evaluate

X, W = np.array([1.0, 2.0, 3.0, 4.0]), np.array([0.5, -1.0])
FEEDS = {"x": X, "w": W}


def two_outputs():
    return sp.trace(lambda x, w: (x * x, x.sum() * w), X, W)


def named(*names):
    """A graph of x squared, with more inputs of these names."""
    inputs = {"x": X} | dict.fromkeys(names, X)
    graph = sp.trace(lambda given: sum(given.values()) ** 2, inputs)
    for name in inputs:  # as an imported graph might name them
        node = graph._by_name.pop(f"given/{name}")
        node.name, graph._by_name[name] = name, node
    return graph, inputs


def test_it_differentiates_the_sum_of_ys_with_seeds():
    graph = two_outputs()
    assert_allclose(evaluate(graph, FEEDS, add_gradients(graph, graph.outputs, ["x"]))[0], 2 * X + W.sum())
    by_x, by_w = evaluate(graph, FEEDS, add_gradients(graph, graph.outputs, graph.inputs, dx=["x", [1, 3]]))
    assert_allclose(by_x, 2 * X * X - 2.5)
    assert_allclose(by_w, [10, 30])


def test_an_x_that_ys_do_not_depend_on_gets_zeros():
    graph = two_outputs()
    assert_array_equal(evaluate(graph, FEEDS, add_gradients(graph, graph.outputs[:1], ["w"]))[0], np.zeros(2))


def test_xs_may_be_inner_values_and_ys_themselves():
    graph = sp.trace(lambda x: (square := x * x, 3 * square + x), X)
    found = evaluate(graph, {"x": X}, add_gradients(graph, graph.outputs[1:], [*graph.outputs, "x"]))
    assert_allclose(found, [np.full(4, 3), np.ones(4), 6 * X + 1])


def test_an_x_stays_apart_from_a_value_that_equals_it():
    graph = sp.trace(lambda x: [a := np.sin(x), b := np.sin(x), c := np.sin(x), a + 2 * b + 4 * c], X)
    a, b, _, y = graph.outputs
    found = evaluate(graph, {"x": X}, add_gradients(graph, [y], [b, a, "x"]))
    assert_allclose(found, [np.full(4, 2), np.ones(4), 7 * np.cos(X)])


def test_what_is_computed_twice_is_differentiated_once():
    def loss(w, x):
        return np.tanh(x @ w * 2).sum() + 3 * np.tanh(x @ w * 2).sum() + np.tanh(sp.stop_gradient(x @ w) * 2).sum()

    x = X.reshape(2, 2) / 10
    backward = [node.op for node in sp.trace(sp.grad(loss), W, x).nodes if node.name.startswith("gradients/")]
    assert backward.count("Contract") == 1
    assert_allclose(sp.grad(loss)(W, x), x.T @ (8 / np.cosh(x @ W * 2) ** 2))


def test_the_gradients_of_two_equal_float16_values_are_added_after_the_cast():
    def loss(x):
        return sum((x.astype(np.float16) * np.float16(200)).astype(np.float32).sum() * 200 for _ in range(2))

    assert_array_equal(sp.grad(loss)(np.ones(2, np.float32)), [80_000, 80_000])


def test_two_dropouts_of_one_value_keep_their_own_masks():
    def loss(x):
        first, second = sp.nn.dropout(x, 0.5), sp.nn.dropout(x, 0.5)
        return (first + 4 * second).sum(), first + 4 * second

    with sp.Job(lambda x, _: (x, sp.grad(loss, has_aux=True)(x)), np.ones(100)) as job:
        gradient, terms = job.step(())
    assert_array_equal(gradient, terms)
    assert {*terms} == {0, 2, 8, 10}


def test_each_call_takes_a_prefix_of_its_own():
    graph = two_outputs()
    for prefix, given in [("gradients/", None), ("gradients_1/", None), ("grad/", "grad"), ("a/b/", "a/b")]:
        before = len(graph.nodes)
        add_gradients(graph, graph.outputs, ["x"], prefix=given)
        assert graph.nodes[before:] and all(node.name.startswith(prefix) for node in graph.nodes[before:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prefix": "gradient"}, "'gradient/x'"),
        ({"prefix": "x"}, "node 'x'"),
        ({"dx": [X, X]}, "2 seeds for 1 ys"),
        ({"dx": [W]}, "shape"),
        ({"xs": ["missing"]}, "no node named 'missing'"),
    ],
)
def test_a_failed_call_leaves_the_graph_unchanged(arguments, message):
    graph, _ = named("gradient/x")
    before = str(graph)
    with pytest.raises(sp.GraphError, match=message):
        add_gradients(graph, **{"ys": graph.outputs, "xs": ["x"], **arguments})
    assert str(graph) == before
    assert add_gradients(graph, graph.outputs, ["x"], prefix="grad")[0].name.startswith("grad/")


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_differentiating_twice_among_names_like_generated_ones(devices):
    lookalikes = ["gradients/Mul_9", "gradients_1", "replica_0/x", "replica_1/x", "replica_0/Add_9", "x/send", "Send_0"]
    graph, feeds = named(*lookalikes, "Add_9", "Square_18")
    first = add_gradients(graph, graph.outputs, ["x"])
    second = add_gradients(graph, first, ["x"])
    assert (first[0].name.split("/")[0], second[0].name.split("/")[0]) == ("gradients_2", "gradients_3")
    feeds = {name: value + k for k, (name, value) in enumerate(feeds.items())}
    with sp.Session(graph, devices=sp.Cluster.inline(devices), strategy=sp.Strategy(devices)) as session:
        assert_allclose(session.run(feeds, [*first, *second]), [2 * sum(feeds.values()), np.full(4, 2)])
        for made in (session.plan.graph, *session.plan.subgraphs.values()):
            assert len({node.name for node in made.nodes}) == len(made.nodes)


def test_grad_on_plain_trees_keeps_their_structure():
    def loss(p, scale, *, shift):
        return scale * (p["a"][0] ** 2).sum() * p["b"] + shift, {"note": "kept", "a": p["a"][0] + 1}

    (value, aux), grads = sp.value_and_grad(loss, has_aux=True)({"a": (X, None), "b": 2.0}, 3, shift=1)
    assert (value, aux["note"], grads["b"], grads["a"][1]) == (181, "kept", 90, None)
    assert_array_equal([aux["a"], grads["a"][0]], [X + 1, 12 * X])


def test_an_inner_gradient_does_not_confuse_its_variable_with_the_outer_one():
    assert sp.grad(lambda x: x * sp.grad(lambda y: x * y * y)(x))(3.0) == 54
    assert sp.grad(sp.grad(sp.grad(np.sin)))(1.0) == pytest.approx(-np.cos(1))
    assert sp.grad(lambda x: x * sp.stop_gradient(x))(3.0) == 3


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (np.max, [0, 0.5, 0.5, 0]),
        (lambda x: np.maximum(x, 2).sum(), [0, 0.5, 0.5, 0]),
        (lambda x: np.abs(x).sum(), [0, 1, 1, -1]),
        (lambda x: sp.nn.relu(x).sum(), [0, 1, 1, 0]),
        (np.prod, [-4, 0, 0, 0]),
        (lambda x: np.linalg.norm(x[:1]) + np.std(x[1:3]), [0, 0, 0, 0]),
        (lambda x: np.sqrt(x, out=np.zeros_like(x), where=x > 0).sum(), [0, 8**-0.5, 8**-0.5, 0]),
    ],
)
def test_ties_and_kinks(function, wanted):
    assert_allclose(sp.grad(function)(np.array([0.0, 2, 2, -1])), wanted)


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [(np.sin, X, "mean or sum"), (np.mean, np.arange(3), "only floats"), (lambda x: (x.sum(), x), X, "not tuple")],
)
def test_what_has_no_gradient_is_refused(function, x, message):
    with pytest.raises(sp.TraceError, match=message):
        sp.grad(function)(x)


@every_plan
def test_centring_and_in_batch_negatives_see_the_whole_batch(plan):
    def step(w, x):
        return w, (x - x.mean(), sp.nn.softmax(np.outer(x, x) / 50), sp.grad(lambda x: sp.nn.logsumexp(x / 10))(x))

    x = np.array([0.0, 0, 10, 10])
    with sp.Job(step, W, **on(plan)) as job:
        centred, shares, gradient = job.step(x)
        assert "falls back" not in str(job.plan)
    assert_array_equal(centred, [-5, -5, 5, 5])
    assert_allclose(shares, np.exp(np.outer(x, x) / 50) / np.exp(np.outer(x, x) / 50).sum(1, keepdims=True))
    assert_allclose(gradient, np.exp(x / 10) / np.exp(x / 10).sum() / 10)


@every_plan
def test_one_infinite_feature_shows_as_on_one_device_and_in_every_copy(plan):
    x = np.ones((6, 2))
    x[4, 0] = np.inf
    with sp.Trainer(lambda w, x: (x * w).mean(), W, sp.optim.SGD(1), **on(plan)) as trainer:
        assert trainer.step(x) == np.inf
        # Each replica multiplies its own examples by its own copy.
        assert_allclose(trainer.apply(lambda w, x: x * w, np.ones((6, 2))), [[-np.inf, -1.5]] * 6)


@every_plan
@pytest.mark.parametrize(
    ("dtype", "shape", "error"), [("f2", (8192,), 2e-3), ("f2", (64, 128), 2e-3), ("f4", (1024, 500), 2e-5)]
)
def test_the_gradient_of_a_bias_does_not_drift_over_many_terms(dtype, shape, error, plan):
    def loss(bias, x):
        return (x + bias).astype(np.float32).sum(-1).mean() * 0.7

    with sp.Trainer(loss, np.zeros(4, dtype), sp.optim.SGD(1), **on(plan)) as trainer:
        trainer.step(np.zeros((*shape, 4), dtype))
        assert_allclose(trainer.params, -0.7, error)


def test_a_float16_gradient_keeps_growing_over_the_rounds_of_a_loop():
    def loss(w):
        terms = np.ones(2100, np.float16)
        return sp.scan(lambda total, x: (total + (w * x).astype(np.float32), None), np.float32(0), terms)[0]

    assert_array_equal(sp.grad(loss)(np.float16(1)), np.float16(2100), strict=True)


AT_ZERO = {
    "a masked root": lambda x: np.where(x > 0, np.sqrt(x), 0),
    "a masked reciprocal": lambda x: np.where(x > 0, np.reciprocal(x), 0),
    "hypot": lambda x: np.hypot(x, 2 * x),
    "a norm": lambda x: np.linalg.norm(x[:, None], 3, 1),
    "a confident focal loss": lambda x: sp.nn.sigmoid_focal_loss(900 - 225 * x, np.ones(2), gamma=0.5),
}


@pytest.mark.parametrize("case", AT_ZERO)
def test_a_zero_spreads_no_nan(case):
    function, x = AT_ZERO[case], np.array([0.0, 4.0])
    with np.errstate(all="ignore"):
        slope = (function(x + 1e-7)[1] - function(x - 1e-7)[1]) / 2e-7
    assert_allclose(sp.grad(lambda x: function(x).sum())(x), [0, slope], 1e-6)


def test_an_empty_slice_of_picked_rows_can_be_reshaped():
    def loss(x):
        rows = x[x[:, 0] > 0]
        return rows[:, None][:, :0].reshape(-1, 2).sum() + rows.sum()

    assert_array_equal(sp.grad(loss)(np.array([[1.0, 2], [-1, 2]])), [[1, 1], [0, 0]])
