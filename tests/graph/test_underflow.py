"""Vanishing values become zeros, and nothing that matters changes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plans import computed, fetched

import sparcel as sp

TINY = np.finfo(np.float32).smallest_normal
ONES = np.ones((64, 64), np.float32)


def has_subnormals(x):
    return ((x != 0) & (np.abs(x) < TINY)).any()


def state_after(optimizer, gradients):
    def step(state, gradient):
        return optimizer.update(state[0], gradient, state[1]), ()

    with sp.Job(step, (0 * ONES, optimizer.init(ONES))) as job:
        for gradient in gradients:
            job.step(gradient * ONES)
        weights, slots = fetched(job.state)
    return weights, *slots["slots"].values()


@pytest.mark.parametrize("optimizer", [sp.optim.SGD(0.1, momentum=0.6), sp.optim.Adam(0.1, betas=(0.6, 0.6))])
def test_the_slots_of_a_dead_unit_end_at_zero(optimizer):
    """0.6 times the least subnormal number rounds to that number again."""
    _, slots = state_after(optimizer, [1] + [0] * 220)
    assert not any(slot.any() for slot in slots.values())


@pytest.mark.parametrize("eps", [0, 1e-30, 1e-15, 1e-8])
@pytest.mark.parametrize("gradient", [1e-17, 1e-15, 1e-12])
def test_adam_moves_as_its_formula_says_on_tiny_gradients(eps, gradient):
    weights, _ = state_after(sp.optim.Adam(0.1, eps=eps), [gradient] * 20)
    assert_allclose(weights, -20 * 0.1 * gradient / (gradient + eps), rtol=1e-4)


def test_a_gradient_that_is_not_a_number_reaches_the_slots():
    _, slots = state_after(sp.optim.Adam(0.1), [np.nan])
    assert all(np.isnan(slot).all() for slot in slots.values())


def attended(logits):
    nothing = np.zeros((1, 64, 1, 1), np.float32)
    return sp.nn.dot_product_attention(
        nothing, nothing, np.eye(64, dtype=np.float32)[None, :, None], logits[None, None]
    )


SHARES = {
    "logsumexp": sp.grad(lambda x: sp.nn.logsumexp(x, 1).sum()),
    "log_softmax": sp.grad(lambda x: x[:, 0].sum() - sp.nn.log_softmax(x)[:, 0].sum()),
    "attention": lambda x: attended(x)[0, :, 0],
}


@pytest.mark.parametrize("name", SHARES)
def test_a_sharp_softmax_gives_its_shares_with_no_subnormal_ones(name):
    logits = np.random.default_rng(0).uniform(-120, 0, (64, 64)).astype(np.float32)
    logits[:, 0], logits[:, 1] = 0, -np.inf
    shares = np.exp(logits.astype(float)) / np.exp(logits.astype(float)).sum(1, keepdims=True)
    found = computed(SHARES[name], logits)
    assert has_subnormals(shares.astype(np.float32))
    assert not has_subnormals(found)
    assert_allclose(found, shares, rtol=1e-5, atol=1e-30)


def test_softmax_keeps_the_shares_that_a_logarithm_may_need():
    logits = np.linspace(0, -95, 64, dtype=np.float32) * ONES
    assert_allclose(computed(lambda x: np.log(sp.nn.softmax(x)), logits), sp.nn.log_softmax(logits), atol=1e-2)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float16])
def test_logits_of_other_dtypes_keep_their_small_terms(dtype):
    logits = np.where(np.eye(64), 0, -4).astype(dtype)
    assert_allclose(computed(sp.nn.log_softmax, logits).diagonal(), -np.log(1 + 63 * np.exp(-4)), rtol=1e-2)
