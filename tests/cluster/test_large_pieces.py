"""A large table lies row by row beside its slots. Here every table counts as large."""

from itertools import combinations

import numpy as np
import pytest
from allocations import allocations
from plans import every_plan, on

import sparcel as sp
from sparcel.cluster import variables
from sparcel.runtime import store

RNG = np.random.default_rng(0)
every_row = pytest.mark.parametrize("row", [(), (5,), (2, 3)], ids=str)


@pytest.fixture(autouse=True)
def stores(monkeypatch):
    made, start = [], store.Store.__init__
    monkeypatch.setattr(variables, "LARGE_PIECE", 0)
    monkeypatch.setattr(store.Store, "__init__", lambda self: made.append(self) or start(self))
    return made


def side_by_side(device):
    return sum(np.may_share_memory(*pair) for pair in combinations(device.arrays.values(), 2))


def loss(table, ids):
    """A short batch has a penalty on the whole table, so its update is dense."""
    return np.sin(table[ids]).sum() + (0 if len(ids) > 3 else np.square(table).sum())


@every_plan
@every_row
def test_sparse_and_then_dense_updates_are_numpys(row, plan, stores, tmp_path):
    table, adam = RNG.normal(size=(60_000, *row)), sp.optim.Adam(0.1)
    wanted, slots = table, adam.init(table)
    with sp.Trainer(loss, table, adam, **on(plan)) as trainer:
        for count in (9, 9, 3, 9):
            ids = RNG.integers(12, size=count)
            trainer.step(ids)
            wanted, slots = adam.update(wanted, sp.grad(loss)(wanted, ids), slots)
            trainer.save(tmp_path / "saved")
            assert max(map(side_by_side, stores)) == 3
        np.testing.assert_allclose(trainer.params, wanted, 1e-9, 1e-12)
        trainer.step(ids)
        trainer.restore(tmp_path / "saved")
        np.testing.assert_allclose(trainer.params, wanted, 1e-9, 1e-12)


@every_row
def test_a_step_does_not_copy_the_table(row, stores):
    table, ids = RNG.normal(size=(200_000, *row)), np.arange(9)
    with sp.Trainer(loss, table, sp.optim.Adagrad(0.1), devices=sp.Cluster.inline(1)) as trainer:
        trainer.step(ids)
        with allocations() as memory:
            trainer.step(ids)
        assert side_by_side(stores[0]) == 1 and memory.peak < table.nbytes / 4


@pytest.mark.parametrize(
    ("dtype", "width", "optimizer", "pairs"),
    [("f2", 5, sp.optim.Adam(0.1), 1), ("f4", 5, sp.optim.RowwiseAdagrad(0.1), 0), ("f4", 256, sp.optim.Adam(0.1), 0)],
)
def test_long_rows_and_slots_of_another_type_lie_apart(dtype, width, optimizer, pairs, stores):
    table, ids = RNG.normal(size=(20, width)).astype(dtype), np.arange(9)
    wanted, _ = optimizer.update(table, sp.grad(loss)(table, ids), optimizer.init(table))
    with sp.Trainer(loss, table, optimizer, devices=sp.Cluster.inline(1)) as trainer:
        trainer.step(ids)
        np.testing.assert_allclose(trainer.params, wanted, 2e-3, 1e-6)
        assert side_by_side(stores[0]) == pairs
