"""Two ways to write one model get equally good plans."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plans import on

import sparcel as sp

RNG, ROWS = np.random.default_rng(0), 400
TABLE = RNG.normal(size=(ROWS, 4))
BATCH = {
    "y": RNG.integers(ROWS, size=48),
    "history": RNG.integers(ROWS, size=(48, 20)),
    "bag": sp.Ragged.from_lists([RNG.integers(ROWS, size=n) for n in RNG.integers(9, size=48)]),
}


def sent(plan):
    values = [x for graph in plan.subgraphs.values() for n in graph.nodes if n.op == "Send" for x in n.inputs]
    return sum(np.prod([size or 100 for size in x.shape]) for x in values)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("t[history][history % 3 > 0]", "t[history][np.where(history % 3 > 0)]"),
        ("t[history][y > 99, 1:]", "t[history][np.flatnonzero(y > 99), 1:]"),
        ("sp.nn.bag(t, bag)", "sp.nn.bag(t, sp.Ragged(bag.values % ROWS, bag.offsets))"),
        ("t[y].repeat(bag.lengths, 0) * t[bag.values]", "t[y].repeat(np.diff(bag.offsets), 0) * t[bag.values]"),
        (
            "sp.nn.softmax_cross_entropy_with_integer_labels(t[y] @ t.T, y)",
            "sp.nn.softmax_cross_entropy(t[y] @ t.T, sp.nn.one_hot(y, ROWS) * 0.5 * 2)",
        ),
    ],
)
def test_a_spelling_sends_no_more_and_runs_nothing_whole(usual, other):
    found = []
    for code in usual, other:

        def loss(t, batch, code=code):
            return np.sum(np.sin(eval(code, globals(), {"t": t, **batch})))

        with sp.Trainer(loss, TABLE, sp.optim.SGD(1), **on((3, "rows", 1))) as trainer:
            assert_allclose(trainer.step(BATCH), loss(TABLE, BATCH))
            assert "running whole" not in str(trainer.plan)
            found.append((np.asarray(trainer.params), sent(trainer.plan)))
    assert_allclose(found[1][0], found[0][0])
    assert found[1][1] <= 1.5 * found[0][1]


def test_positions_index_an_array_that_their_mask_does_not_fit():
    job = sp.Job(lambda state, y: (state, np.tile(y, 2)[np.nonzero(y > 99)]), 0)
    with job:
        assert_allclose(job.step(BATCH["y"]), BATCH["y"][BATCH["y"] > 99])


def test_a_table_at_the_positions_of_a_mask_keeps_its_sparse_gradient():
    with sp.Trainer(lambda t, mask: t[np.nonzero(mask)].sum(), np.zeros(3), sp.optim.SGD(1, momentum=0.9)) as trainer:
        list(trainer.run(np.eye(3, dtype=bool)))
        assert_allclose(trainer.params, -np.ones(3))


def test_a_variable_that_is_looked_up_after_its_update_is_divided_to_fit():
    def step(average, ids):
        average = 0.5 * average + 1
        return average, average[ids]

    with sp.Job(step, sp.init.zeros((100_000, 32)), devices=sp.Cluster.inline(4, memory="10MiB")) as job:
        assert_allclose([*job.run([np.arange(8)] * 2)][1], np.full((8, 32), 1.5))
        assert job.plan.layouts == {"state": "rows"}
