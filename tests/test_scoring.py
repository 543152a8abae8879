import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nextitem_jax.models.scoring import Boosted, compute_similarity, score_with_boosts


@pytest.mark.parametrize("similarity", ["distance", "squared-distance"])
@pytest.mark.parametrize("key_shape", [(1, 3), (1, 1, 3)], ids=["shared", "per-query"])
def test_compute_similarity_has_zero_gradient_at_distance_zero(similarity, key_shape):
    def sum_scores(queries):
        return compute_similarity(similarity, queries, jnp.ones(key_shape)).sum()

    np.testing.assert_array_equal(jax.grad(sum_scores)(jnp.ones((1, 3))), 0)


@pytest.mark.parametrize("items", [[2, 1, 2, 4], [[2, 1, 2, 4]] * 2], ids=["shared", "per-query"])
def test_score_with_boosts_sums_offsets_for_every_occurrence_of_item(items):
    queries = Boosted(
        vectors=jnp.ones((2, 1)),
        items=jnp.array([[2, 2, 3], [4, 0, 1]]),
        boosts=jnp.array([[1.0, 2, 50], [-4, 50, 8]]),
    )
    scores = score_with_boosts(lambda vectors: vectors, queries, jnp.array(items), num_items=4)
    np.testing.assert_array_equal(scores, [[4, 1, 4, 1], [1, 9, 1, -3]])
