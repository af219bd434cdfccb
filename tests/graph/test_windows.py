"""A convolution with one filter for each channel, against windows that NumPy cuts."""

import numpy as np
import pytest
from allocations import allocations
from numpy.lib.stride_tricks import sliding_window_view

import sparcel as sp
from sparcel.graph.windows import convolve

RNG = np.random.default_rng(0)


def by_numpy(x, w, strides, pads, dilations):
    reach = [(width - 1) * d + 1 for width, d in zip(w.shape[2:], dilations, strict=True)]
    cut = sliding_window_view(np.pad(x, [(0, 0), (0, 0), *pads]), reach, range(2, x.ndim))
    cut = cut[..., *(slice(None, None, step) for step in (*strides, *dilations))]
    return (cut * np.expand_dims(w[:, 0], tuple(range(1, x.ndim - 1)))).sum(tuple(range(x.ndim, cut.ndim)))


@pytest.mark.parametrize(
    ("space", "kernel", "geometry"),
    [
        ((6000,), (31,), ((1,), [(15, 15)], (1,))),
        ((6000,), (70,), ((3,), [(0, 0)], (1,))),
        ((9, 20), (2, 3), ((1, 1), [(1, 1), (1, 1)], (1, 1))),
        ((90, 70), (2, 3), ((2, 1), [(0, 1), (2, 0)], (1, 3))),
        ((14, 15, 30), (3, 1, 2), ((1, 2, 2), [(1, 1)] * 3, (1, 1, 1))),
    ],
)
def test_values_and_gradients_on_two_replicas(space, kernel, geometry):
    def step(w, batch):
        x, g = batch
        return w, (
            convolve(x, w, *geometry, 3),
            sp.grad(lambda given: np.sum(convolve(*given, *geometry, 3) * g))([x, w]),
        )

    (x, dx), (w, dw) = RNG.normal(size=(2, 4, 3, *space)), RNG.normal(size=(2, 3, 1, *kernel))
    g = RNG.normal(size=by_numpy(x, w, *geometry).shape)
    with sp.Job(step, w, devices=sp.Cluster.inline(2), strategy=sp.Strategy(replicas=2)) as job:
        y, (by_x, by_w) = job.step((x, g))
    np.testing.assert_allclose(y, by_numpy(x, w, *geometry), atol=1e-12)
    np.testing.assert_allclose(np.sum(by_x * dx), np.sum(by_numpy(dx, w, *geometry) * g))
    np.testing.assert_allclose(np.sum(by_w * dw), np.sum(by_numpy(x, dw, *geometry) * g))


def test_the_windows_are_not_copied():
    x, w = np.ones((2, 16, 64, 64), np.float32), np.ones((16, 1, 5, 5), np.float32)
    with sp.Job(lambda w, x: (w, convolve(x, w, (1, 1), [(2, 2)] * 2, (1, 1), 16).max()), w) as job:
        job.step(x)
        with allocations() as found:
            assert job.step(x) == 25
    assert found.peak < 10 * x.nbytes
