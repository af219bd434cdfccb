"""float16 in compiled code, against NumPy's own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plans import every_plan, on

import sparcel as sp
from sparcel.runtime import halves, lanes

RNG = np.random.default_rng(0)
EVERY = np.arange(1 << 16).astype(np.uint16).view(np.float16)


@pytest.fixture(params=[True, False], ids=["as the processor can", "without its instructions"])
def any_processor(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(lanes, "_converts_halves", lambda: False)
    halves._loop.cache_clear()
    yield
    halves._loop.cache_clear()


@pytest.mark.parametrize("width", [1, 5, 16, 35])
def test_every_number_is_widened_exactly_and_every_tie_is_rounded_as_numpy_does(width, any_processor):
    x = np.resize(EVERY, (-(-EVERY.size // width), width))
    assert_array_equal(halves.recast(x, lanes.SINGLE), x.astype(np.float32), strict=True)
    with np.errstate(all="ignore"):
        ties = (x.astype(np.float32) + np.nextafter(x, np.float16(np.inf))) / 2
        for wide in (ties, np.nextafter(ties, np.float32(0)), ties * 1.001, ties[::-1, ::-1] * 3):
            assert_array_equal(halves.recast(wide, lanes.HALF), wide.astype(np.float16), strict=True)


@pytest.mark.parametrize("shape", [(-1,), (-1, 64), (-1, 2)])
def test_arithmetic_rounds_after_each_op(shape, any_processor):
    def compute(x, y, counts, wide):
        z = np.where(x > y, x * y + x, np.sqrt(abs(x)) / y - counts.astype(np.float16))
        return z, np.maximum(z, x).astype(np.float64) * 3, np.isfinite(z) & z.astype(bool), wide.astype(np.float16) * x

    x, y = EVERY.reshape(shape), RNG.permutation(EVERY).reshape(shape)
    just_past_a_tie = np.full(x.shape, 1 + 2.0**-11 + 2.0**-40)  # by way of float32 it would be rounded down
    batch = (x, y, RNG.integers(-70_000, 70_000, x.shape), just_past_a_tie)
    with sp.Job(lambda s, b: (s, compute(*b)), ()) as job, np.errstate(all="ignore"):
        for ours, numpys in zip(job.step(batch), compute(*batch), strict=True):
            assert_array_equal(ours, numpys, strict=True)


@every_plan
@pytest.mark.parametrize("optimizer", [sp.optim.Adagrad(0.5), sp.optim.Adam(0.1, lazy=False)], ids=["sparse", "dense"])
def test_a_table_trains_as_on_plain_arrays(plan, optimizer):
    def loss(table, b):
        rows = table[b["ids"]] + sp.nn.bag(table, b["bag"]) + sp.nn.bag(table, b["bag"], "max")
        return np.sum((rows.astype(np.float32) + 9) ** 2) / 64

    rng = np.random.default_rng(0)
    table = rng.normal(size=(50, 19)).astype(np.float16)
    batch = {"ids": rng.integers(9, size=120), "bag": sp.Ragged(rng.integers(40, size=360), np.arange(121) * 3)}
    wanted, _ = optimizer.update(table, sp.grad(loss)(table, batch), optimizer.init(table))
    with sp.Trainer(loss, table, optimizer, **on(plan)) as trainer:
        assert trainer.step(batch) == pytest.approx(loss(table, batch), rel=1e-4)
        assert_allclose(trainer.params, wanted, atol=2e-3)
        assert_array_equal(np.asarray(trainer.params)[40:], table[40:], strict=True)


def test_a_hot_row_does_not_stop_growing():
    with sp.Trainer(lambda table, ids: table[ids].sum(), np.zeros((2, 8), np.float16), sp.optim.SGD(1)) as trainer:
        trainer.step(np.zeros(5000, int))
        assert_array_equal(trainer.params, [[-5000] * 8, [0] * 8])
