"""A sparse gradient's pairs: one for rows that are looked up twice, and one for each slice of rows read in parts."""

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


def merged_ids(loss, table, batch):
    optimizer = sp.optim.Adagrad(0.1)
    step = sp.trace(
        lambda t, slots, b: optimizer.update(t, sp.grad(loss)(t, b), slots), table, optimizer.init(table), batch
    )
    (update,) = [node for node in simplify(step).nodes if node.op == "SparseApply"]
    return sorted(ids.shape for ids in operands(update.inputs, update.attrs["rule"])[2][::2])


def test_each_array_of_ids_is_merged_once():
    assert merged_ids(loss, TABLE, BATCH) == [(11,), (11, 3)]


@pytest.mark.parametrize("limit", [None, 2.0])
@pytest.mark.parametrize("layout", ["single", "rows", "mirrored"])
def test_the_update_is_that_of_the_whole_gradient(layout, limit):
    whole = gradient(TABLE, BATCH)
    whole *= limit / np.linalg.norm(whole) if limit else 1
    with sp.Trainer(loss, TABLE, sp.optim.SGD(0.1), clip_norm=limit, **on((3, layout, 1))) as trainer:
        trainer.step(BATCH)
        np.testing.assert_allclose(trainer.params, TABLE - 0.1 * whole, atol=1e-7)


def scores(table, ids):
    rows = table[ids]
    return (rows[:, :1] * rows[:, 1:]).sum() / 4 + (table[ids][:, 1:] * rows[:, :1]).sum() * 0.75


def test_large_slices_of_rows_are_merged_without_being_joined():
    assert merged_ids(scores, TABLE, np.zeros((600, 5), int)) == [(600, 1), (600, 4)]
    assert merged_ids(scores, TABLE, np.zeros((6, 5), int)) == [(6, 5)]


@pytest.mark.parametrize("limit", [None, 2.0])
@pytest.mark.parametrize("plan", [(1, "single", 1), (3, "single", 1), (3, "rows", 2), (2, "mirrored", 1)], ids=str)
def test_the_update_from_slices_is_that_of_the_whole_gradient(plan, limit):
    ids, whole = RNG.integers(30, size=(601, 5)), np.zeros_like(TABLE)
    np.add.at(whole, ids[:, 0], TABLE[ids[:, 1:]].sum(1))
    np.add.at(whole, ids[:, 1:], TABLE[ids[:, :1]])
    whole *= limit / np.linalg.norm(whole) if limit else 1
    with sp.Trainer(scores, TABLE, sp.optim.SGD(0.1), clip_norm=limit, **on(plan)) as trainer:
        trainer.step(ids)
        np.testing.assert_allclose(trainer.params, TABLE - 0.1 * whole, atol=1e-6)


def test_a_row_that_no_slice_reads_is_still_touched():
    ids, decaying = np.tile([1, 2, 3], (600, 1)), sp.optim.Adam(0.1, weight_decay=1)
    with sp.Trainer(lambda t, ids: ((rows := t[ids])[:, 0] * rows[:, 1]).sum(), TABLE, decaying) as trainer:
        trainer.step(ids)
        np.testing.assert_allclose(trainer.params[[3, 4]], TABLE[[3, 4]] * [[0.9], [1]])
