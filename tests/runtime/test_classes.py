"""A softmax over many classes, with its labels and its gradient, as one loop."""

import numpy as np
import pytest
from allocations import allocations
from plans import every_plan, on
from scipy import special

import sparcel as sp

RNG = np.random.default_rng(0)
LOSSES = {
    "built in": sp.nn.softmax_cross_entropy_with_integer_labels,
    "by index": lambda logits, labels: -sp.nn.log_softmax(logits)[np.arange(len(labels)), labels],
}


@every_plan
@pytest.mark.parametrize("classes", [37, 13_001])
@pytest.mark.parametrize("way", LOSSES)
def test_cross_entropy_against_a_table_equals_scipy(way, classes, plan):
    table, x = RNG.normal(size=(classes, 3)), RNG.normal(size=(360 if classes < 99 else 12, 3))
    labels = np.append(RNG.integers(-classes, classes, len(x) - 2), [0, classes - 1])
    both = sp.value_and_grad(lambda table, x, labels: LOSSES[way](x @ table.T, labels).sum())
    with sp.Job(lambda table, batch: (table, both(table, *batch)), table, **on(plan)) as job:
        loss, gradient = job.step((x, labels))
        with pytest.raises(sp.StepError, match=f"index {classes} is out of range"):
            job.step((x, np.full_like(labels, classes)))
    logs = special.log_softmax(x @ table.T, 1)
    errors = np.exp(logs)
    errors[np.arange(len(x)), labels] -= 1
    np.testing.assert_allclose(loss, -logs[np.arange(len(x)), labels].sum(), rtol=1e-10)
    np.testing.assert_allclose(gradient, errors.T @ x, atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_picked_element_has_numpys_bits_whatever_stands_beside_it(dtype):
    def picked(x, ids):
        return np.take_along_axis(x * 2, ids, -1)

    x, ids = RNG.choice([np.nan, np.inf, -0.0, 0.1], (9, 11, 37)).astype(dtype), RNG.integers(37, size=(9, 11, 1))
    with sp.Job(lambda s, batch: (s, picked(*batch)), ()) as job:
        assert job.step((x, ids)).tobytes() == picked(x, ids).tobytes()


def test_a_long_row_does_not_drift():
    with sp.Job(lambda s, x: (s, (x * 2).sum(1)), ()) as job:
        np.testing.assert_allclose(job.step(np.full((2, 500_003), 0.1, np.float32)), 100_000.6, rtol=2e-7)


@pytest.mark.parametrize("way", LOSSES)
def test_each_replica_holds_its_logits_and_nothing_else_of_their_size(way):
    def loss(p, batch):
        return LOSSES[way](p["table"][batch["ids"]] @ p["w"], batch["labels"]).mean()

    params = {"table": sp.init.normal((50, 8)), "w": sp.init.normal((8, 10_000))}
    batch = dict.fromkeys(("ids", "labels"), np.arange(512) % 50)
    with sp.Trainer(loss, params, sp.optim.SGD(0.1), **on((2, "rows", 1), "table")) as trainer:
        trainer.step(batch)
        with allocations() as allocated:
            trainer.step(batch)
    assert allocated.peak < 1.3 * 512 * 10_000 * 4
