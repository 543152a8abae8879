"""The ranking kernel, the metrics, and the evaluation protocol that uses them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_quick_config, make_random_sequences, make_small_model, train

import nextitem_jax as nx
from nextitem_jax import metrics, ranking
from nextitem_jax.ragged import RaggedArray, lengths_to_offsets


def get_matrix_scores(matrix, queries, items):
    return matrix[queries[:, None], items]


def make_scorer_and_queries(scores):
    """Returns a scorer that reads `scores` `[users, items]`, and the row indices as queries."""
    matrix = jnp.pad(jnp.array(scores, float), ((0, 0), (1, 0)))
    return jax.tree_util.Partial(get_matrix_scores, matrix), np.arange(len(scores))


def make_ragged_array(rows):
    return RaggedArray(lengths_to_offsets([len(row) for row in rows]), np.concatenate(rows).astype(np.int32))


def test_per_user_metrics_match_formulas():
    values = metrics.per_user(np.array([1, 4, 5, 6, np.inf]), [5])
    assert values["hr@5"].tolist() == [1, 1, 1, 0, 0]
    assert values["ndcg@5"].tolist() == pytest.approx([1, 1 / math.log2(5), 1 / math.log2(6), 0, 0])
    assert values["mrr@5"].tolist() == [1, 1 / 4, 1 / 5, 0, 0]


@pytest.mark.parametrize(
    ("num_users", "num_items", "tile", "k"), [(70, 100, 32, 40), (5, 3, None, 9), (130, 350, 64, 4)]
)
def test_target_ranks_and_top_k_match_full_sort(num_users, num_items, tile, k):
    rng = np.random.default_rng(num_users)
    scores = rng.integers(-30, 0, (num_users, num_items))
    targets = rng.integers(1, num_items + 1, num_users)
    seen_items = [np.sort(rng.permutation(num_items)[: rng.integers(num_items + 1)]) + 1 for _ in range(num_users)]
    scorer, queries = make_scorer_and_queries(scores)
    options = {"num_items": num_items, "excluded": make_ragged_array(seen_items)}

    ranks = ranking.target_ranks(scorer, queries, targets, tile=tile, **options)
    order = rng.permutation(num_items) + 1
    truncated_ranks = ranking.target_ranks(scorer, queries, targets, tile=tile, max_rank=k, order=order, **options)
    top_items, top_scores = ranking.top_k(scorer, queries, k, tile=(tile, 2 * tile) if tile else None, **options)

    np.testing.assert_array_equal(truncated_ranks, np.where(ranks <= k, ranks, np.inf))
    for user, target in enumerate(targets):
        candidates = {item: score for item, score in enumerate(scores[user], 1) if item not in seen_items[user]}
        if target in candidates:
            assert ranks[user] == sum(score >= candidates[target] for score in candidates.values())
        else:
            assert ranks[user] == np.inf
        expected_items = sorted(candidates, key=candidates.get, reverse=True)[:k]
        padding_count = min(k, num_items) - len(expected_items)
        assert top_items[user].tolist() == expected_items + [0] * padding_count
        assert top_scores[user].tolist() == [candidates[item] for item in expected_items] + [-np.inf] * padding_count


def test_target_ranks_skips_only_excluded_items():
    scorer, queries = make_scorer_and_queries([[5, 4, 3, 2, 1]])
    targets = np.array([5])
    excluded = make_ragged_array([[1, 2, 3, 4]])
    assert ranking.target_ranks(scorer, queries, targets, num_items=5, excluded=excluded) == [1]
    assert ranking.target_ranks(scorer, queries, targets, num_items=5) == [5]


@pytest.mark.parametrize("invalid_score", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, 2], ids=["target", "other-item"])
def test_ranking_rejects_non_finite_score(invalid_score, column):
    scores = np.ones((1, 3))
    scores[0, column] = invalid_score
    scorer, queries = make_scorer_and_queries(scores)
    targets = np.array([1])
    with pytest.raises(nx.UserError, match="not finite"):
        ranking.target_ranks(scorer, queries, targets, num_items=3)
    with pytest.raises(nx.UserError, match="not finite"):
        ranking.sampled_ranks(scorer, queries, targets, np.array([[2, 3]]))
    with pytest.raises(nx.UserError, match="not finite"):
        ranking.top_k(scorer, queries, 1, num_items=3)


@pytest.mark.parametrize("negatives", [0, 20])
@pytest.mark.parametrize("name", ["atm", "attention-cnn", "neumf"])
def test_evaluator_counts_no_hits_if_all_scores_tie(name, negatives):
    data = nx.Interactions.from_sequences(make_random_sequences(70, 90))
    split = nx.leave_one_out(data)
    model = make_small_model(name).sized(data.num_items, data.num_users)
    variables = nx.init_variables(model, jax.random.key(0))
    variables["tables"] = jax.tree.map(lambda table: jnp.broadcast_to(table[1], table.shape), variables["tables"])
    evaluator = nx.Evaluator(split, split.test, nx.Evaluation(negatives=negatives))
    assert evaluator(model, variables).means()["hr@10"] == 0


def test_evaluator_ranks_seen_items_if_repeats_are_common():
    sequences = [list("abcabcabca")] * 5 + [list("defdefdefd")] * 5
    run = train(sequences, make_quick_config("markov", evaluation={"cutoffs": [1]}))
    assert run.metrics["protocol"]["exclude_seen"] is False
    assert run.metrics["test"]["hr@1"] == 1


def test_evaluator_excludes_seen_items_if_repeats_are_only_within_baskets():
    data = nx.Interactions.from_events([1] * 8, list("aabbccde"), [1, 1, 2, 2, 3, 3, 4, 5])
    assert train(data, make_quick_config("popular")).metrics["protocol"]["exclude_seen"] is True


def test_evaluator_excludes_seen_item_older_than_max_history():
    # "a" is by far the most popular item, and the first user saw it 5 events before the target.
    run = train([list("abcdef"), *[["a"]] * 9, ["f"]], make_quick_config("popular"))
    result, _ = run.test()
    assert result.ranks.tolist() == [1]


def test_evaluator_samples_deterministic_distinct_unseen_negatives():
    split = nx.leave_one_out(nx.Interactions.from_sequences(make_random_sequences(50, 60)))

    def sample_negatives():
        return nx.Evaluator(split, split.test, nx.Evaluation(negatives=30)).first_group.negatives

    negatives = sample_negatives()
    np.testing.assert_array_equal(negatives, sample_negatives())
    with_targets = split.test.truncate(split.test.lengths + 1).to_histories()
    histories = np.split(with_targets.items, with_targets.offsets[1:-1])
    for user_negatives, history in zip(negatives, histories, strict=True):
        assert len(set(user_negatives) - set(history) - {0}) == 30


def test_evaluator_keeps_and_reports_targets_unseen_in_training():
    run = train([list("abcx"), list("cbab"), ["a"]], make_quick_config("popular"))
    protocol = run.metrics["protocol"]
    assert protocol["users"] == 2
    assert protocol["train_only_users"] == 1
    assert protocol["unseen_target_share"] == 0.5
    result, _ = run.test()
    assert result.per_user()["hr@10"].tolist() == [1, 0]
