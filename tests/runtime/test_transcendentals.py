"""Functions such as exp inside compiled loops, against NumPy and SciPy in float64."""

from functools import reduce

import numpy as np
import pytest
from scipy import special

import sparcel as sp
from sparcel.graph.chains import Chain, chained
from sparcel.graph.simplify import simplify
from sparcel.runtime import fusion, transcendentals

EDGES = [0, 1, 1e-42, 1e-20, 20, 87.5, 89, 103, 104.5, 709, 744, 747, 1e9, 3e38, np.inf, np.nan]
FUNCTIONS = [np.exp, np.expm1, np.log, np.log1p, np.tanh, special.erf, special.expit, np.logaddexp]


def computed(function, *arrays):
    graph = sp.trace(lambda *xs: function(*xs), *arrays)
    assert any(isinstance(item, Chain) for item in chained(simplify(graph).nodes))
    with sp.Session(graph) as session:
        return session.run({value.name: array for value, array in zip(graph.inputs, arrays, strict=True)})[0]


@pytest.fixture
def _library_reloaded(request):
    for cached in (transcendentals.by_vector, fusion._function_loop):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)


@pytest.fixture(params=["widest", "avx2"])
def _each_variant(request, monkeypatch, _library_reloaded):
    if request.param != "widest":
        monkeypatch.setattr(transcendentals, "_VARIANTS", {request.param: transcendentals._VARIANTS[request.param]})


@pytest.mark.usefixtures("_each_variant")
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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_a_value_has_the_same_bits_at_any_place_in_an_array_of_any_size(function, dtype):
    def everywhere(s, x):
        parts = [x, x[:, 0], x[:21, :3].T, x[0, 0], x[:0]]
        return s, [function(*[part, part * 0.5][: function.nin]) for part in parts]

    with sp.Job(everywhere, ()) as job:
        whole, *parts = job.step(np.random.default_rng(0).exponential(size=(800, 1)).astype(dtype).repeat(27, 1))
    np.testing.assert_array_equal(whole, whole[:, :1].repeat(27, 1))
    for found, wanted in zip(parts, [whole[:, 0], whole[:21, :3].T, whole[0, 0], whole[:0]], strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("function", [np.exp, special.expit], ids=["exp", "expit"])
def test_no_score_ranks_above_the_best_one(function, devices):
    def above(s, x):
        best = np.take_along_axis(x, x.argmax(1)[:, None], 1)  # `max` would join the loop of the scores
        return s, (function(x) > function(best)).sum()

    with sp.Job(above, (), devices=sp.Cluster.inline(devices), strategy=sp.Strategy(devices)) as job:
        assert job.step(np.random.default_rng(0).permutation(512 * 32).reshape(512, 32).astype(np.float32) / 9e3) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_values_are_exact(dtype):
    def exact(x):
        return np.stack([np.exp(x), np.log(x + 1), special.expit(x), np.tanh(x + 99), np.tanh(x)], -1)

    found = computed(exact, np.zeros((800, 27), dtype))
    np.testing.assert_array_equal(found, np.broadcast_to([1, 0, 0.5, 1, 0], found.shape))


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
        return reduce(lambda x, _: np.tanh(x), range(300), x).sum(-1)

    x = np.random.default_rng(0).random((5, 4096))
    np.testing.assert_allclose(computed(repeated, x), repeated(x), rtol=1e-12)


@pytest.mark.usefixtures("_library_reloaded")
def test_numpy_runs_them_where_the_library_is_missing(monkeypatch):
    monkeypatch.setattr(transcendentals, "_LIBRARY", "libmissing.so")
    x = np.random.default_rng(0).normal(size=(800, 27)).astype(np.float32)
    np.testing.assert_array_equal(computed(lambda x: np.tanh(x * 2 + 1) * 2 - x, x), np.tanh(x * 2 + 1) * 2 - x)
