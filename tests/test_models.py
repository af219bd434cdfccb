"""Well-known models, written as one would for NumPy. Each trains on several devices as on plain arrays."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from plans import every_plan, fetched, on
from programs import assert_close, assert_gradient
from scipy import special

import sparcel as sp

B, T, D, V = 6, 5, 4, 11
rng = np.random.default_rng(0)
BATCH = {
    "tokens": rng.integers(0, V, (B, T)),
    "tags": rng.integers(0, 3, (B, T)),
    "length": rng.integers(1, T + 1, B),
    "item": rng.integers(0, V, B),
    "x": rng.normal(size=(B, D)),
    "image": rng.normal(size=(B, 4, 4, 2)),
    "label": rng.integers(0, 2, B),
}
MODELS = {}


def model(**shapes):
    def register(loss):
        MODELS[loss.__name__] = loss, {name: 0.5 * rng.normal(size=shape) for name, shape in shapes.items()}
        return loss

    return register


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-5)


@model(table=(V, D), position=(8, D), qkv=(D, 3 * D), up=(D, 8), down=(8, D))
def transformer_with_tied_output(p, b):
    ids, targets = b["tokens"][:, :-1], b["tokens"][:, 1:]
    n, t = ids.shape
    h = p["table"][ids] + p["position"][:t]
    q, k, v = (z.reshape(n, t, 2, -1).transpose(0, 2, 1, 3) for z in np.split(layer_norm(h) @ p["qkv"], 3, axis=-1))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + np.triu(np.full((t, t), -np.inf), 1)
    h += (softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(n, t, D)
    h += sp.nn.gelu(layer_norm(h) @ p["up"]) @ p["down"]
    probabilities = softmax(h @ p["table"].T).reshape(n * t, V)
    real = (np.arange(t) < b["length"][:, None]).ravel()
    return -np.log(probabilities[np.arange(n * t), targets.ravel()])[real].mean()


@model(table=(V, D), w=(D, D), temperature=())
def two_towers_with_in_batch_negatives(p, b):
    query, item = np.tanh(b["x"] @ p["w"]), p["table"][b["item"]]
    item /= np.linalg.norm(item, axis=1, keepdims=True)
    logits = query @ item.T * np.exp(p["temperature"])
    repeats = (b["item"][:, None] == b["item"]) & ~np.eye(len(item), dtype=bool)
    logits[repeats] = -1e9
    return -(np.diag(sp.nn.log_softmax(logits, 1)).mean() + np.trace(sp.nn.log_softmax(logits, 0)) / len(item)) / 2


@model(table=(V, D), linear=(V,), cross=(2, T * D), out=(T * D + T * (T - 1) // 2,))
def factorisation_machine_with_cross_layers(p, b):
    e = p["table"][b["tokens"]]
    pairs = np.einsum("bfd,bgd->bfg", e, e)[:, *np.triu_indices(T, 1)]
    x = first = e.reshape(len(e), -1)
    for w in p["cross"]:
        x = first * (x @ w)[:, np.newaxis] + x
    logit = (
        p["linear"][b["tokens"]].sum(1)
        + 0.5 * (e.sum(1) ** 2 - (e**2).sum(1)).sum(1)
        + np.hstack([x, pairs]) @ p["out"]
    )
    chance = np.clip(special.expit(logit), 1e-7, 1 - 1e-7)
    return -np.mean(b["label"] * np.log(chance) + (1 - b["label"]) * np.log1p(-chance))


@model(table=(V, D), gates=(2 * D, 4 * D), emit=(D, 3), transition=(3, 3))
def lstm_with_a_conditional_random_field(p, b):
    e, tags, rows = p["table"][b["tokens"]], b["tags"], np.arange(len(b["tags"]))
    h = c = np.zeros((len(e), D))
    states = np.zeros_like(e)
    for t in range(T):
        i, f, o, g = np.split(np.concatenate([e[:, t], h], axis=1).dot(p["gates"]), 4, axis=1)
        c = special.expit(f + 1) * c + special.expit(i) * np.tanh(g)
        states[:, t] = h = special.expit(o) * np.tanh(c)
    emissions = states @ p["emit"]
    alpha, gold = emissions[:, 0], emissions[rows, 0, tags[:, 0]]
    for t in range(1, T):
        live = t < b["length"]
        moved = np.logaddexp.reduce(alpha[:, :, None] + p["transition"], axis=1) + emissions[:, t]
        alpha = np.where(live[:, None], moved, alpha)
        gold += live * (p["transition"][tags[:, t - 1], tags[:, t]] + emissions[rows, t, tags[:, t]])
    return np.mean(np.logaddexp.reduce(alpha, axis=1) - gold)


@model(kernel=(3, 3, 2, D), gain=(D,), out=(4 * D, 2))
def convolutions_with_batch_norm(p, b):
    patches = sliding_window_view(np.pad(b["image"], ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), axis=(1, 2))
    h = np.einsum("nhwcij,ijcd->nhwd", patches, p["kernel"])
    h = p["gain"] * (h - h.mean(axis=(0, 1, 2))) / np.sqrt(h.var(axis=(0, 1, 2)) + 1e-5)
    h[h < 0] *= 0.1
    logits = h.reshape(-1, 2, 2, 2, 2, D).max(axis=(2, 4)).reshape(len(h), -1) @ p["out"]
    wanted = np.full_like(logits, 0.05)
    wanted[np.arange(len(h)), b["label"]] = 0.95
    return -np.sum(wanted * np.log(softmax(logits))) / len(h)


@model(table=(V, D), router=(D, 3), experts=(3, D, D))
def mixture_of_experts(p, b):
    x = p["table"][b["item"]] + b["x"]
    shares = softmax(x @ p["router"])
    chosen = np.argsort(-shares, axis=1)[:, :2]
    gates = np.zeros_like(shares)
    np.put_along_axis(gates, chosen, np.take_along_axis(shares, chosen, 1), 1)
    y = np.zeros_like(x)
    for k, expert in enumerate(p["experts"]):
        mine = gates[:, k] > 0
        y[mine] += gates[mine, k, None] * np.tanh(x[mine] @ expert)
    load = np.bincount(chosen.ravel(), minlength=3) / chosen.size
    return np.mean((y.sum(1) - b["label"]) ** 2) + 0.1 * load @ shares.mean(0)


@model(table=(V, D), w=(D, D), attend=(2 * D,))
def graph_attention(p, b):
    source, target = b["tokens"][:, 0], b["item"]  # the batch is of edges
    h = p["table"] @ p["w"]
    score = sp.nn.leaky_relu(np.column_stack([h[source], h[target]]) @ p["attend"])
    peak = np.full_like(h[:, 0], -np.inf)
    np.maximum.at(peak, target, score)
    weight, gathered = np.exp(score - peak[target]), np.zeros_like(h)
    np.add.at(gathered, target, weight[:, None] * h[source])
    total = np.bincount(target, weight, minlength=V)[:, None]
    h = np.divide(gathered, total, out=np.zeros_like(h), where=total > 0)
    return np.logaddexp(0, -np.einsum("ed,ed->e", h[source], h[target])).mean()


@model(means=(3, D), factors=(3, D, D), logits=(3,))
def gaussian_mixture(p, b):
    covariances = np.tril(p["factors"]) @ np.tril(p["factors"]).transpose(0, 2, 1) + np.eye(D)
    offsets = b["x"][:, None, :] - p["means"]
    distance = np.einsum("nki,kij,nkj->nk", offsets, np.linalg.inv(covariances), offsets)
    density = -0.5 * (distance + np.linalg.slogdet(covariances)[1] + D * np.log(2 * np.pi))
    return -sp.nn.logsumexp(density + sp.nn.log_softmax(p["logits"]), axis=1).mean()


@model(w=(D, 8), out=(8,))
def critic_with_a_gradient_penalty(p, b):
    def critic(x):
        return np.tanh(x @ p["w"]) @ p["out"]

    slopes = sp.grad(lambda x: critic(x).sum())(b["x"])
    return np.mean(critic(b["x"]) * (2 * b["label"] - 1)) + np.mean((np.linalg.norm(slopes, axis=1) - 1) ** 2)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_on_pieces_with_no_fallback(name):
    (loss, params), optimizer = MODELS[name], sp.optim.Adagrad(0.1)
    grads = sp.grad(loss)(params, BATCH)
    assert_gradient(lambda p: loss(p, BATCH), params, grads)
    wanted = optimizer.update(params, grads, optimizer.init(params))[0]
    for plan in [(2, "mirrored", 2), (3, "rows", 1)]:
        layouts = {"table": plan[1]} if "table" in params else {}
        strategy = sp.Strategy(plan[0], plan[2], layouts | {"*": "mirrored"})
        with sp.Trainer(loss, params, optimizer, devices=sp.Cluster.inline(plan[0]), strategy=strategy) as trainer:
            assert trainer.step(BATCH) == pytest.approx(loss(params, BATCH), rel=1e-10)
            assert_close(fetched(trainer.params), wanted)
            assert "falls back" not in str(trainer.plan)


def test_a_variational_autoencoder_draws_the_same_noise_on_any_plan():
    def loss(p, x):
        mean, log_variance = np.split(x @ p["encode"], 2, axis=1)
        z = mean + np.exp(log_variance / 2) * sp.random.normal(mean.shape)
        divergence = -0.5 * np.sum(1 + log_variance - mean**2 - np.exp(log_variance), axis=1)
        return np.mean(np.sum((sp.nn.dropout(z, 0.1) @ p["decode"] - x) ** 2, axis=1) + divergence)

    params, losses = {"encode": sp.init.normal((D, 4), 0.1), "decode": sp.init.normal((2, D), 0.1)}, []
    for plan in [(1, "single", 1), (3, "mirrored", 2)]:
        with sp.Trainer(loss, params, sp.optim.SGD(0.05), **on(plan)) as trainer:
            losses.append(list(trainer.run([BATCH["x"]] * 5)))
            assert "falls back" not in str(trainer.plan)
    assert_allclose(*losses, rtol=1e-5)


@every_plan
def test_k_means_as_a_job(plan):
    def step(centres, x):
        nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
        sums = np.zeros_like(centres)
        np.add.at(sums, nearest, x)
        counts = np.bincount(nearest, minlength=len(centres))[:, None]
        return np.where(counts > 0, sums / np.maximum(counts, 1), centres), nearest

    x, centres = rng.normal(size=(20, 2)), rng.normal(size=(4, 2))
    with sp.Job(step, centres, **on(plan)) as job:
        for _ in range(3):
            centres, nearest = step(centres, x)
            assert_array_equal(job.step(x), nearest)
        assert_allclose(job.state, centres)


@pytest.mark.parametrize("devices", [2, 3])
def test_retrieval_and_tied_logits_never_gather_a_table_that_lies_by_rows(devices):
    table, queries = rng.integers(-3, 4, (101, D)).astype(float), rng.integers(-3, 4, (B, D)).astype(float)

    def loss(table, ids):
        return sp.nn.softmax_cross_entropy_with_integer_labels(table[ids] @ table.T, ids[::-1]).mean()

    def search(table, queries):
        return table, (*sp.nn.top_k(queries @ table.T, 5), np.argmax(queries @ table.T, 1))

    with sp.Job(search, table, **on((devices, "rows", 1))) as job:
        scores, found, best = job.step(queries)
        plans = [job.plan]
    assert_array_equal(found, np.argsort(-queries @ table.T, kind="stable")[:, :5])
    assert_array_equal(scores, np.take_along_axis(queries @ table.T, found, 1))
    assert_array_equal(best, found[:, 0])
    with sp.Trainer(loss, table, sp.optim.Adam(0.1), **on((devices, "rows", 1))) as trainer:
        assert trainer.step(BATCH["item"]) == pytest.approx(loss(table, BATCH["item"]))
        plans.append(trainer.plan)
    assert "falls back" not in str(plans[0])
    assert not [value for plan in plans for node in plan.graph.nodes for value in node.outputs if 101 in value.shape]
