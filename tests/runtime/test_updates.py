"""Updates of rows, by compiled rules and merges, against the same functions run by NumPy."""

import numpy as np
import pytest

import sparcel as sp
from sparcel.runtime.updates import CompiledRule

ROWS = 30


def by_frequency(rows, grad, seen, step):
    return rows - grad / np.sqrt(seen + 1)[:, None], seen + 1


def since_last_seen(rows, grad, last, step):
    return rows * 0.9 ** (step - last)[:, None] - grad, np.full_like(last, step)


def on_a_sphere(rows, grad, slot, step):
    along = np.vecdot(rows, grad) + np.einsum("nd,nd->n", grad, grad) + grad @ np.linspace(0, 1, grad.shape[1])
    return rows - grad + rows * along[:, None] / 99, slot


def by_signs(rows, grad, slot, step):
    agrees = rows * grad > 0
    return np.where(agrees.any(1)[:, None], rows - grad, rows) + agrees.all(1)[:, None], slot + agrees.sum(1)


def in_a_byte(rows, grad, slot, step):
    levels = np.clip(np.rint(grad * 9), -127, 127).astype(np.int8)
    extremes = levels.max(1) + levels.min(1) + levels.astype(np.uint64).min(1) + (levels != 0).prod(1)
    return rows - levels / 9, np.maximum(slot, extremes > 0)


@pytest.mark.parametrize("width", [1, 3, 21, 5000])
@pytest.mark.parametrize("update", [by_frequency, since_last_seen, on_a_sphere, by_signs, in_a_byte])
def test_a_rule_with_counts_or_dot_products_is_one_loop(update, width):
    rng, rule = np.random.default_rng(0), sp.optim.Rule(lambda p: np.zeros(len(p), np.int64), update)
    table, slot = rng.normal(size=(ROWS, width)), np.zeros(ROWS, np.int64)
    with sp.Trainer(lambda t, b: (t[b[0]] * b[1]).sum(), table.copy(), rule) as trainer:
        for step in range(3):
            ids, grad = rng.permutation(ROWS)[:20], rng.normal(size=(20, width))
            trainer.step((ids, grad))
            table[ids], slot[ids] = update(table[ids], grad, slot[ids], step)
        (node,) = (node for node in trainer.plan.graph.nodes if node.op == "SparseApply")
        assert CompiledRule(node.attrs["rule"]).loop
        np.testing.assert_allclose(trainer.params, table, rtol=1e-9, atol=1e-9)
        np.testing.assert_array_equal(trainer._job.state["optimizer"]["slots"][""], slot)


def test_a_product_across_a_square_row_is_not_taken_for_a_dot_product():
    def update(rows, grad, slots, step):
        return rows - np.einsum("nab,nba->n", rows, grad)[:, None, None], slots

    table, grad = np.random.default_rng(0).normal(size=(2, ROWS, 3, 3))
    with sp.Trainer(lambda t, b: (t[b[0]] * b[1]).sum(), table, sp.optim.Rule(lambda _: (), update)) as trainer:
        trainer.step((np.arange(ROWS), grad))
        np.testing.assert_allclose(trainer.params, update(table, grad, (), 0)[0])


@pytest.mark.parametrize("layout", ["single", "rows", "mirrored"])
@pytest.mark.parametrize(("dtype", "row"), [(np.int64, ()), (np.int64, (11,)), (np.uint8, (3,)), (np.int32, ())])
def test_tables_of_integers_add_up_exactly_and_are_read_back_in_the_step(dtype, row, layout):
    def step(state, batch):
        (sums, largest), (ids, numbers) = map(np.copy, state), batch
        np.add.at(sums, ids, numbers)
        np.maximum.at(largest, ids, numbers)
        return (sums, largest), (sums[ids + 1], largest[ids + 1])

    rng, state = np.random.default_rng(0), (np.ones((40_000, *row), dtype),) * 2
    strategy = sp.Strategy(2, layouts={"*": layout})
    with sp.Job(step, state, devices=sp.Cluster.inline(2), strategy=strategy) as job:
        for _ in range(2):
            numbers = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3000, *row), dtype)
            batch = rng.zipf(1.3, 3000) % 39_999, numbers
            state, wanted = step(state, batch)
            np.testing.assert_array_equal(job.step(batch), wanted, strict=True)
        np.testing.assert_array_equal([*map(np.asarray, job.state)], state, strict=True)
