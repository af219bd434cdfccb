"""Views and joins of looked-up rows, against NumPy and finite differences."""

import numpy as np
import pytest
from allocations import allocations

import sparcel as sp
from sparcel.graph import by_address

RNG = np.random.default_rng(0)
VIEWS = {
    "a stack": lambda a, b: np.stack([a, b, a], 1),
    "a stack on the last axis": lambda a, b: np.stack([a, b], -1),
    "joined examples": lambda a, b: a.reshape(-1, 16) * b.reshape(-1, 16),
    "joined rows": lambda a, b: a.reshape(len(a), -1) + b.reshape(len(b), -1),
    "a new axis": lambda a, b: a[:, None] * b[:, :, None],
    "a sum, whose gradient is a broadcast": lambda a, b: a.sum(1) + b.mean(1),
    "halves": lambda a, b: a[..., :8] * b[..., 8:] - a[..., 8:] * b[..., :8],
    "a bias first": lambda a, b: a[..., 0] + (a[..., 1:] * b[..., 1:]).sum(-1),
    "a bias last": lambda a, b: (a[..., :-1] * b[..., :-1]).sum(-1) + a[..., -1],
    "one against the others": lambda a, b: (b[:, 0] * a[:, 0]).sum(-1)[:, None] - (b[:, :1] * a[:, 1:]).sum(-1),
    "each position": lambda a, b: a[:, 0] * b[:, 2] + a[:, 2] * b[:, 1] - np.tanh(a[:, 1]) * b[:, 0],
    "neighbours": lambda a, b: a[:, 1:] * a[:, :-1] + b[:, ::-2],
    "spaced columns": lambda a, b: a[..., ::2] * b[..., :7:-1],
    "some examples": lambda a, b: a[100:, 1] * b[:-100, 2],
    "joined columns": lambda a, b: np.concatenate([a[..., 16:], b[..., 3:9], a[..., :5]], -1),
    "slices of slices": lambda a, b: a[:, 1:][..., 1:][:, 0][:, 2:][:, :-1][:, 4:] * b[:, 0, :8],
    "joined positions": lambda a, b: np.concatenate([a[:, :1], b, a[:, ::-1]], 1)[:, 1:] * b[:, :1],
    "joined into a product": lambda a, b: np.concatenate([a, b[:, :0], b], 1).reshape(800, -1) @ np.arange(96.0),
    "tiled": lambda a, b: np.tile(a[:, :1], (1, 3, 1)) * b + np.repeat(b[:, 2:], 3, 1),
    "time first": lambda a, b: (a.transpose(1, 0, 2) * b[:, 0]).sum(-1),
    "columns first": lambda a, b: a.T * b.transpose(2, 1, 0),
    "joined on the first axis": lambda a, b: np.stack([a, b]).mean(0) + np.concatenate([b, a])[400:1200],
    "scanned": lambda a, b: sp.scan(lambda h, x: (np.tanh(h) * x, ()), b[:, 0, 1:], a[..., 1:].swapaxes(0, 1))[0],
    "one row": lambda a, b: a[5, 1] * b,
    "into a product": lambda a, b: a[:, 0, 4:] @ b[:12, 1] + a[:, 1],
    "a lookup among them": lambda a, b: a[:, 1, 2:][np.arange(800) // 3] * b[:, 0, :14],
}


@pytest.fixture(autouse=True)
def _even_small_views_go_by_address(monkeypatch):
    monkeypatch.setattr(by_address, "_FEWEST_ELEMENTS", 1)


@pytest.mark.parametrize("layout", ["single", "rows", "mirrored"])
@pytest.mark.parametrize("name", VIEWS)
def test_views_of_rows_train_as_in_numpy(name, layout):
    tables, ids = list(RNG.normal(size=(2, 50, 16))), list(RNG.integers(50, size=(2, 800, 3)))

    def loss(p, ids):
        return np.mean(VIEWS[name](p[0][ids[0]], p[1][ids[1]]) ** 2)

    options = {"devices": sp.Cluster.inline(2), "strategy": sp.Strategy(2, layouts={"*": layout})}
    with sp.Trainer(loss, tables, sp.optim.SGD(1), **options) as trainer:
        assert trainer.step(ids) == pytest.approx(loss(tables, ids))
        gradients = [old - new for old, new in zip(tables, trainer.params, strict=True)]
    way = RNG.normal(size=(2, 50, 16))
    slope = (loss(tables + 1e-6 * way, ids) - loss(tables - 1e-6 * way, ids)) / 2e-6
    assert (gradients * way).sum() == pytest.approx(slope, rel=1e-6)


OUTPUTS = {
    "a reshape": lambda rows: rows.reshape(-1, rows.shape[-1]),
    "a position": lambda rows: rows[:, 1],
    "columns": lambda rows: rows[..., 1:],
    "examples": lambda rows: rows[1:, None],
    "a join": lambda rows: np.concatenate([rows, rows[:, ::-1]], 1),
}


@pytest.mark.parametrize("shape", [(9,), (9, 16), (9, 2, 16)], ids=["numbers", "rows", "matrices"])
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_view_that_is_an_output_keeps_the_values_from_before_the_update(name, shape):
    view = OUTPUTS[name]
    table, ids, optimizer = RNG.normal(size=shape), RNG.integers(9, size=(3000, 2)), sp.optim.SGD(1)

    def step(table, ids):
        rows = table[ids]
        gradient = sp.SparseRows(ids.ravel(), rows.reshape(-1, *shape[1:]), shape)
        return optimizer.update(table, gradient, optimizer.init(table))[0], view(rows)

    with sp.Job(step, table) as job:
        np.testing.assert_array_equal(job.step(ids), view(table[ids]), strict=True)
        np.testing.assert_allclose(job.state, (table.T * (1 - np.bincount(ids.ravel(), minlength=9))).T)


def test_joined_rows_as_a_gradient_are_those_from_before_the_update():
    table, optimizer = RNG.normal(size=(600, 32)), sp.optim.SGD(1)
    ids = RNG.permutation(600).reshape(300, 2)  # none repeats, so the merge copies no row

    def step(table, ids):
        gradient = sp.SparseRows(ids, np.stack([table[ids[:, 1]], table[ids[:, 0]]], 1), table.shape)
        return optimizer.update(table, gradient, optimizer.init(table))[0], ()

    with sp.Job(step, table) as job:
        job.step(ids)
        np.testing.assert_allclose(job.state[ids], table[ids] - table[ids[:, ::-1]])


@pytest.mark.parametrize("lists", [[[1, 2, 1], [], [0]], [[], [], []]], ids=["some", "none"])
def test_columns_of_ragged_rows_equal_numpy(lists):
    table, bags = RNG.normal(size=(3, 20)), sp.Ragged.from_lists(lists)

    def step(table, bags):
        rows = sp.nn.lookup(table, bags.values, padding=0)[:, None]
        return table, rows[..., 10:] * rows[..., :10]

    with sp.Job(step, table) as job:
        np.testing.assert_array_equal(job.step(bags), step(table, bags)[1], strict=True)


def measured_step(job, batch):
    job.step(batch)
    with allocations() as allocated:
        found = job.step(batch)
    return found, allocated.peak


def test_sliced_and_joined_rows_are_neither_copied_nor_counted():
    table, ids = RNG.normal(size=(50, 256)), RNG.integers(50, size=(2000, 2))

    def step(table, ids):
        rows = np.stack([table[ids[:, 0]], table[ids[:, 1]]], 1)
        return table, (rows[:, 0, :128] * rows[:, 1, 128:]).sum(-1)

    with sp.Job(step, table) as job:
        found, peak = measured_step(job, ids)
        assert max(peak, *job.plan.estimate.memory.values()) < table[ids].nbytes / 8
    np.testing.assert_allclose(found, step(table, ids)[1])


READERS = {
    "an output": lambda x: x[:, 0],
    "a sum of all": lambda x: x[:, 1:].sum(),
    "short rows": lambda x: x[..., :1].sum(1),
    "a join with a result": lambda x: np.concatenate([x[:, :2], x[:, :1] * 2], 1).sum(),
    "a branch": lambda x: sp.cond(x[0, 0, 0] > 0, np.sum, np.max, x[:, 1]),
    "a scan": lambda x: sp.scan(lambda total, row: (total + row, ()), np.zeros((1000, 32)), x.swapaxes(0, 1))[0],
}


@pytest.mark.parametrize("name", READERS)
def test_the_estimate_counts_the_copy_that_a_reader_of_a_view_needs(name):
    table, ids = RNG.normal(size=(50, 32)), RNG.integers(50, size=(1000, 40))
    with sp.Job(lambda table, ids: (table, READERS[name](table[ids])), table) as job:
        found, peak = measured_step(job, ids)
        assert peak < 1.2 * max(job.plan.estimate.memory.values())
    np.testing.assert_allclose(found, READERS[name](table[ids]))
