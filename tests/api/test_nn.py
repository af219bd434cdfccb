import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plans import computed, every_plan, on
from programs import assert_gradient
from scipy import special, stats
from scipy.spatial import distance

import sparcel as sp
from sparcel import nn
from sparcel.graph import evaluate

rng = np.random.default_rng(0)
X, Y = 3 * rng.normal(size=(2, 4, 6))
P, KEEP, LABELS = special.softmax(Y, 1), np.arange(6) < 4, np.array([0, 3, 1, 1])
S = special.expit(X)


def attention(q, k, v):
    """Causal, for one example of (length, heads, depth), with one key head for all."""
    rows = [[special.softmax(k[: t + 1, 0] @ h / 2**0.5) @ v[: t + 1, 0] for h in q[t]] for t in range(len(q))]
    return np.array(rows)


# name: (a call on X, the value by SciPy or from the definition)
FORMULAS = {
    "relu": (nn.relu, X.clip(0)),
    "relu6": (lambda x: nn.relu6(3 * x), (3 * X).clip(0, 6)),
    "leaky_relu": (lambda x: nn.leaky_relu(x, 0.2), np.maximum(X, 0.2 * X)),
    "elu": (lambda x: nn.elu(x, 2), X.clip(0) + 2 * np.expm1(X.clip(max=0))),
    "celu": (lambda x: nn.celu(x, 2), X.clip(0) + 2 * np.expm1(X.clip(max=0) / 2)),
    "selu": (nn.selu, 1.05070098 * (X.clip(0) + 1.67326324 * np.expm1(X.clip(max=0)))),
    "sigmoid": (nn.sigmoid, S),
    "log_sigmoid": (lambda x: nn.log_sigmoid(99 * x), special.log_expit(99 * X)),
    "softplus": (nn.softplus, np.log1p(np.exp(X))),
    "silu": (nn.silu, X * S),
    "swish": (nn.swish, X * S),
    "tanh": (nn.tanh, 2 * special.expit(2 * X) - 1),
    "mish": (nn.mish, X * np.tanh(np.log1p(np.exp(X)))),
    "soft_sign": (nn.soft_sign, X / (1 + abs(X))),
    "hard_sigmoid": (nn.hard_sigmoid, np.interp(X, [-3, 3], [0, 1])),
    "hard_silu": (nn.hard_silu, X * np.interp(X, [-3, 3], [0, 1])),
    "hard_swish": (nn.hard_swish, X * np.interp(X, [-3, 3], [0, 1])),
    "hard_tanh": (nn.hard_tanh, X.clip(-1, 1)),
    "glu": (nn.glu, X[:, :3] * S[:, 3:]),
    "gelu": (lambda x: nn.gelu(x, approximate=False), X * stats.norm.cdf(X)),
    "softmax": (lambda x: nn.softmax(x + 999, where=KEEP), np.pad(special.softmax(X[:, :4], 1), [(0, 0), (0, 2)])),
    "log_softmax": (lambda x: nn.log_softmax(x, 0), special.log_softmax(X, 0)),
    "logsumexp": (lambda x: nn.logsumexp(x, 1, where=KEEP), special.logsumexp(X[:, :4], 1)),
    "standardize": (lambda x: nn.standardize(x, epsilon=0, where=KEEP)[:, :4], stats.zscore(X[:, :4], 1)),
    "top_k": (lambda x: nn.top_k(x, 2)[0], np.sort(X)[:, :-3:-1]),
    "one_hot": (lambda x: nn.one_hot(x.argmax(1), 6, axis=0) @ x, np.eye(6)[X.argmax(1)].T @ X),
    "squared_error": (lambda x: nn.squared_error(x, Y), (X - Y) ** 2),
    "l2_loss": (nn.l2_loss, X**2 / 2),
    "huber_loss": (lambda x: nn.huber_loss(x, Y, delta=2), special.huber(2, X - Y)),
    "log_cosh": (lambda x: nn.log_cosh(x, Y), np.log(np.cosh(X - Y))),
    "hinge_loss": (lambda x: nn.hinge_loss(x, np.sign(Y)), (1 - X * np.sign(Y)).clip(0)),
    "cosine_similarity": (lambda x: nn.cosine_similarity(x, Y), 1 - np.diag(distance.cdist(X, Y, "cosine"))),
    "cosine_distance": (lambda x: nn.cosine_distance(x, Y), np.diag(distance.cdist(X, Y, "cosine"))),
    "triplet_margin_loss": (
        lambda x: nn.triplet_margin_loss(x, Y, -Y, eps=0),
        np.diag(distance.cdist(X, Y) - distance.cdist(X, -Y) + 1).clip(0),
    ),
    "sigmoid_binary_cross_entropy": (
        lambda x: nn.sigmoid_binary_cross_entropy(x, Y > 0),
        -stats.bernoulli.logpmf(Y > 0, S),
    ),
    "sigmoid_focal_loss": (
        lambda x: nn.sigmoid_focal_loss(x, Y > 0, alpha=0.25),
        np.where(Y > 0, -0.25 * (1 - S) ** 2 * np.log(S), -0.75 * S**2 * np.log(1 - S)),
    ),
    "smooth_labels": (lambda x: nn.smooth_labels(x, 0.3), 0.7 * X + 0.05),
    "softmax_cross_entropy": (
        lambda x: nn.softmax_cross_entropy(x, P, where=KEEP),
        -(P[:, :4] * special.log_softmax(X[:, :4], 1)).sum(1),
    ),
    "softmax_cross_entropy_with_integer_labels": (
        lambda x: nn.softmax_cross_entropy_with_integer_labels(x, LABELS),
        -special.log_softmax(X, 1)[range(4), LABELS],
    ),
    "kl_divergence": (
        lambda x: nn.kl_divergence(nn.log_softmax(x), P * KEEP),
        special.rel_entr(P * KEEP, special.softmax(X, 1)).sum(1),
    ),
    "dot_product_attention": (
        lambda x: nn.dot_product_attention(
            x.reshape(1, 4, 3, 2), *np.split(x[None, :, None, :4], 2, 3), is_causal=True
        ),
        attention(X.reshape(4, 3, 2), X[:, None, :2], X[:, None, 2:4])[None],
    ),
}


def test_every_function_has_a_formula_or_a_test_of_its_own():
    assert set(nn.__all__) - set(FORMULAS) == {"bag", "dropout", "lookup"}


@pytest.mark.parametrize("name", FORMULAS)
def test_values_plain_and_traced_and_gradients(name):
    function, wanted = FORMULAS[name]
    assert_allclose(function(X), wanted, rtol=1e-7, atol=1e-12)
    assert_allclose(evaluate(sp.trace(lambda x: function(x), X), {"x": X})[0], wanted, rtol=1e-7, atol=1e-12)
    assert_gradient(lambda x: np.sin(function(x)).sum(), X, sp.grad(lambda x: np.sin(function(x)).sum())(X))


def test_float32_stays_float32():
    x = X.astype(np.float32)
    uses_float64_data = {name for name, (function, _) in FORMULAS.items() if {"Y", "P"} & {*code_names(function)}}
    for name in FORMULAS.keys() - uses_float64_data:
        assert sp.trace(FORMULAS[name][0], x).outputs[0].dtype == np.float32, name


def code_names(function):
    return function.__code__.co_names if hasattr(function, "__code__") else ()


HALVES = {
    "softmax": (lambda x: nn.softmax(x) / 100, 0.1, 1024),
    "log_softmax": (nn.log_softmax, 0.01, 100_000),
    "logsumexp": (nn.logsumexp, 0.01, 100_000),
    "classes": (lambda x: nn.softmax_cross_entropy_with_integer_labels(x[None], np.array([1])), 0.01, 100_000),
    "standardize": (nn.standardize, 200, 64),
    "cosine_similarity": (lambda x: nn.cosine_similarity(x, np.abs(x)), 15, 768),
    "gelu": (nn.gelu, 200, 64),
    "log loss": (lambda x: nn.sigmoid_binary_cross_entropy(x / 9 + 7, np.ones(8)), 1, 8),
    "triplet_margin_loss": (lambda x: nn.triplet_margin_loss(x, -x, x / 2), 15, 768),
    "attention": (lambda x: nn.dot_product_attention(*[x.reshape(1, 2, 1, -1)] * 3), 50, 128),
}


@pytest.mark.parametrize("case", HALVES)
def test_float16_neither_overflows_nor_vanishes_on_the_way(case):
    function, scale, size = HALVES[case]
    x = np.random.default_rng(0).normal(0, scale, size).astype(np.float16)
    weights = np.random.default_rng(1).uniform(4, 5, np.shape(function(x)))
    assert function(x).dtype == np.float16
    for find in (function, sp.grad(lambda x: (function(x) * weights).sum())):
        wanted = find(x.astype(float))
        assert_allclose(find(x), wanted, atol=0.02 * np.abs(wanted).max())


def test_a_log_loss_has_the_dtype_of_its_logits():
    for logits, labels in ("f2", "f4"), ("f4", "f2"):
        for loss in nn.sigmoid_binary_cross_entropy, nn.sigmoid_focal_loss:
            assert loss(labels=P.astype(labels), logits=X.astype(logits)).dtype == logits


def test_each_class_may_have_its_own_traced_gamma():
    gammas = np.arange(6) / 2
    wanted = np.stack([nn.sigmoid_focal_loss(x, p, gamma=g) for x, p, g in zip(X.T, P.T, gammas, strict=True)], 1)
    graph = sp.trace(lambda gamma: nn.sigmoid_focal_loss(X, P, gamma=gamma), gammas)
    assert_allclose(evaluate(graph, {"gamma": gammas})[0], wanted)


def test_the_fast_gelu_is_near_the_exact_one():
    assert_allclose(nn.gelu(X), X * stats.norm.cdf(X), atol=5e-4)


def test_a_row_that_is_all_masked_gives_zeros_and_no_nan():
    def loss(x):
        keep = np.array([[True], [False], [True], [True]])
        return (nn.softmax(x, where=keep) * Y).sum() + nn.logsumexp(x, 1, where=keep).clip(-9).sum()

    gradient = sp.grad(loss)(X)
    assert np.isfinite(gradient).all() and not gradient[1].any()


def test_top_k_gives_ties_to_the_lower_position():
    x = rng.integers(0, 30, (50, 40)).astype(float)
    for k in (0, 1, 3, 40):
        assert_array_equal(nn.top_k(x, k)[1], np.argsort(-x, kind="stable")[:, :k])


@every_plan
def test_bags_span_shards_and_new_lengths_cause_no_new_trace(plan):
    table, traces = np.array([[1.0], [8], [3], [-2]]), []

    def step(table, b):
        traces.append(1)

        def pooled(table):
            bags = [nn.bag(table, b["ids"], mode) for mode in ("sum", "mean", "max")]
            bags = np.concatenate([*bags, nn.bag(table, b["ids"], weights=b["weights"])], 1)
            return bags.sum(), bags

        return table, sp.grad(pooled, has_aux=True)(table)

    def batch(values, offsets):
        return {
            "ids": sp.Ragged(np.array(values, int), offsets),
            "weights": sp.Ragged(np.full(len(values), 2.0), offsets),
        }

    with sp.Job(step, table, **on(plan)) as job:
        gradient, bags = job.step(batch([0, 2, 1, 3], [0, 3, 3, 4]))
        assert_allclose(bags, [[12, 4, 8, 24], [0, 0, 0, 0], [-2, -2, -2, -4]])
        assert_allclose(gradient[:, 0], [10 / 3, 13 / 3, 10 / 3, 5])
        count = len(traces)
        assert not job.step(batch([], [0, 0, 0, 0]))[1].any()
        assert_allclose(job.step(batch([1, 1, 1], [0, 0, 1, 3]))[1], [[0, 0, 0, 0], [8, 8, 8, 16], [16, 8, 8, 32]])
        assert len(traces) == count and "falls back" not in str(job.plan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.lookup(X, X), "ids must be integers"),
        (lambda: nn.lookup(1.0, LABELS), "needs rows"),
        (lambda: nn.bag(X, LABELS), "sp.Ragged"),
        (lambda: nn.bag(X, sp.Ragged([1], [0, 1]), "median"), "median"),
        (lambda: nn.bag(X, sp.Ragged([1], [0, 1]), weights=[1, 2]), "a weight for each id"),
        (lambda: nn.top_k(X, 7), "no 7 largest"),
        (lambda: nn.dropout(X, 1.5), "from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(sp.TraceError, match=message):
        call()


def test_classes_given_for_probabilities_get_a_warning():
    with pytest.warns(UserWarning, match="with_integer_labels"):
        nn.softmax_cross_entropy(np.eye(3), np.arange(3))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("way", [lambda f, *xs: f(*xs), computed], ids=["plain", "traced"])
def test_a_mask_of_numbers_keeps_what_is_not_0_and_an_empty_row_is_harmless(way, dtype):
    def results(x, where):
        integer = nn.softmax_cross_entropy_with_integer_labels
        losses = nn.softmax_cross_entropy(x, np.eye(6)[LABELS], where=where), integer(x, LABELS, where=where)
        scaled = nn.standardize(x, where=where) * where
        return losses, scaled, sp.grad(lambda x: integer(x, LABELS, where=where).sum())(x)

    where = np.stack([KEEP, KEEP, KEEP, np.zeros(6)]).astype(dtype)
    losses, scaled, gradient = way(results, X, where)
    expected = [*-special.log_softmax(X[:3, :4], 1)[range(3), LABELS[:3]], 0]
    assert_allclose(losses, [expected, expected])
    assert_allclose(scaled, np.pad(stats.zscore(X[:3, :4], 1), [(0, 1), (0, 2)]), atol=1e-4)
    assert_allclose(gradient, np.pad(special.softmax(X[:3, :4], 1) - np.eye(4)[LABELS[:3]], [(0, 1), (0, 2)]))


def test_a_mask_that_is_meant_to_be_added_is_refused_and_serves_as_a_bias():
    q, added = X.reshape(1, 4, 3, 2), np.where(np.tri(4, k=-1), 0, -np.inf)
    with pytest.raises(sp.StepError, match="bias="):
        computed(lambda q, mask: nn.dot_product_attention(q, q, q, mask=mask), q, added)
    assert_allclose(nn.dot_product_attention(q, q, q, bias=added), nn.dot_product_attention(q, q, q, mask=added == 0))


@pytest.mark.parametrize("loss", [nn.l2_loss, nn.huber_loss, nn.log_cosh, nn.hinge_loss, nn.sigmoid_focal_loss])
def test_a_column_against_a_vector_gets_a_warning(loss, recwarn):
    loss(X, Y), loss(X, 1.0), loss(X[:1, :1], Y[0, :1]), loss(X, Y[:, :1])
    assert not recwarn
    with pytest.warns(UserWarning, match=r"\(4, 1\) and targets of shape \(4,\)"):
        loss(X[:, :1], Y[:, 0])


def test_arguments_of_other_types_mean_the_same():
    assert_allclose(computed(lambda x, a, b: nn.squared_error(x, [a, b]), X[0, :2], *Y[0, :2]), (X - Y)[0, :2] ** 2)
    assert_allclose(nn.gelu(X, "none"), X * stats.norm.cdf(X), atol=1e-12)
    assert_array_equal(nn.bag(np.array([3, 5]), sp.Ragged([0, 1], [0, 2]), weights=[2.0, 1.0]), [11], strict=True)
    with pytest.raises(sp.StepError, match="fractions"):
        nn.bag(np.array([3, 5]), sp.Ragged([0, 1], [0, 2]), weights=[0.5, 1.0])


def test_a_constant_mask_serves_rows_whose_number_depends_on_data():
    found = computed(lambda x, ids: nn.standardize(x[ids.values], where=KEEP), X, sp.Ragged(LABELS, [0, 1, 4]))
    assert_allclose(found[:, :4], stats.zscore(X[LABELS, :4], 1), atol=1e-4)
