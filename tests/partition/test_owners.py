"""Ragged values that are read and summed by their example's position, against a loop over the examples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plans import every_plan, fetched, on, ops_in
from scipy import special

import sparcel as sp

RNG = np.random.default_rng(0)
EXAMPLES = 12
TABLE = RNG.normal(size=(30, 4))
SEEN = sp.Ragged.from_lists([RNG.integers(30, size=n) for n in (0, 3, 1, 0, 0, 7, 2, 2, 5, 1, 4, 0)])


def attending(table, batch):
    query, rows = table[batch["item"]], table[batch["seen"].values]
    owners = np.repeat(sp.asarray(np.arange(len(query))), batch["seen"].lengths)
    scores = (rows * query[owners]).sum(-1, keepdims=True)
    top, total, pooled = np.full_like(query[:, :1], -1e9), np.full_like(query[:, :1], 1e-30), np.zeros_like(query)
    np.maximum.at(top, owners, scores)
    weights = np.exp(scores - top[owners])
    np.add.at(total, owners, weights)
    np.add.at(pooled, owners, weights / total[owners] * rows)
    return np.sin(pooled).sum()


def one_by_one(table, batch):
    pairs = ((table[item], table[batch["seen"][k]]) for k, item in enumerate(batch["item"]))
    return sum(np.sin(special.softmax(rows @ query) @ rows).sum() for query, rows in pairs if len(rows))


@every_plan
def test_each_replica_attends_to_its_own_histories(plan):
    batch, nudge = {"item": RNG.integers(30, size=EXAMPLES), "seen": SEEN}, RNG.normal(size=TABLE.shape) * 1e-6
    with sp.Trainer(attending, TABLE, sp.optim.SGD(1), **on(plan)) as trainer:
        assert trainer.step(batch) == pytest.approx(one_by_one(TABLE, batch))
        slope = (one_by_one(TABLE + nudge, batch) - one_by_one(TABLE - nudge, batch)) / 2
        assert np.vdot(TABLE - fetched(trainer.params), nudge) == pytest.approx(slope)
        assert not {"Scatter", "ScatterMax"} & ops_in(trainer.plan)
        assert not [node for node in trainer.plan.graph.nodes if node.op == "Combine" and node.outputs[0].shape]


@pytest.mark.parametrize(
    ("positions", "rows", "padding"),
    [
        (np.arange(EXAMPLES)[::-1], EXAMPLES, None),
        (np.arange(EXAMPLES), EXAMPLES + 1, None),
        (np.arange(EXAMPLES), EXAMPLES, 5),
    ],
    ids=["another order", "more rows", "padding"],
)
def test_other_ids_are_taken_as_they_are(positions, rows, padding):
    def step(x, seen):
        ids, sums = np.repeat(sp.asarray(positions), seen.lengths), np.zeros_like(x)
        np.add.at(sums, ids, sp.nn.lookup(x * 2, ids, padding))
        return x, sums

    with sp.Job(step, TABLE[:rows], **on((2, "mirrored", 1))) as job:
        assert_allclose(job.step(SEEN), step(TABLE[:rows], SEEN)[1])


@pytest.mark.parametrize("inside", ["scan", "cond"])
def test_a_loop_and_a_branch_sum_by_run_too(inside):
    def loss(table, batch):
        query, rows = table[batch["item"]], table[batch["seen"].values]
        owners = np.repeat(sp.asarray(np.arange(EXAMPLES)), batch["seen"].lengths)

        def hop(x):
            sums = np.zeros_like(x)
            np.add.at(sums, owners, rows * x[owners])
            return np.tanh(sums + x)

        if inside == "cond":
            return sp.cond(query.sum() < 99, lambda: hop(query), lambda: query).sum()
        return sp.scan(lambda x, _: (hop(x), None), query, np.arange(3))[0].sum()

    batch = {"item": np.arange(EXAMPLES), "seen": SEEN}
    with sp.Trainer(loss, TABLE, sp.optim.SGD(1), **on((2, "rows", 1))) as trainer:
        assert trainer.step(batch) == pytest.approx(loss(TABLE, batch))
        assert_allclose(fetched(trainer.params), TABLE - np.asarray(sp.grad(loss)(TABLE, batch)))
        assert "Scatter" not in ops_in(trainer.plan)
