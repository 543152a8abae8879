"""The nightly job: evaluation on newer data, warm starts over changed data, and the final refit."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_trees_equal, make_quick_config, train

import nextitem_jax as nx

START_TIME = 1_700_000_000
DAY = 86_400
USER_COUNT = 40
MARKOV = nx.Config.for_model("markov", evaluation={"cutoffs": [5]})


def make_events(day_count):
    """Each user has one event per day, and mostly moves on to the next of 30 items."""
    rng = np.random.default_rng(0)
    items = (rng.integers(30, size=(USER_COUNT, 1)) + rng.choice([1, 1, 2], (USER_COUNT, 12)).cumsum(1)) % 30
    rows = [
        (f"u{user:02}", f"i{items[user, day]}", START_TIME + day * DAY + user)
        for user in range(USER_COUNT)
        for day in range(day_count)
    ]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


YESTERDAY = make_events(8)
TODAY = make_events(9)
CHANGED_DATASETS = {
    "times shifted by an hour": TODAY.assign(time=TODAY["time"] + 3600),
    "times shifted by a year": TODAY.assign(time=TODAY["time"] + 365 * DAY),
    "user IDs prefixed": TODAY.assign(user="x" + TODAY["user"]),
    "user IDs prefixed and times shifted": TODAY.assign(user="x" + TODAY["user"], time=TODAY["time"] + 3600),
    "item IDs prefixed": TODAY.assign(item="x" + TODAY["item"]),
}


@pytest.fixture(scope="module")
def markov_run():
    return train(nx.read_interactions(YESTERDAY), MARKOV)


@pytest.fixture(scope="module")
def network_run():
    return train(nx.read_interactions(YESTERDAY), make_quick_config(), final_refit=True)


def get_user_ids(run, held_out):
    return run.data.user_vocabulary.decode(held_out.users).to_pylist()


def test_newer_data_metrics_equal_those_of_recommendations(network_run):
    result, protocol = network_run.test(nx.read_interactions(TODAY), cutoffs=[5])
    recommender = nx.Recommender(network_run)
    targets = TODAY.groupby("user")["item"].last()
    hits = [item in recommender.recommend(user=user, k=5).items for user, item in targets.items()]
    assert result.per_user()["hr@5"].tolist() == hits
    assert (protocol["split"], protocol["users"]) == ("newer", USER_COUNT)


@pytest.mark.parametrize("first_day", [3, 8])
def test_newer_data_without_old_events_gives_same_ranks(markov_run, first_day):
    recent_events = TODAY[TODAY["time"] >= START_TIME + first_day * DAY]
    expected, _ = markov_run.test(nx.read_interactions(TODAY))
    actual, _ = markov_run.test(nx.read_interactions(recent_events))
    assert np.isfinite(expected.ranks).any()
    assert np.array_equal(actual.ranks, expected.ranks)


def test_newer_data_counts_unknown_item_as_cold_miss_and_scores_new_user(markov_run):
    time = START_TIME + 9 * DAY
    new_rows = pd.DataFrame([("u00", "new", time), ("v", "i3", time), ("v", "i4", time + 1)], columns=TODAY.columns)
    result, _ = markov_run.test(nx.read_interactions(pd.concat([YESTERDAY, new_rows])))
    assert (result.ranks[0], result.is_cold.tolist()) == (np.inf, [True, False])
    assert result.ranks[1] <= 2


def test_newer_data_without_new_events_is_rejected(markov_run):
    with pytest.raises(nx.UserError, match="no target that the run has never seen"):
        markov_run.test(nx.read_interactions(YESTERDAY))


def test_compared_runs_get_targets_that_neither_has_seen(markov_run):
    partial_events = TODAY[(TODAY["user"] < "u10") | (TODAY["time"] < START_TIME + 8 * DAY)]
    runs = [markov_run, train(nx.read_interactions(partial_events), MARKOV)]
    for run in runs:
        evaluator = run.create_test_evaluator(nx.read_interactions(TODAY), compared_runs=runs)
        assert get_user_ids(run, evaluator.held_out) == [f"u{user}" for user in range(10, USER_COUNT)]


@pytest.mark.parametrize("change", ["deleted", "edited"])
def test_changed_row_excludes_only_its_user(network_run, change):
    events = TODAY.drop(index=2) if change == "deleted" else TODAY.assign(time=TODAY["time"] + (TODAY.index == 2))
    data = nx.read_interactions(events)
    other_users = [f"u{user:02}" for user in range(1, USER_COUNT)]
    run = train(data, network_run.config, init_from=network_run)
    assert get_user_ids(run, run.split.validation) == get_user_ids(run, run.split.test) == other_users
    assert get_user_ids(network_run, network_run.create_test_evaluator(data).held_out) == other_users


@pytest.mark.parametrize("change", CHANGED_DATASETS)
def test_changed_dataset_gets_no_metric(network_run, change):
    data = nx.read_interactions(CHANGED_DATASETS[change])
    run = train(data, network_run.config, init_from=network_run.refit)
    assert not {"test", "validation"} & run.metrics.keys()
    with pytest.raises(nx.UserError, match="a leak cannot be ruled out"):
        network_run.test(data)


def test_final_refit_equals_separate_refit_and_makes_recommendations(network_run, tmp_path):
    refit = train(network_run.data, network_run.refit_config())
    saved_run = train(network_run.data, make_quick_config(), tmp_path, final_refit=True)
    assert saved_run.metrics["test"] == network_run.metrics["test"]
    assert_trees_equal(nx.Run.load(tmp_path).refit.variables, refit.variables)
    expected = nx.Recommender(refit).recommend(user="u01")
    assert nx.Recommender.load(tmp_path).recommend(user="u01").table == expected.table


def test_final_refit_is_ignored_after_further_training(tmp_path):
    data = nx.read_interactions(YESTERDAY)
    train(data, make_quick_config(training={"epochs": 1}), tmp_path, final_refit=True)
    extended_run = train(data, make_quick_config(training={"epochs": 4}), tmp_path)
    assert extended_run.metrics["best_epoch"] > 1
    assert nx.Run.load(tmp_path).refit is None
