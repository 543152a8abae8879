"""Confidence intervals and tests for a metric that is measured for each seed and user, `[seeds, users]`.

Both users and seeds are random. A paired test over users alone would find two seeds of one model different, so the
variance of a mean has a term for each, as in a two-way analysis of variance with random effects.
"""

from collections.abc import Sequence

import numpy as np
import scipy.stats


def compute_margin_of_error(values: np.ndarray, level: float = 0.95) -> float:
    """Returns the half-width of the confidence interval for the mean of `values` `[seeds, users]`."""
    variance, degrees_of_freedom = _estimate_variance_of_mean(values.mean(axis=0), values)
    return _compute_half_width(variance, degrees_of_freedom, level)


def compute_paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Tests whether two models have equal means. With one seed each, this is the paired t-test.

    Args:
        first: `[seeds, users]`, the metric of one model.
        second: `[seeds, users]`, that of the other, on the same users. The number of seeds may differ.

    Returns:
        The two-sided p-value.
    """
    differences = first.mean(axis=0) - second.mean(axis=0)
    variance, degrees_of_freedom = _estimate_variance_of_mean(differences, first, second)
    return _compute_t_test(differences.mean(), variance, degrees_of_freedom)


def compute_fold_margin_of_error(
    values: Sequence[np.ndarray], users: Sequence[np.ndarray], level: float = 0.95
) -> float:
    """Returns the half-width of the confidence interval for the mean of the means of two or more folds.

    Args:
        values: for each fold, a metric `[users]`.
        users: for each fold, the user indices `[users]`. A user may be in several folds.
        level: the confidence level.
    """
    return _compute_half_width(_estimate_variance_over_folds(values, users), len(values) - 1, level)


def compute_fold_p_value(differences: Sequence[np.ndarray], users: Sequence[np.ndarray]) -> float:
    """Returns the two-sided p-value for a zero mean of `differences`, given as for `compute_fold_margin_of_error`."""
    mean = np.mean([fold.mean() for fold in differences])
    return _compute_t_test(float(mean), _estimate_variance_over_folds(differences, users), len(differences) - 1)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Returns `p_values` `[tests]` adjusted by Holm's method, which controls the family-wise error rate.

    >>> apply_holm_correction(np.array([0.04, 0.01, 0.03])).tolist()
    [0.06, 0.03, 0.06]
    """
    order = np.argsort(p_values)
    remaining_test_counts = np.arange(len(p_values), 0, -1)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * remaining_test_counts)
    return np.minimum(adjusted, 1)


def _compute_half_width(variance: float, degrees_of_freedom: float, level: float) -> float:
    return float(scipy.stats.t.ppf((1 + level) / 2, degrees_of_freedom) * variance**0.5)


def _compute_t_test(mean: float, variance: float, degrees_of_freedom: float) -> float:
    """Returns the two-sided p-value of an estimate `mean` with `variance`, against zero."""
    if variance == 0:
        return 0.0 if mean else 1.0
    return float(2 * scipy.stats.t.sf(abs(mean) / variance**0.5, degrees_of_freedom))


def _estimate_variance_over_folds(values: Sequence[np.ndarray], users: Sequence[np.ndarray]) -> float:
    """Returns the variance of the mean of the folds' means, with errors clustered both by fold and by user."""
    fold_count = len(values)
    fold_variance = np.var([fold.mean() for fold in values], ddof=1) / fold_count
    errors = np.concatenate([(fold - fold.mean()) / (len(fold) * fold_count) for fold in values])
    user_variance = np.square(np.bincount(np.concatenate(users), errors)).sum()
    # A user who is in several folds moves their means together, which their spread does not show.
    covariance = max(user_variance - np.square(errors).sum(), 0)
    # A few folds can agree by chance, so the variance from users alone is a lower bound.
    return float(max(fold_variance + covariance, user_variance))


def _estimate_variance_of_mean(user_values: np.ndarray, *model_values: np.ndarray) -> tuple[float, float]:
    """Returns the variance of the mean of `user_values` `[users]`, and Satterthwaite's degrees of freedom.

    `model_values` holds the array `[seeds, users]` of each model that `user_values` was computed from.
    """
    user_count = len(user_values)
    if user_count < 2:
        return np.inf, 1
    terms = [(user_values.var(ddof=1) / user_count, user_count - 1)]
    terms += [(_estimate_seed_variance(values), len(values) - 1) for values in model_values if len(values) > 1]
    total_variance = sum(variance for variance, _ in terms)
    if total_variance == 0:
        return 0.0, 1
    denominator = sum(variance**2 / degrees_of_freedom for variance, degrees_of_freedom in terms)
    return total_variance, total_variance**2 / denominator


def _estimate_seed_variance(values: np.ndarray) -> float:
    """Returns the variance that the choice of seeds adds to the mean of `values` `[seeds, users]`."""
    seed_count, user_count = values.shape
    residuals = values - values.mean(axis=0) - values.mean(axis=1, keepdims=True) + values.mean()
    # Per-user noise also separates the means of the seeds, and the term for users already includes it.
    noise_variance = np.square(residuals).sum() / ((seed_count - 1) * (user_count - 1)) / user_count
    return max(values.mean(axis=1).var(ddof=1) - noise_variance, 0) / seed_count
