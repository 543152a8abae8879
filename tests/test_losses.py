import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nextitem_jax import losses

POSITIVE = jnp.array(2.0)
NEGATIVE = jnp.array([1.0, -1.0])
LOSS_FUNCTIONS = {
    "bpr": losses.bpr,
    "bce": losses.bce,
    "gbce": functools.partial(losses.gbce, num_items=9),
    "softmax": losses.softmax,
    "sampled-softmax": losses.sampled_softmax,
}


def softplus(logit):
    return math.log(1 + math.exp(logit))


def test_bpr_matches_formula():
    assert losses.bpr(POSITIVE, NEGATIVE) == pytest.approx((softplus(-1) + softplus(-3)) / 2)


def test_bce_matches_formula():
    assert losses.bce(POSITIVE, NEGATIVE) == pytest.approx(softplus(-2) + softplus(1) + softplus(-1))


def test_gbce_matches_formula():
    beta = 1 - 0.75 * (1 - 2 / 8)
    expected = (beta * softplus(-2) + softplus(1) + softplus(-1)) / 3
    assert losses.gbce(POSITIVE, NEGATIVE, num_items=9) == pytest.approx(expected)


def test_softmax_matches_formula():
    assert losses.softmax(POSITIVE, NEGATIVE) == pytest.approx(math.log(math.e**2 + math.e + 1 / math.e) - 2)


def test_sampled_softmax_downweights_frequently_sampled_negative():
    loss = losses.sampled_softmax(POSITIVE, NEGATIVE, negative_log_q=jnp.log(jnp.array([4.0, 1.0])))
    assert loss == pytest.approx(math.log(math.e**2 + math.e / 4 + 1 / math.e) - 2, rel=1e-5)


def test_sampled_softmax_equals_softmax_for_uniform_log_q():
    loss = losses.sampled_softmax(POSITIVE, NEGATIVE, positive_log_q=-3.0, negative_log_q=-3.0)
    assert loss == pytest.approx(losses.softmax(POSITIVE, NEGATIVE))


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
def test_loss_ignores_masked_negative(name):
    compute_loss = functools.partial(LOSS_FUNCTIONS[name], where=jnp.array([True, False]))
    assert compute_loss(POSITIVE, NEGATIVE) == compute_loss(POSITIVE, NEGATIVE.at[1].set(50))


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
@pytest.mark.parametrize("positive", [1e4, -1e4])
@pytest.mark.parametrize("where", [True, False])
def test_loss_and_gradients_are_finite_for_extreme_scores(name, positive, where):
    compute_loss_and_gradients = jax.value_and_grad(LOSS_FUNCTIONS[name], argnums=(0, 1))
    loss, gradients = compute_loss_and_gradients(jnp.array(positive), jnp.array([1e4, -1e4]), where=where)
    assert np.isfinite(np.hstack([loss, *gradients])).all()
