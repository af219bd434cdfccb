"""Users' update rules as compiled loops, against the same rules run by NumPy."""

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
