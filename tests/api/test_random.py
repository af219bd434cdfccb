from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plans import PLANS, every_plan, on
from scipy import stats

import sparcel as sp


def outputs(step, plan=PLANS[0], batch=None, steps=1, seed=0):
    with sp.Job(lambda state, x: (state, step(x)), np.zeros(3), seed=seed, **on(plan)) as job:
        return [job.step(np.ones((7, 40)) if batch is None else batch) for _ in range(steps)]


def draws(x):
    masks = [sp.nn.dropout(x, 0.5) for _ in range(3)]
    kept = x[np.arange(7) % 3 < x[:, 0]]
    return [*masks, sp.random.normal((len(x) * 2, 3)), sp.random.integers(0, 9, 5), sp.nn.dropout(kept, 0.5)]


@every_plan
def test_draws_differ_by_layer_and_step_but_not_by_plan(plan):
    first, second = outputs(draws, plan, steps=2)
    for a, b in combinations([*first[:3], *second[:3]], 2):
        assert 0.35 < (a == b).mean() < 0.65
    for found, wanted in zip([*first, *second], sum(outputs(draws, steps=2), []), strict=True):  # noqa: RUF017
        assert_array_equal(found, wanted)


def test_the_seed_changes_the_draws():
    assert outputs(lambda x: sp.random.uniform(), seed=1) != outputs(lambda x: sp.random.uniform(), seed=2)


def test_the_distributions():
    def drawn(x):
        shape = (200, 100)
        return sp.random.uniform(shape), sp.random.normal(shape, dtype=float), sp.random.integers(-2, 5, shape)

    uniform, normal, integers = outputs(drawn)[0]
    assert (uniform.dtype, normal.dtype, integers.dtype) == (np.float32, np.float64, np.int64)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3
    assert stats.kstest(normal.ravel(), "norm").pvalue > 1e-3
    assert stats.chisquare(np.bincount(integers.ravel() + 2)).pvalue > 1e-3 and integers.max() == 4
    for a, b in [(normal[1:], normal[:-1]), (normal[:, 1:], normal[:, :-1]), (uniform, normal)]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.03


def test_the_gradient_of_dropout_uses_the_same_mask():
    (_, dropped), gradient = outputs(sp.value_and_grad(lambda x: ((y := sp.nn.dropout(x, 0.2)).sum(), y), True))[0]
    assert_allclose(gradient, dropped)
    assert set(dropped.ravel()) == {0, 1.25}


def test_dropout_is_off_outside_training():
    with sp.Job(lambda state, x: (state, sp.is_training()), np.zeros(3), **on(PLANS[0])) as job:
        assert job.step(np.ones(9))
        dropped, training = job.apply(lambda state, x: (sp.nn.dropout(x, 0.9), sp.is_training()), np.ones(9))
    assert (dropped == 1).all() and not training


def test_draws_work_outside_a_trace():
    assert not np.array_equal(sp.random.normal(9), sp.random.normal(9))
    assert_array_equal(sp.random.integers([0, 5], [1, 6], 2), [0, 5])


@pytest.mark.parametrize(
    "call", [lambda: sp.random.integers(3, 3), lambda: sp.random.integers(0, 2.5), lambda: sp.random.normal(dtype=int)]
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(sp.TraceError):
        call()


def test_each_bound_gets_a_draw_of_its_own():
    with sp.Job(lambda state, highs: (state, sp.random.integers(0, highs)), (), devices=sp.Cluster.inline(2)) as job:
        assert set(job.step(np.full(200, 3))) == {0, 1, 2}
