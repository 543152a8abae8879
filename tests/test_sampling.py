import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from nextitem_jax import sampling
from nextitem_jax.prng import make_hash_key
from nextitem_jax.ragged import RaggedArray, lengths_to_offsets, search_segments

NUM_ITEMS = 8
ITEMS = np.arange(1, NUM_ITEMS + 1)
WEIGHTS = np.array([5.0, 1, 2, 9, 1, 3, 1, 4])
SAMPLE_COUNT = 20_000
# Users 1 to 4 exclude three items, no item, every item, and every item but 5.
EXCLUDED = RaggedArray(np.array([0, 3, 3, 11, 18]), np.array([1, 4, 8, *ITEMS, 1, 2, 3, 4, 6, 7, 8], np.int32))
IS_ALLOWED_FOR_FIRST_USER = ~np.isin(ITEMS, [1, 4, 8])


@pytest.fixture(params=["uniform", "weighted"])
def sampler(request):
    return sampling.make_sampler(NUM_ITEMS, weights=WEIGHTS if request.param == "weighted" else None, excluded=EXCLUDED)


@pytest.fixture
def weights(sampler):
    return np.ones(NUM_ITEMS) if sampler.is_uniform else WEIGHTS


def assert_follows_distribution(samples, weights):
    counts = np.bincount(np.ravel(samples), minlength=len(weights) + 1)[1:]
    expected_counts = weights / weights.sum() * samples.size
    is_possible = weights > 0
    assert counts.sum() == samples.size
    assert not counts[~is_possible].any()
    assert scipy.stats.chisquare(counts[is_possible], expected_counts[is_possible]).pvalue > 1e-3


def test_make_sampler_is_uniform_only_without_weights():
    assert sampling.make_sampler(NUM_ITEMS).is_uniform
    assert not sampling.make_sampler(NUM_ITEMS, weights=WEIGHTS).is_uniform


def test_sample_items_follows_weights(sampler, weights):
    assert_follows_distribution(sampling.sample_items(make_hash_key(0), sampler, SAMPLE_COUNT), weights)


def test_sample_excluding_target_follows_weights_of_other_items(sampler, weights):
    samples = sampling.sample_excluding_target(make_hash_key(0), sampler, jnp.array(4), SAMPLE_COUNT)
    assert_follows_distribution(samples, weights * (ITEMS != 4))


def test_draw_unseen_follows_weights_of_allowed_items(sampler, weights):
    samples = sampling.draw_unseen(make_hash_key(0), sampler, jnp.arange(1, 5), SAMPLE_COUNT)
    some_excluded, none_excluded, all_excluded, one_allowed = samples
    assert_follows_distribution(some_excluded, weights * IS_ALLOWED_FOR_FIRST_USER)
    assert_follows_distribution(none_excluded, weights)
    assert not all_excluded.any()
    assert (one_allowed == 5).all()


def test_log_q_equals_log_weights_up_to_constant():
    log_q = sampling.log_q(sampling.make_sampler(NUM_ITEMS, weights=WEIGHTS), ITEMS)
    np.testing.assert_allclose(log_q - log_q[1], np.log(WEIGHTS), atol=1e-5)


def test_draw_distinct_unseen_is_distinct_and_uniform():
    sampler = sampling.make_sampler(NUM_ITEMS, excluded=EXCLUDED)
    keys = jax.random.split(jax.random.key(0), 5000)
    samples = np.asarray(jax.vmap(lambda key: sampling.draw_distinct_unseen(key, sampler, user=1, count=3))(keys))
    assert (np.diff(np.sort(samples)) > 0).all()
    assert_follows_distribution(samples, IS_ALLOWED_FOR_FIRST_USER.astype(float))


def test_draw_distinct_unseen_pads_with_zeros_if_too_few_items_are_allowed():
    sampler = sampling.make_sampler(NUM_ITEMS, excluded=EXCLUDED)
    assert sorted(sampling.draw_distinct_unseen(jax.random.key(0), sampler, user=4, count=3)) == [0, 0, 5]


@pytest.mark.parametrize("step_count", [None, 5])
def test_search_segments_matches_searchsorted(step_count):
    rng = np.random.default_rng(0)
    lengths = [0, 1, 2, 7, 8, 16, 0]
    segments = [np.sort(rng.integers(20, size=length)) for length in lengths]
    offsets = lengths_to_offsets(lengths)[:, None]
    queries = np.arange(-1, 22)
    indices = search_segments(jnp.concatenate(segments), offsets[:-1], offsets[1:], queries, step_count)
    np.testing.assert_array_equal(indices - offsets[:-1], [np.searchsorted(segment, queries) for segment in segments])


def test_hash_keys_give_independent_uniform_streams():
    stream_count = 64
    stream_length = 4096
    keys = jax.vmap(jax.random.fold_in, (None, 0))(make_hash_key(0), jnp.arange(stream_count))
    streams = np.asarray(jax.vmap(lambda key: jax.random.uniform(key, (stream_length,)))(keys))
    cross_correlations = np.corrcoef(streams) - np.eye(stream_count)
    autocorrelation = np.corrcoef(streams[:, 1:].ravel(), streams[:, :-1].ravel())[0, 1]
    assert scipy.stats.kstest(streams.ravel(), "uniform").pvalue > 1e-3
    assert np.abs(cross_correlations).max() < 5 / stream_length**0.5
    assert abs(autocorrelation) < 4 / streams.size**0.5
