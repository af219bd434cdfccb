"""Many reads and writes of one array's slices, at sizes where they are done in place."""

import numpy as np
import pytest
from allocations import allocations
from plans import PLANS, on

import sparcel as sp

SHAPE = (18, 12, 32)


def drawn_key(rng):
    """It keeps to few places, so that keys often meet or coincide."""
    choices = [slice(None)] * 4 + [0, 3, -1, slice(3), slice(2, 6), slice(3, None), slice(1, None, 2), slice(5, 1, -1)]
    return tuple(choices[k] for k in rng.integers(len(choices), size=len(SHAPE)))


def edited(seed, x):
    rng, y, read = np.random.default_rng(seed), np.sin(x), []
    keys = [drawn_key(rng) for _ in range(5)]
    for key, action in zip(rng.integers(len(keys), size=14), rng.integers(5, size=14), strict=True):
        key = keys[key]
        if action == 0:
            y[key] = np.cos(x[key])
        elif action == 1:
            y[key] += y[key] * x[key]
        elif action == 2:
            y[key] = 0.5
        else:
            read.append(y[key].copy() if action == 3 else np.tanh(x[key]))
    return sum(np.sin(part * k).sum() for k, part in enumerate([y, *read], 1))


@pytest.mark.parametrize("seed", range(48))
def test_random_edits_equal_numpy_and_their_gradient_equals_finite_differences(seed):
    table, x, direction = np.random.default_rng(seed).normal(size=(3, *SHAPE))

    def loss(table, x):
        return edited(seed, table) + edited(seed + 1, x * table[0])

    with sp.Job(lambda t, x: (t, sp.value_and_grad(loss)(t, x)), table, **on(PLANS[seed % len(PLANS)])) as job:
        value, gradient = job.step(x)
        np.testing.assert_array_equal(job.state, table)
    slope = (loss(table + 1e-6 * direction, x) - loss(table - 1e-6 * direction, x)) / 2e-6
    np.testing.assert_allclose(value, loss(table, x), rtol=1e-10)
    np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=1e-5)


def peak_of_a_step(loss, params, x):
    with sp.Trainer(loss, params, sp.optim.SGD(0.01)) as trainer:
        trainer.step(x)
        with allocations() as allocated:
            trainer.step(x)
    return allocated.peak


def test_a_loop_that_fills_an_array_and_reads_it_back_takes_linear_memory():
    def loss(w, x):
        inputs, states = x @ w, np.zeros_like(x)
        for t in range(x.shape[1]):
            states[:, t] = np.tanh(inputs[:, t] + states[:, t - 1] @ w)
        return (states**2).mean()

    x = np.ones((64, 40, 64), np.float32)
    assert peak_of_a_step(loss, np.eye(64, dtype=np.float32), x) < 10 * x.nbytes


def test_a_weight_that_is_used_often_has_few_gradients_alive():
    def loss(w, x):
        for _ in range(30):
            x = np.tanh(x @ w)
        return x.sum()

    w = np.eye(512, dtype=np.float32)
    assert peak_of_a_step(loss, w, np.ones((4, 512), np.float32)) < 4 * w.nbytes


PARTS = {  # and whether they fill an axis
    "a split": (np.s_[:, :4], np.s_[:, 4:8], np.s_[:, 8:], True),
    "out of order, and from the end": (np.s_[..., -1], np.s_[..., 5:-1], np.s_[..., :5], True),
    "every row": (*range(SHAPE[0]), True),
    "uneven parts of the batch": (np.s_[7:], np.s_[:7], True),
    "a gap": (np.s_[:, :4], np.s_[:, 5:], False),
    "short of the end": (np.s_[:, :4], np.s_[:, 4:11], False),
    "an overlap as long as a gap": (np.s_[:, :5], np.s_[:, 4:8], np.s_[:, 9:], False),
    "strides": (np.s_[:, :4:2], np.s_[:, 4:], False),
    "backwards": (np.s_[:, 3::-1], np.s_[:, 4:], False),
    "two axes": (np.s_[:, :4, :9], np.s_[:, 4:, :9], False),
}


@pytest.mark.parametrize("plan", PLANS[::3])
@pytest.mark.parametrize("name", PARTS)
def test_the_gradients_of_slices_that_fill_an_axis_are_joined(name, plan):
    def loss(x):
        return sum(np.sin(x[key] * k).sum() for k, key in enumerate(keys, 1))

    *keys, fill = PARTS[name]
    x, wanted = np.random.default_rng(0).normal(size=SHAPE), np.zeros(SHAPE)
    for k, key in enumerate(keys, 1):
        wanted[key] += k * np.cos(x[key] * k)
    assert any(node.op == "Paste" for node in sp.plan(sp.trace(sp.grad(loss), x), 1).graph.nodes) != fill
    with sp.Job(lambda state, x: (state, sp.grad(loss)(x)), 0.0, **on(plan)) as job:
        np.testing.assert_allclose(job.step(x), wanted, atol=1e-12)


@pytest.mark.parametrize("start", [40, 60])
def test_the_halves_of_a_table_by_rows_are_not_gathered(start):
    def loss(table, x):
        return (np.tanh(table[:60]).sum() + np.sin(table[start:]).sum()) * x.sum()

    with sp.Trainer(loss, np.ones((100, 4)), sp.optim.SGD(0.1), **on((2, "rows", 1))) as trainer:
        trainer.step(np.ones(4))
        assert all(value.shape != (100, 4) for node in trainer.plan.graph.nodes for value in node.outputs)


def test_the_halves_of_scores_against_a_table_by_rows_are_not_gathered():
    def loss(table, x):
        scores = x @ table.T
        return np.tanh(scores[:, :30]).sum() + np.sin(scores[:, 30:]).sum()

    with sp.Trainer(loss, np.ones((1000, 4)), sp.optim.SGD(0.1), **on((2, "rows", 1))) as trainer:
        trainer.step(np.ones((6, 4)))
        assert all(1000 not in value.shape for node in trainer.plan.graph.nodes for value in node.outputs)


@pytest.mark.parametrize("key", [0, -1, *np.s_[:4, 1:, ::2, 3:3, 5:50:6, ::-1, 90:7:-4]], ids=str)
@pytest.mark.parametrize("plan", PLANS[-2:])
def test_a_write_across_the_pieces_of_a_table_or_a_batch_gathers_neither(key, plan):
    def step(table, x):
        new = np.arange(table[key].size).reshape(table[key].shape)
        table, x = table.copy(), x * 2
        table[key], x[key] = new, -new
        return table, (x * np.arange(100)[:, None]).sum(0)

    table, x = np.random.default_rng(0).normal(size=(2, 100, 4))
    with sp.Job(step, table, **on(plan)) as job:
        np.testing.assert_allclose(job.step(x), step(table, x)[1])
        np.testing.assert_array_equal(job.state, step(table, x)[0])
        assert "falls back" not in str(job.plan)
