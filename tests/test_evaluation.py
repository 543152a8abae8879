"""Metrics with several targets, slices, baselines and list metrics."""

import json
import math
import os
import subprocess

import numpy as np
import pytest
from basket_helpers import START_TIME, group_baskets, make_basket_rows, to_dataset
from helpers import make_quick_config, train

import nextitem_jax as nx
from nextitem_jax.evaluation.list_metrics import compute_list_metrics

# ranx needs an older NumPy than this package, so it runs in an environment of its own.
RANX_PYTHON = os.environ.get("NEXTITEM_RANX_PYTHON")
RANX_SCRIPT = """
import json, sys, ranx
targets, scores, names = json.load(sys.stdin)
print(json.dumps(ranx.evaluate(ranx.Qrels(targets), ranx.Run(scores), names)))
"""
CUTOFFS = (3, 10)


def compute_reference_metrics(recommended, targets, k):
    hit_ranks = [rank for rank, item in enumerate(recommended[:k], 1) if item in targets]
    ideal_gain = sum(1 / math.log2(rank + 1) for rank in range(1, min(len(targets), k) + 1))
    return {
        f"hr@{k}": float(bool(hit_ranks)),
        f"ndcg@{k}": sum(1 / math.log2(rank + 1) for rank in hit_ranks) / ideal_gain,
        f"mrr@{k}": 1 / hit_ranks[0] if hit_ranks else 0.0,
        f"recall@{k}": len(hit_ranks) / len(targets),
        f"precision@{k}": len(hit_ranks) / k,
        f"map@{k}": sum(count / rank for count, rank in enumerate(hit_ranks, 1)) / len(targets),
    }


def average_reference_metrics(recommendations, targets):
    per_user = [
        {name: value for k in CUTOFFS for name, value in compute_reference_metrics(items, targets[user], k).items()}
        for user, items in recommendations.items()
        if targets[user]
    ]
    return {name: pytest.approx(np.mean([values[name] for values in per_user])) for name in per_user[0]}


@pytest.fixture(scope="module", params=[True, False], ids=["exclude_seen", "rank_seen"])
def tested_run(request):
    """A run on baskets, its test targets, and its recommendations for a dataset without the test baskets."""
    rows = make_basket_rows(max_basket_size=6)
    config = make_quick_config(evaluation={"cutoffs": CUTOFFS, "exclude_seen": request.param})
    run = train(to_dataset(rows), config, evaluate_baselines=True)
    targets = {user: baskets[-1] for user, baskets in group_baskets(rows).items() if len(baskets) >= 3}
    last_times = {user: time for user, _, time in rows}
    inputs = to_dataset([row for row in rows[::-1] if row[0] in targets and row[2] < last_times[row[0]]])
    (batch,) = nx.Recommender(run).recommend_many(inputs, k=max(CUTOFFS))
    recommendations = batch.table.to_pandas().groupby("user")["item"].agg(list).to_dict()
    return run, targets, recommendations


def test_basket_metrics_equal_those_of_recommendations(tested_run):
    run, targets, recommendations = tested_run
    assert run.metrics["test"] == average_reference_metrics(recommendations, targets)
    assert run.metrics["protocol"]["targets"] == sum(map(len, targets.values()))


@pytest.mark.skipif(not RANX_PYTHON, reason="NEXTITEM_RANX_PYTHON does not name a Python with ranx")
def test_basket_metrics_equal_ranx(tested_run):
    run, targets, recommendations = tested_run
    names = [name.replace("hr@", "hit_rate@") for name in run.metrics["test"]]
    request = [
        {user: dict.fromkeys(items, 1) for user, items in targets.items()},
        {user: {item: 1 / rank for rank, item in enumerate(items, 1)} for user, items in recommendations.items()},
        names,
    ]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    output = subprocess.check_output(
        [RANX_PYTHON, "-c", RANX_SCRIPT], input=json.dumps(request), text=True, env=environment
    )
    expected = json.loads(output)
    assert list(run.metrics["test"].values()) == pytest.approx([expected[name] for name in names])


def test_slices_equal_metrics_of_new_and_repeat_targets(tested_run):
    run, targets, recommendations = tested_run
    baskets = group_baskets(make_basket_rows(max_basket_size=6))
    seen_items = {user: set().union(*baskets[user][:-1]) for user in targets}
    for name, select in [("new", set.difference), ("repeat", set.intersection)]:
        slice_targets = {user: select(items, seen_items[user]) for user, items in targets.items()}
        expected = average_reference_metrics(recommendations, slice_targets)
        assert run.metrics["slices"][name] == expected | {"user_count": sum(map(bool, slice_targets.values()))}
    assert run.metrics["slices"]["cold"] == {"user_count": 0}


def test_cold_slice_holds_targets_without_training_events():
    run = train([["a", "b", "c"], ["c", "a", "b"], ["b", "a", "cold"]], nx.Config.for_model("popular"))
    assert run.metrics["slices"]["cold"]["user_count"] == 1


def test_baselines_equal_runs_of_those_models(tested_run):
    run, _, _ = tested_run
    assert list(run.metrics["baselines"]) == ["popular", "recent-popular", "user-frequency", "markov"]
    for name, metrics in run.metrics["baselines"].items():
        config = nx.Config.for_model(name, evaluation=vars(run.config.evaluation))
        assert metrics == train(run.data, config).metrics["test"]


def test_grouping_changes_no_rank(tested_run, monkeypatch):
    run, _, _ = tested_run
    expected = [run.test(negatives=negatives)[0].ranks for negatives in (0, 5)]
    monkeypatch.setattr("nextitem_jax.evaluation.evaluator._TARGETS_PER_GROUP", 80)
    for negatives, ranks in zip((0, 5), expected, strict=True):
        assert np.array_equal(run.test(negatives=negatives)[0].ranks, ranks)


@pytest.mark.parametrize("negatives", [0, 2])
def test_tied_targets_take_consecutive_ranks_after_other_tied_items(negatives):
    # The training counts are a: 2, and 0 for x, y, v and z. The test targets x and y tie with z.
    events = [("a", 0), ("a", 1), ("v", 2), ("x", 3), ("y", 3)]
    rows = [("u", item, START_TIME + time) for item, time in events] + [("w", "a", START_TIME)]
    data = to_dataset([*rows, ("w", "a", START_TIME + 1), ("w", "z", START_TIME + 2), ("w", "a", START_TIME + 3)])
    run = train(data, nx.Config.for_model("popular", evaluation={"exclude_seen": True}))
    result, _ = run.test(negatives=negatives)
    assert sorted(result.ranks[:2]) == [2, 3]


def test_single_target_metrics_equal_general_formulas():
    ranks = np.array([1, 2, 7, 11, np.inf])
    general = nx.metrics.per_user(ranks, CUTOFFS, np.arange(6))
    for name, values in nx.metrics.per_user(ranks, CUTOFFS).items():
        assert np.array_equal(values, general[name])


def test_list_metrics_match_hand_computed_values():
    # Training users: a has {0, 1}, b has {0}, c has {1, 2}, and d has {2}.
    split = nx.leave_one_out(nx.Interactions.from_sequences([list("abdd"), list("ac"), list("cd")]))
    values = compute_list_metrics(np.array([[1, 2, 0], [1, 3, 2]]), split)
    cosine_ab, cosine_ac, cosine_bc = 1 / math.sqrt(2), 1 / 2, 0
    assert values == pytest.approx(
        {
            "coverage@10": 3 / 4,
            "novelty@10": -(3 * math.log2(3 / 10) + 2 * math.log2(2 / 10)) / 5,
            "diversity@10": 1 - (cosine_ab + (cosine_ab + cosine_ac + cosine_bc) / 3) / 2,
        }
    )


def test_user_frequency_ranks_by_own_counts_then_popularity():
    sequences = [list("ppppqqq"), list("abbcccqa")]
    config = nx.Config.for_model("user-frequency", splitting={"method": "none"}, evaluation={"exclude_seen": False})
    recommender = nx.Recommender(train(sequences, config))
    assert recommender.recommend(list("abbqcccbb"), k=5).items == list("bcqap")


def test_recent_popular_halves_weight_per_half_life():
    rows = [(f"u{index}", item, START_TIME + index) for index, item in enumerate("aaab")]
    config = nx.Config.for_model("recent-popular", model={"half_life": 0.25}, splitting={"method": "none"})
    assert train(to_dataset(rows), config).variables["tables"]["count"].tolist() == [0, 1 / 8 + 1 / 4 + 1 / 2, 1]
