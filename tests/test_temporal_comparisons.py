"""Comparisons on rolling temporal folds, and of saved runs on newer data."""

import itertools
import re

import numpy as np
import pandas as pd
import pytest
from helpers import get_command_output, make_quick_config, train

import nextitem_jax as nx
from nextitem_jax.data.splits import split_interactions
from nextitem_jax.studies.comparison import Comparison
from nextitem_jax.studies.fold_splits import make_folds
from nextitem_jax.studies.folds import compare_folds

pytestmark = pytest.mark.usefixtures("in_tmp_path")

START_SECONDS = 1_700_000_000
CONFIGS = {name: make_quick_config(name) for name in ("popular", "markov")}


def make_events(count=1000):
    """Returns one event per hour, of a growing catalogue."""
    rng = np.random.default_rng(0)
    steps = np.arange(count)
    columns = {"user": rng.integers(30, size=count), "item": rng.integers(20 + steps // 50)}
    return pd.DataFrame(columns | {"timestamp": START_SECONDS + 3600 * steps})


def make_dataset(events):
    return nx.Interactions.from_events(events["user"], events["item"], events["timestamp"])


EVENTS = make_events()
DATA = make_dataset(EVENTS)


@pytest.mark.parametrize("time_offset", [np.timedelta64(0, "ns"), np.timedelta64(123_456_789, "ns")])
def test_make_folds_rolls_periods_and_ends_data_with_test_period(time_offset):
    times = EVENTS["timestamp"].to_numpy().astype("datetime64[s]").astype("datetime64[ns]") + time_offset
    data = nx.Interactions.from_events(EVENTS["user"], EVENTS["item"], times)
    folds = make_folds(data, nx.Splitting(), 3)
    datasets = [fold.select_events(data) for fold in folds]
    splits = [split_interactions(dataset, fold.settings) for dataset, fold in zip(datasets, folds, strict=True)]
    assert [dataset.num_events for dataset in datasets] == [900, 950, 1000]
    assert [split.train.lengths.sum() for split in splits] == [800, 850, 900]
    for earlier, later in itertools.pairwise(splits):
        assert earlier.metadata["test_from"] == later.metadata["validation_from"]
    assert splits[-1].metadata == split_interactions(data, nx.Splitting("time")).metadata


def test_compare_folds_reads_nothing_later_and_averages_folds(tmp_path):
    changed_events = EVENTS.copy()
    changed_events.loc[950:, "item"] += 100
    comparison = compare_folds(DATA, CONFIGS, folds=2, baselines=False)
    changed = compare_folds(make_dataset(changed_events), CONFIGS, folds=2, baselines=False)
    means = [fold.compute_mean("markov", "ndcg@10") for fold in comparison.folds]
    changed_means = [fold.compute_mean("markov", "ndcg@10") for fold in changed.folds]
    assert means[0] == changed_means[0]
    assert means[1] != changed_means[1]
    assert comparison.compute_mean("markov", "ndcg@10") == pytest.approx(np.mean(means))
    assert comparison.to_arrow()["fold"].to_pylist() == [1, 1, 2, 2]

    for report in (changed, comparison):
        report.write(tmp_path)
    assert "mean of 2 folds" in (tmp_path / "comparison.md").read_text()
    assert (tmp_path / "fold-2" / "comparison.md").exists()


@pytest.mark.parametrize(
    ("data", "folds", "splitting", "message"),
    [
        (DATA, 1, {}, "at least 2, got 1"),
        (nx.Interactions.from_sequences([list("abcdef")]), 2, {}, "requires timestamps"),
        (make_dataset(EVENTS.assign(timestamp=START_SECONDS + EVENTS.index // 400)), 2, {}, "too few distinct"),
        (make_dataset(EVENTS.assign(user=EVENTS.index)), 2, {}, "leaves fold 1 without"),
        (DATA, 2, {"method": "time", "test_from": "2023-12-01"}, "chooses its own periods"),
    ],
)
def test_compare_folds_rejects_invalid_input(data, folds, splitting, message):
    with pytest.raises(nx.UserError, match=message):
        compare_folds(data, {"popular": make_quick_config("popular", splitting=splitting)}, folds=folds)


def test_comparison_on_newer_data_tests_serving_runs_on_targets_that_no_run_has_seen():
    yesterday = train(make_dataset(EVENTS[:700]), CONFIGS["markov"])
    today = train(make_dataset(EVENTS[:985]), CONFIGS["markov"], final_refit=True)
    assert yesterday.data.num_items < today.data.num_items
    comparison = Comparison.from_runs([("yesterday", yesterday), ("today", today)], DATA)
    user_counts = [len(model.results[0].test.users) for model in comparison.models.values()]
    assert user_counts == [EVENTS[985:]["user"].nunique()] * 2
    expected, _ = today.test(DATA)
    np.testing.assert_array_equal(comparison.models["today"].results[0].test.ranks, expected.ranks)
    assert 0 < comparison.p_values[frozenset(["yesterday", "today"])] < 1


def test_comparison_on_newer_data_rejects_runs_with_different_ties():
    runs = [
        (ties, train(make_dataset(EVENTS[:900]), make_quick_config("popular", splitting={"ties": ties})))
        for ties in ("basket", "file-order")
    ]
    with pytest.raises(nx.UserError, match=r"`Splitting\.ties` is 'file-order' and 'basket'"):
        Comparison.from_runs(runs, DATA)


def test_compare_command_reads_newer_data_with_stored_options():
    EVENTS.rename(columns={"user": "a", "item": "b"}).to_csv("events.csv", index=False)
    columns = nx.Columns(user="a", item="b", time="timestamp")
    for workdir, event_count in (("yesterday", 900), ("today", 985)):
        filters = nx.Filters(until=str(EVENTS["timestamp"][event_count]))
        train(nx.read_interactions("events.csv", columns, filters), CONFIGS["markov"], workdir, final_refit=True)
    output = get_command_output("compare", "--runs=yesterday,today", "--data=events.csv")
    assert f"{EVENTS[985:]['user'].nunique()} users, on newer events" in output
    row_names = re.findall(r"(?m)^(\S.*?) +1 +\d\.\d+ ±", output)
    assert row_names == [
        "markov (yesterday)",
        "markov (today)",
        "popular",
        "recent-popular",
        "user-frequency",
        "markov",
    ]


def test_compare_command_reports_each_fold():
    EVENTS.to_csv("events.csv", index=False)
    output = get_command_output("compare", "--models=markov", "--folds=2", "--data=events.csv", "--nobaselines")
    assert re.search(r"Fold 1 +Fold 2\n.*\nmarkov +0\.\d+ +0\.\d+\n", output)
    assert "Ties: basket" in output
