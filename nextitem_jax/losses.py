"""The five losses, as pure functions of scores.

Each takes the target's score s+ as `positive` `[...]` and the scores s_i of k other items as `negative` `[..., k]`.
Leading axes are batch axes. The mask `where` is false for negatives to ignore. Each returns one loss per target, with
no reduction.

>>> positive = jnp.array([1.0, 9.0])
>>> negative = jnp.array([[1.0, 5.0], [0.0, 5.0]])
>>> [round(loss, 3) for loss in bpr(positive, negative, where=jnp.array([True, False])).tolist()]
[0.693, 0.0]
"""

import jax
import jax.numpy as jnp

Mask = jax.Array | bool

_MASK_PENALTY = 1e30  # finite, so that a target with every negative masked has a finite gradient


def bpr(positive: jax.Array, negative: jax.Array, *, where: Mask = True) -> jax.Array:
    """Bayesian personalized ranking (Rendle et al., 2009).

        loss = mean_i softplus(s_i - s+)

    Args:
        positive: `[...]`, the targets' scores.
        negative: `[..., k]`, the negatives' scores.
        where: broadcastable to `[..., k]`; false for negatives to ignore.

    Returns:
        Losses `[...]`; 0 where every negative is masked.
    """
    where = jnp.broadcast_to(where, negative.shape)
    total = jax.nn.softplus(negative - positive[..., None]).sum(-1, where=where)
    return total / jnp.maximum(where.sum(-1), 1)


def bce(positive: jax.Array, negative: jax.Array, *, where: Mask = True, beta: float = 1.0) -> jax.Array:
    """Binary cross-entropy.

        loss = beta softplus(-s+) + sum_i softplus(s_i)

    Args:
        positive: `[...]`, the targets' scores.
        negative: `[..., k]`, the negatives' scores.
        where: broadcastable to `[..., k]`; false for negatives to ignore.
        beta: the weight of the target's term.

    Returns:
        Losses `[...]`.
    """
    positive_loss = beta * jax.nn.softplus(-positive)
    negative_loss = jnp.where(where, jax.nn.softplus(negative), 0).sum(-1)
    return positive_loss + negative_loss


def gbce(
    positive: jax.Array, negative: jax.Array, *, num_items: int, calibration: float = 0.75, where: Mask = True
) -> jax.Array:
    """Generalized binary cross-entropy (Petrov and Macdonald, 2023).

        loss = bce / (k + 1),  with beta = 1 - t (1 - k / (N - 1))

    The sampling rate k / (N - 1) may exceed 1 in a small catalogue.

    Args:
        positive: `[...]`, the targets' scores.
        negative: `[..., k]`, the negatives' scores.
        num_items: N, the size of the catalogue.
        calibration: t, from 0 for plain `bce` to 1 for calibrated probabilities.
        where: broadcastable to `[..., k]`; false for negatives to ignore.

    Returns:
        Losses `[...]`.
    """
    negative_count = negative.shape[-1]
    sampling_rate = negative_count / max(num_items - 1, 1)
    beta = 1 - calibration * (1 - sampling_rate)
    return bce(positive, negative, where=where, beta=beta) / (negative_count + 1)


def softmax(positive: jax.Array, negative: jax.Array, *, where: Mask = True) -> jax.Array:
    """Softmax cross-entropy. It is the full softmax if the negatives are all other items.

        loss = log(exp(s+) + sum_i exp(s_i)) - s+

    Args:
        positive: `[...]`, the targets' scores.
        negative: `[..., k]`, the negatives' scores.
        where: broadcastable to `[..., k]`; false for negatives to ignore.

    Returns:
        Losses `[...]`.
    """
    # The mask is added because `jnp.where` and its gradient are not vectorized on a CPU.
    negative = negative + (jnp.asarray(where, negative.dtype) - 1) * _MASK_PENALTY
    # The sum over negatives does not involve `positive`, so that several targets can reuse it.
    max_negative = jax.lax.stop_gradient(negative.max(-1))
    shifted_log_sum = jnp.log(jnp.exp(negative - max_negative[..., None]).sum(-1))
    return jax.nn.softplus(shifted_log_sum + (max_negative - positive))


def sampled_softmax(
    positive: jax.Array,
    negative: jax.Array,
    *,
    positive_log_q: jax.Array | float = 0.0,
    negative_log_q: jax.Array | float = 0.0,
    where: Mask = True,
) -> jax.Array:
    """Sampled softmax with the log-Q correction: `softmax` of s - log Q.

    Q is the probability of sampling an item, up to a common factor, as from `sampling.log_q`.

    Args:
        positive: `[...]`, the targets' scores.
        negative: `[..., k]`, the negatives' scores.
        positive_log_q: broadcastable to `[...]`, log Q of the targets.
        negative_log_q: broadcastable to `[..., k]`, log Q of the negatives.
        where: broadcastable to `[..., k]`; false for negatives to ignore.

    Returns:
        Losses `[...]`.
    """
    return softmax(positive - positive_log_q, negative - negative_log_q, where=where)
