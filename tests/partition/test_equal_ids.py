"""Rows that are looked up twice, as a penalty does, have one gradient to merge and send."""

import numpy as np
import pytest
from plans import on

import sparcel as sp
from sparcel.graph.ops.update import operands
from sparcel.graph.simplify import simplify

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(30, 4))
BATCH = {"ids": RNG.integers(30, size=(11, 3)), "others": RNG.integers(30, size=11), "scale": RNG.normal(size=11)}


def loss(table, b):
    scores = table[b["ids"]].sum((1, 2)) * b["scale"]
    return scores.sum() + table[b["others"]].sum() + (table[b["ids"]] ** 2).sum() + np.sin(table[b["ids"]]).sum()


def gradient(table, b):
    found, rows = np.zeros_like(table), table[b["ids"]]
    np.add.at(found, b["ids"], b["scale"][:, None, None] + 2 * rows + np.cos(rows))
    np.add.at(found, b["others"], 1)
    return found


def test_each_array_of_ids_is_merged_once():
    optimizer = sp.optim.Adagrad(0.1)
    step = sp.trace(
        lambda t, slots, b: optimizer.update(t, sp.grad(loss)(t, b), slots), TABLE, optimizer.init(TABLE), BATCH
    )
    (update,) = [node for node in simplify(step).nodes if node.op == "SparseApply"]
    assert sorted(ids.shape for ids in operands(update.inputs, update.attrs["rule"])[2][::2]) == [(11,), (11, 3)]


@pytest.mark.parametrize("limit", [None, 2.0])
@pytest.mark.parametrize("layout", ["single", "rows", "mirrored"])
def test_the_update_is_that_of_the_whole_gradient(layout, limit):
    whole = gradient(TABLE, BATCH)
    whole *= limit / np.linalg.norm(whole) if limit else 1
    with sp.Trainer(loss, TABLE, sp.optim.SGD(0.1), clip_norm=limit, **on((3, layout, 1))) as trainer:
        trainer.step(BATCH)
        np.testing.assert_allclose(trainer.params, TABLE - 0.1 * whole, atol=1e-7)
