"""Sparse gradients, on each kind of plan."""

import numpy as np
import pytest
from allocations import allocations
from numpy.testing import assert_allclose, assert_array_equal
from plans import every_plan, fetched, on
from programs import assert_gradient

import sparcel as sp

rng = np.random.default_rng(0)
TABLE, IDS = rng.normal(size=(5, 3)), np.array([4, 1, -1, 1])
COUNTS = np.array([0, 2, 0, 0, 2])[:, None]


def gradient():
    return sp.grad(lambda table: table[IDS].sum())(TABLE)


def test_indices_are_sorted_and_distinct():
    g = gradient()
    assert (g.indices.tolist(), g.values.tolist(), g.shape) == ([1, 4], [[2] * 3] * 2, (5, 3))
    assert_array_equal(sp.SparseRows([-1, 1, 4], np.ones((3, 3)), (5, 3)).indices, [1, 4])


@pytest.mark.parametrize("linear", ["g + g", "g - 2 * g", "-g / 4", "sum([g, g])", "g * np.float64(3)"])
def test_sums_and_scalings_stay_sparse(linear):
    result = eval(linear, {"g": gradient(), "np": np})
    assert isinstance(result, sp.SparseRows)
    assert_array_equal(result, eval(linear, {"g": COUNTS * np.ones(3), "np": np}))


@pytest.mark.parametrize("other", ["g * g", "g + 1", "T - g", "g.T @ T", "np.linalg.norm(g)", "g[1]", "len(g)", "g**2"])
def test_anything_else_sees_the_dense_value(other):
    names = {"np": np, "T": TABLE}
    assert_allclose(eval(other, names | {"g": gradient()}), eval(other, names | {"g": COUNTS * np.ones(3)}))


def test_a_penalty_on_a_sparse_gradient_can_be_differentiated():
    def penalty(table):
        g = sp.grad(lambda t: np.sin(t[IDS]).sum() + (t[IDS[:2]] ** 3).sum())(table)
        return (g.values**2).sum() + np.linalg.norm(sp.optim.clip_by_global_norm(g, 0.1) * table)

    assert_gradient(penalty, TABLE, sp.grad(penalty)(TABLE))


@every_plan
def test_a_table_that_gives_lookups_and_logits_gets_one_update(plan):
    def loss(table, b):
        return sp.nn.softmax_cross_entropy_with_integer_labels(table[b["ids"]] @ table.T, b["next"]).mean()

    batch = {"ids": IDS, "next": np.array([0, 2, 2, 3])}
    exponents = np.exp(TABLE[IDS] @ TABLE.T)
    slope = (exponents / exponents.sum(1, keepdims=True) - np.eye(5)[batch["next"]]) / 4
    g = slope.T @ TABLE[IDS] + np.eye(5)[IDS].T @ slope @ TABLE
    with sp.Trainer(loss, TABLE, sp.optim.Adagrad(0.1), **on(plan)) as trainer:
        trainer.step(batch)
        assert_allclose(trainer.params, TABLE - 0.1 * g / np.sqrt(0.1 + g * g))
        assert "falls back" not in str(trainer.plan)


@every_plan
@pytest.mark.parametrize(("shape", "dtype"), [((300,), np.uint8), ((300, 2, 3), np.int32)])
def test_ids_and_tables_of_other_ranks_and_dtypes(plan, shape, dtype):
    table, ids = rng.normal(size=shape), np.array([[255, 0, 7], [7, 200, 255]], dtype)
    wanted = table.copy()
    np.subtract.at(wanted, ids, np.cos(table[ids]))
    with sp.Trainer(lambda t, ids: np.sin(t[ids]).sum(), table, sp.optim.SGD(1), **on(plan)) as trainer:
        assert trainer.step(ids) == pytest.approx(np.sin(table[ids]).sum())
        assert_allclose(trainer.params, wanted)


@every_plan
def test_a_table_that_is_never_read_has_an_empty_gradient(plan):
    params, optimizer = {"read": TABLE, "idle": TABLE}, sp.optim.Adam(0.1, weight_decay=0.5)
    assert sp.grad(lambda p: p["read"].sum())(params)["idle"].values.shape == (0, 3)
    with sp.Trainer(lambda p, ids: p["read"][ids].sum(), params, optimizer, **on(plan)) as trainer:
        trainer.step(IDS)
        assert_array_equal(fetched(trainer.params)["idle"], TABLE)


def by_add_at(table, ids):
    np.add.at(table, ids, -0.25)
    np.subtract.at(table, ids, np.full((len(ids), 1), 0.25))
    return table, ()


def by_subtraction(table, ids):
    return table - 0.5 * sp.grad(lambda t: t[ids].sum())(table), ()


@every_plan
@pytest.mark.parametrize("step", [by_add_at, by_subtraction])
def test_an_update_written_by_hand_touches_only_its_rows(plan, step):
    with sp.Job(step, TABLE, **on(plan)) as job:
        job.step(IDS)
        assert_allclose(job.state, TABLE - 0.5 * COUNTS)


@pytest.mark.parametrize("plan", [(1, "single", 1), (2, "mirrored", 1), (2, "rows", 1)])
def test_a_step_takes_the_same_temporary_memory_whatever_the_tables_size(plan):
    def peak(rows):
        table, optimizer = sp.init.zeros((rows, 1)), sp.optim.Adagrad(0.1)
        with sp.Trainer(lambda t, ids: np.sin(t[ids]).sum(), table, optimizer, clip_norm=1, **on(plan)) as trainer:
            list(trainer.run([np.arange(8)] * 2))
            with allocations() as allocated:
                trainer.step(np.arange(8) * 100)
            return allocated.peak

    assert peak(10_000_000) < peak(1000) + 50_000


def test_the_plan_names_the_line_that_made_a_gradient_dense():
    def loss(p, ids):
        fit = p["table"][ids].sum()
        return fit + (p["table"] ** 2).sum()

    with sp.Trainer(loss, {"table": TABLE}, sp.optim.SGD(0.1), **on((2, "rows", 1))) as trainer:
        trainer.step(IDS)
        assert_allclose(trainer.params["table"], 0.8 * TABLE - 0.1 * COUNTS)
        assert "'table'" in (note := next(line for line in str(trainer.plan).splitlines() if "dense" in line))
        assert f"test_sparse.py:{loss.__code__.co_firstlineno + 2}" in note
