"""Parts of models against plain NumPy, on one device: short rows, pooling, the top of each row, and buckets."""

import logging
import math
import statistics
from functools import partial

import numpy as np
from overheads import seconds

import sparcel as sp

ROUNDS = 31


def top(scores, k):
    best = np.argpartition(-scores, k)[:, :k]
    return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)


EDGES = np.linspace(-3, 3, 31, dtype=np.float32)
PARTS = {  # the input's shape, the function, and NumPy's best if that is written otherwise
    "a softmax over 4 classes": ((65536, 4), sp.nn.softmax),
    "a layer norm of 16": ((16384, 16), sp.nn.standardize),
    "distances to 64 centres of 8": ((2048, 8), lambda x: np.linalg.norm(x[:, None] - x[:64], axis=-1)),
    "the maximum of each 2 by 2 pixels": ((512, 28, 28), lambda x: x.reshape(-1, 14, 2, 14, 2).max((2, 4))),
    "the top 2 of 8": ((16384, 8), lambda x: sp.nn.top_k(x, 2)[1], lambda x: np.argsort(-x)[:, :2]),
    "the top 20 of 1,024": ((1024, 1024), lambda x: sp.nn.top_k(x, 20)[1], partial(top, k=20)),
    "the top 100 of 100,000": ((32, 100_000), lambda x: sp.nn.top_k(x, 100)[1], partial(top, k=100)),
    "a matrix of 1,024 plus its transpose": ((1024, 1024), lambda x: x + x.T),
    "32 buckets": ((8192, 13), lambda x: np.digitize(x, EDGES)),
    "sorting rows of 50": ((4096, 50), np.sort),
}


def gain(shape, function, plain=None):
    distinct = np.linspace(-3, 3, math.prod(shape), dtype=np.float32)  # NumPy breaks ties in its own way
    x, plain = np.random.default_rng(0).permutation(distinct).reshape(shape), plain or function
    with sp.Job(lambda x, _: (x, function(x)), x) as job:
        np.testing.assert_allclose(job.step(()), plain(x), atol=1e-5)
        return statistics.median(seconds(partial(plain, x)) / seconds(partial(job.step, ())) for _ in range(ROUNDS))


if __name__ == "__main__":
    logging.getLogger("sparcel").setLevel(logging.WARNING)
    for name, part in PARTS.items():
        print(f"{name}: {gain(*part):.2f} times as fast as NumPy")
