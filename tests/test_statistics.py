"""Confidence intervals and paired tests over users and seeds."""

import numpy as np
import pytest
import scipy.stats

from nextitem_jax.studies.statistics import (
    compute_fold_margin_of_error,
    compute_fold_p_value,
    compute_margin_of_error,
    compute_paired_p_value,
)

SIMULATION_COUNT = 1500
USER_COUNT = 600


def simulate_rejection_rate(seed_count, seed_stddev, difference=0.0, compute_p_value=compute_paired_p_value):
    """Returns how often the test rejects at 5%, for simulated hits whose probability varies by user and by seed."""
    rng = np.random.default_rng(0)

    def sample_hits(hit_probabilities):
        uniforms = rng.random((seed_count, USER_COUNT))
        seed_effects = rng.normal(0, seed_stddev, (seed_count, 1))
        return (uniforms < hit_probabilities + seed_effects).astype(float)

    p_values = []
    for _ in range(SIMULATION_COUNT):
        hit_probabilities = rng.uniform(0.1, 0.5, USER_COUNT)
        p_values.append(compute_p_value(sample_hits(hit_probabilities + difference), sample_hits(hit_probabilities)))
    return np.mean(np.array(p_values) < 0.05)


@pytest.mark.parametrize(("seed_count", "seed_stddev"), [(1, 0), (3, 0), (3, 0.02), (5, 0.05)])
def test_paired_p_value_rejects_equal_models_at_nominal_rate(seed_count, seed_stddev):
    assert 0.025 < simulate_rejection_rate(seed_count, seed_stddev) < 0.075


def test_paired_p_value_rejects_too_often_if_seeds_are_averaged_first():
    def compute_p_value_of_means(first, second):
        return compute_paired_p_value(first.mean(axis=0, keepdims=True), second.mean(axis=0, keepdims=True))

    assert simulate_rejection_rate(3, 0.02, compute_p_value=compute_p_value_of_means) > 0.15


def test_paired_p_value_detects_true_difference():
    assert simulate_rejection_rate(3, 0.005, difference=0.07) > 0.9


def test_paired_p_value_matches_scipy_for_one_seed():
    first, second = np.random.default_rng(0).random((2, 50))
    expected = scipy.stats.ttest_rel(first, second).pvalue
    assert compute_paired_p_value(first[None], second[None]) == pytest.approx(expected)


def test_paired_p_value_is_one_for_identical_values():
    values = np.random.default_rng(0).random((1, 50))
    assert compute_paired_p_value(values, values) == 1


def test_margin_of_error_matches_scipy_for_one_seed():
    values = np.random.default_rng(0).random(50)
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert compute_margin_of_error(values[None]) == pytest.approx((high - low) / 2)


def test_fold_p_value_is_t_test_of_fold_means_without_user_noise():
    fold_means = [0.1, 0.3, 0.25, 0.15]
    differences = [np.full(5, mean) for mean in fold_means]
    expected = scipy.stats.ttest_1samp(fold_means, 0).pvalue
    assert compute_fold_p_value(differences, [np.arange(5)] * 4) == pytest.approx(expected)


@pytest.mark.parametrize(("user_scale", "fold_scale"), [(0, 0), (2, 0), (0, 1), (2, 0.2)])
def test_fold_interval_covers_true_mean_when_folds_have_common_users(user_scale, fold_scale):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(500):
        user_effects = user_scale * rng.normal(size=100)
        users = [rng.permutation(100)[:80] for _ in range(4)]
        values = [user_effects[indices] + fold_scale * rng.normal() + rng.normal(size=80) for indices in users]
        is_covered.append(abs(np.mean(values)) < compute_fold_margin_of_error(values, users))
    assert np.mean(is_covered) > 0.93
