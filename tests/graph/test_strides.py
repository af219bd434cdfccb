import math

import numpy as np

import sparcel as sp
from sparcel.graph.strides import is_copied


def viewed_and_reshaped(x, seed):
    rng = np.random.default_rng(seed)
    for kind in rng.integers(3, size=rng.integers(1, 4)):
        if kind == 0:
            x = x.transpose(rng.permutation(x.ndim).tolist())
        elif kind == 1:
            x = x[(slice(None),) * rng.integers(x.ndim) + (np.s_[1:, ::2, ::-1, :1][rng.integers(4)],)]
        else:
            x = np.broadcast_to(x, [2] * rng.integers(2) + [3 if size == 1 else size for size in x.shape])
    cut = rng.integers(x.ndim + 1)
    return x, x.reshape(math.prod(x.shape[:cut]), math.prod(x.shape[cut:]))


def test_a_reshape_is_counted_as_a_copy_exactly_where_numpy_makes_one():
    x, copies = np.zeros((4, 1, 6, 8)), []
    for seed in range(300):
        view, reshaped = viewed_and_reshaped(x, seed)
        graph = sp.trace(lambda x, seed=seed: viewed_and_reshaped(x, seed)[1], x)
        copies.append(bool(view.size) and not np.shares_memory(view, reshaped))
        assert any(map(is_copied, graph.nodes)) == copies[-1], seed
    assert 50 < sum(copies) < 250
