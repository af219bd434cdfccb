"""Bags of many tables, which share their kernel calls, against Python loops."""

from unittest.mock import Mock

import numpy as np
import pytest
from allocations import allocations
from plans import computed, every_plan, fetched, on

import sparcel as sp
from sparcel.graph.tracer import bind
from sparcel.runtime.program import Program

ROWS, EXAMPLES = 40, 11
MODES = ["mean", "sum", "mean", "mean", "sum"]


def make_bag(rng, longest):
    return sp.Ragged.from_lists([rng.integers(ROWS, size=n) for n in rng.integers(longest + 1, size=EXAMPLES)])


def pooling(bag, mode):
    """The matrix that takes a table to its pooled rows."""
    matrix = np.zeros((EXAMPLES, ROWS))
    for k in range(EXAMPLES):
        np.add.at(matrix[k], bag[k], 1 / max(1, len(bag[k])) if mode == "mean" else 1)
    return matrix


@every_plan
@pytest.mark.parametrize(
    ("row", "dtype", "tolerance"), [((9,), "f8", 1e-12), ((), "f4", 1e-4), ((2, 3), "f4", 1e-4), ((8,), "f2", 0.1)]
)
def test_bags_of_many_tables_train_as_their_matrices_do(plan, row, dtype, tolerance):
    def loss(tables, bags):
        return sum(np.sin(sp.nn.bag(*three).astype(float)).sum() for three in zip(tables, bags, MODES, strict=True))

    rng = np.random.default_rng(0)
    tables = [rng.normal(size=(ROWS, *row)).astype(dtype) for _ in MODES]
    bags = [make_bag(rng, longest) for longest in (3, 5, 0, 150, 1)]
    matrices = [*map(pooling, bags, MODES)]
    pooled = [np.tensordot(matrix, table, 1) for matrix, table in zip(matrices, tables, strict=True)]
    with sp.Trainer(loss, tables, sp.optim.SGD(1), **on(plan)) as trainer:
        assert trainer.step(bags) == pytest.approx(np.sin(pooled).sum(), abs=tolerance)
        for found, table, matrix, x in zip(fetched(trainer.params), tables, matrices, pooled, strict=True):
            np.testing.assert_allclose(found, table - np.tensordot(matrix.T, np.cos(x), 1), atol=tolerance)
        programs = [Program(graph, Mock()) for graph in trainer.plan.subgraphs.values()]
    shared = {step.nodes[0].op for program in programs for step in program.instructions if len(step.nodes) > 1}
    assert "Repeat" in shared


@every_plan
@pytest.mark.parametrize(("row", "dtype"), [((9,), "f8"), ((), "f4"), ((2, 3), "f4"), ((8,), "f2")])
def test_ties_share_the_gradient_of_a_bags_maximum_which_each_replica_finds_alone(plan, row, dtype):
    def loss(table, bag):
        return sp.nn.bag(table, bag, "max").astype(float).sum()

    rng = np.random.default_rng(0)
    table, bag = rng.integers(-4, 2, size=(ROWS, *row)).astype(dtype), make_bag(rng, 5)
    filled, wanted = [ids for ids in map(bag.__getitem__, range(EXAMPLES)) if len(ids)], table.astype(float)
    assert len(filled) < EXAMPLES
    for ids in filled:
        best = table[ids] == table[ids].max(0)
        np.subtract.at(wanted, ids, best / best.sum(0))
    with sp.Trainer(loss, table, sp.optim.SGD(1), **on(plan)) as trainer:
        assert trainer.step(bag) == sum(table[ids].max(0).sum() for ids in filled)
        np.testing.assert_allclose(fetched(trainer.params), wanted, atol=9 * np.finfo(dtype).eps)
        assert not [node for node in trainer.plan.graph.nodes if node.attrs.get("reducer") == "Maximum"]


@pytest.mark.parametrize("dtype", ["i1", "u8", "?", "f4"])
def test_the_maximum_of_a_bag_takes_any_dtype_and_keeps_nan(dtype):
    table = np.array([[0, 1], [1, np.nan if dtype == "f4" else 0]], dtype)
    bag = sp.Ragged.from_lists([[], [0], [1, 0], []])
    wanted = np.array([table[0] * 0, table[0], table.max(0), table[0] * 0])
    with sp.Job(lambda table, bag: (table, sp.nn.bag(table, bag, "max")), table) as job:
        np.testing.assert_array_equal(job.step(bag), wanted)
    np.testing.assert_array_equal(sp.nn.bag(table, bag, "max"), wanted)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_each_table_of_a_shared_call_has_its_own_weights(mode):
    def pooled(tables, batch):
        return [sp.nn.bag(table, bag, mode, weights) for table, (bag, weights) in zip(tables, batch, strict=True)]

    rng = np.random.default_rng(0)
    tables, bags = list(rng.normal(size=(3, ROWS, 8))), [make_bag(rng, longest) for longest in (4, 9, 2)]
    batch = [(bag, sp.Ragged(rng.normal(size=len(bag.values)), bag.offsets)) for bag in bags]
    with sp.Job(lambda tables, batch: (tables, pooled(tables, batch)), tables) as job:
        for found, table, (bag, weights) in zip(job.step(batch), tables, batch, strict=True):
            sums = np.array([weights[k] @ table[bag[k]] for k in range(EXAMPLES)])
            np.testing.assert_allclose(found, sums / (bag.lengths.clip(1)[:, None] if mode == "mean" else 1))
        steps = Program(job.plan.subgraphs["cpu:0"], Mock()).instructions
    assert [len(step.nodes) for step in steps if step.nodes[0].op == "SegmentSum"] == [3]


def test_computed_tables_are_freed_one_by_one():
    def step(table, bag):
        return table, [sp.nn.bag(table @ np.diag(np.full(16, k + 1.0)), bag) for k in range(20)]

    table, bag = np.ones((10_000, 16)), sp.Ragged.from_lists([[1, 2], [3]])
    with sp.Job(step, table) as job:
        job.step(bag)
        with allocations() as found:
            assert job.step(bag)[19][:, 0].tolist() == [40, 20]
    assert found.peak < 5 * table.nbytes


@pytest.mark.parametrize(
    ("dtype", "pooled"),
    [("f2", lambda table, bag: sp.nn.bag(table, bag, "mean")), ("f4", lambda table, bag: table[bag][bag] @ table.T)],
    ids=["float16 rows", "a lookup in a lookup"],
)
def test_rows_that_must_be_copied_are_copied_one_table_at_a_time(dtype, pooled):
    tables, ids = [np.ones((9, 256), dtype)] * 16, np.zeros(1000, int)
    batch = sp.Ragged(ids, [0, 1000]) if dtype == "f2" else ids
    with sp.Job(lambda tables, batch: (tables, [pooled(table, batch) for table in tables]), tables) as job:
        job.step(batch)
        with allocations() as found:
            np.testing.assert_array_equal(job.step(batch)[-1], pooled(tables[-1], batch))
    assert found.peak < len(tables) / 2 * len(ids) * 256 * 4


def test_bags_of_looked_up_rows_copy_them_one_table_at_a_time_and_the_plan_counts_that():
    def pooled(tables, batch):
        return [sp.nn.bag(table[ids], bag) for table, (ids, bag) in zip(tables, batch, strict=True)]

    tables, batch = [np.ones((9, 512))] * 16, [(np.zeros(1000, int), sp.Ragged.from_lists([[1, 2], [3]]))] * 16
    with sp.Job(lambda tables, batch: (tables, pooled(tables, batch)), tables) as job:
        job.step(batch)
        with allocations() as found:
            np.testing.assert_array_equal(job.step(batch), pooled(tables, batch))
        assert found.peak < 3 * 1000 * 512 * 8
        assert job.plan.estimate.memory["cpu:0"] > 1000 * 512 * 8


def test_the_mean_of_integers_is_a_float():
    table, bag = np.full((3, 2), 100, np.int8), sp.Ragged.from_lists([[0] * 200, []])
    with sp.Job(lambda table, bag: (table, sp.nn.bag(table, bag, "mean")), table) as job:
        assert job.step(bag).tolist() == sp.nn.bag(table, bag, "mean").tolist() == [[100, 100], [0, 0]]


@pytest.mark.parametrize(
    ("op", "counts", "cause"),
    [
        ("SegmentSum", [1, 1, 2], "runs of 4 rows in all do not cover 3"),
        ("SegmentSum", [4, -1, 0], "do not cover"),
        ("SegmentMax", [1, 1, 2], "runs of 4 rows in all do not cover 3"),
        ("SegmentMax", [4, -1, 0], "do not cover"),
        ("Repeat", [4, -1, 0], "negative"),
        ("Repeat", [2**63 - 1, 2**63 - 1, 3], "more rows than any memory"),
    ],
)
def test_bad_counts_are_put_down_to_their_own_node(op, counts, cause):
    def step(x, batch):
        good = bind(op, x, batch[0])
        return x, (good, bind(op, x, batch[1]))

    line = step.__code__.co_firstlineno + 2
    with sp.Job(step, np.ones((3, 2))) as job, pytest.raises(sp.StepError, match=f"{cause}.*:{line}"):
        job.step([np.array([2, 0, 1]), np.array(counts)])


@pytest.mark.parametrize("rows", [(1, 1), (1, 2), (2, 1)])
def test_a_single_row_that_is_repeated_may_share_a_call(rows):
    def repeated(xs, counts):
        return [np.repeat(x, n) for x, n in zip(xs, counts, strict=True)]

    arrays = [np.arange(1.0, n + 1) for n in rows], [np.array([2, 0][:n]) for n in rows]
    np.testing.assert_equal(computed(repeated, *arrays), repeated(*arrays))
