"""A clipped sparse gradient: the step of plain NumPy, from one merge and one exchange."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plans import every_plan, on

import sparcel as sp

RNG = np.random.default_rng(0)
PARAMS = {name: RNG.normal(size=(500, 16)) for name in "ab"}
IDS = RNG.integers(40, size=(24, 20))


def loss(p, ids):
    return np.sum(p["a"][ids].sum(1) ** 2) + np.sum(p["b"][ids[:, 0]] * p["b"][ids[:, 1]])


def sent(plan):
    return [value for graph in plan.subgraphs.values() for n in graph.nodes if n.op == "Send" for value in n.inputs]


@every_plan
def test_clipping_sends_only_scalars_more(plan):
    a, b = PARAMS.values()
    gradient = {name: np.zeros_like(a) for name in "ab"}
    np.add.at(gradient["a"], IDS, 2 * a[IDS].sum(1, keepdims=True))
    np.add.at(gradient["b"], IDS[:, :2], b[IDS[:, 1::-1]])
    norm, arrays = np.linalg.norm([*gradient.values()]), []
    for limit, scale in [(None, 1), (3, 3 / norm)]:
        with sp.Trainer(loss, PARAMS, sp.optim.SGD(1), clip_norm=limit, **on(plan)) as trainer:
            trainer.step(IDS)
            for name, table in PARAMS.items():
                assert_allclose(trainer.params[name], table - scale * gradient[name], atol=1e-10)
            arrays.append(sorted(str(value.shape) for value in sent(trainer.plan) if value.shape))
    assert arrays[0] == arrays[1]


@pytest.mark.parametrize(
    "layouts", [("rows", "mirrored"), ("single", "rows"), ("mirrored", "single"), ("rows", "rows")]
)
def test_one_gradient_may_update_two_tables_that_lie_differently(layouts):
    def loss(p, ids):
        return np.sum((p["a"][ids] + p["b"][ids]) ** 2)

    gradient, strategy = np.zeros((500, 16)), sp.Strategy(3, layouts=dict(zip("ab", layouts, strict=True)))
    np.add.at(gradient, IDS, 2 * (PARAMS["a"] + PARAMS["b"])[IDS])
    with sp.Trainer(loss, PARAMS, sp.optim.SGD(1), clip_norm=1, devices=sp.Cluster.inline(3), strategy=strategy) as t:
        t.step(IDS)
        for name, table in PARAMS.items():
            assert_allclose(t.params[name], table - gradient / np.linalg.norm([gradient] * 2))


@every_plan
def test_a_scale_for_each_part_or_for_all_of_them(plan):
    def step(table, ids):
        first, second = (sp.grad(lambda t, k=k: np.sum(t[ids[:, k]] ** 2))(table) for k in (0, 1))
        rate = ids.mean()
        return table - (first * rate + second * 2) * 0.5 + rate * first, ()

    with sp.Job(step, PARAMS["a"], **on(plan)) as job:
        job.step(IDS)
        first, second = (np.bincount(IDS[:, k], minlength=500)[:, None] * 2 * PARAMS["a"] for k in (0, 1))
        assert_allclose(job.state, PARAMS["a"] + first * IDS.mean() / 2 - second)


@every_plan
@pytest.mark.parametrize("rate", [0.1, None])
def test_a_derivative_through_the_norm_equals_finite_differences(plan, rate):
    def clipped(table, ids):
        return sp.optim.clip_by_global_norm(sp.grad(lambda t: np.sum(t[ids].sum(1) ** 2))(table), 1)

    def outer(table, ids):
        return np.sum(clipped(table, ids)[ids] ** 3)

    def step(table, ids):
        return table - rate * clipped(table, ids) if rate else table, sp.grad(outer)(table, ids)

    table, direction = PARAMS.values()
    with sp.Job(step, table, **on(plan)) as job:
        slope = (outer(table + 1e-6 * direction, IDS) - outer(table - 1e-6 * direction, IDS)) / 2e-6
        assert np.sum(np.asarray(job.step(IDS)) * direction) == pytest.approx(slope, rel=1e-5)
