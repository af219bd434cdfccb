"""Functions such as exp inside compiled loops, against NumPy and SciPy in float64."""

from functools import reduce

import numpy as np
import pytest
from scipy import special

import sparcel as sp
from sparcel.graph.chains import Chain, chained
from sparcel.graph.simplify import simplify
from sparcel.runtime import transcendentals

EDGES = [0, 1, 1e-42, 1e-20, 20, 87.5, 89, 103, 104.5, 709, 744, 747, 1e9, 3e38, np.inf, np.nan]
UNARY = [np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.cbrt, np.sin, np.cos, np.tanh]
FUNCTIONS = [*UNARY, special.erf, special.expit, np.power, np.hypot, np.logaddexp]


def computed(function, *arrays):
    graph = sp.trace(lambda *xs: function(*xs), *arrays)
    assert any(isinstance(item, Chain) for item in chained(simplify(graph).nodes))
    with sp.Session(graph) as session:
        return session.run({value.name: array for value, array in zip(graph.inputs, arrays, strict=True)})[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_each_is_right_to_a_few_bits_and_at_the_edges(function, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    values = [*EDGES, *np.negative(EDGES), *rng.normal(size=100) * 3]
    xs = rng.choice(values, (function.nin, 800, 27)).astype(dtype)
    with np.errstate(all="ignore"):
        wanted = function(*xs.astype(np.float64)).astype(dtype)
    # A sum can cancel, and SciPy's expit gives 0 for a subnormal result.
    floor = 2 * limits.eps if function is np.logaddexp else limits.tiny
    np.testing.assert_allclose(computed(function, *xs), wanted, rtol=5 * limits.eps, atol=floor, strict=True)


def test_a_value_does_not_depend_on_its_place_in_the_row():
    column = np.random.default_rng(0).normal(size=(800, 1)).astype(np.float32)
    found = computed(lambda x: np.tanh(np.exp(x)), column.repeat(27, 1))
    np.testing.assert_array_equal(found, found[:, :1].repeat(27, 1))


def normalised(x):
    x = np.tanh(x) + np.exp(np.where(x > 1, -np.inf, x - x.max(-1, keepdims=True)))
    x = x - np.log(np.exp(x).sum(-1, keepdims=True))
    return x * special.expit(x.min(-1, keepdims=True))


@pytest.mark.parametrize("width", [8, 21, 4096])
def test_results_that_several_passes_need_are_right(width):
    x = np.random.default_rng(0).normal(size=(20_000 // width + 2, width))
    np.testing.assert_allclose(computed(normalised, x), normalised(x), rtol=1e-12)


def test_many_results_along_a_wide_row_do_not_overflow_the_stack():
    def repeated(x):
        return reduce(lambda x, _: np.sin(x), range(300), x).sum(-1)

    x = np.random.default_rng(0).random((5, 4096))
    np.testing.assert_allclose(computed(repeated, x), repeated(x), rtol=1e-12)


def test_numpy_runs_them_where_the_library_is_missing(monkeypatch, request):
    monkeypatch.setattr(transcendentals, "_LIBRARY", "libmissing.so")
    transcendentals.by_vector.cache_clear()
    request.addfinalizer(transcendentals.by_vector.cache_clear)
    x = np.random.default_rng(0).normal(size=(800, 27)).astype(np.float32)
    np.testing.assert_array_equal(computed(lambda x: np.tanh(x * 2 + 1) * 2 - x, x), np.tanh(x * 2 + 1) * 2 - x)
