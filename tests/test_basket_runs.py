"""Baskets, event types, weights and filtered events together, through every stage of a run."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from basket_helpers import DAY, START_TIME, make_basket_rows, to_dataset
from helpers import assert_trees_close, assert_trees_equal, make_quick_config, make_small_model, train

import nextitem_jax as nx

pytestmark = pytest.mark.xdist_group("basket_runs")

DAY_COUNT = 7
CONFIG = make_quick_config(training={"event_weights": {"purchase": 3}})
MARKOV = nx.Config.for_model("markov")
POPULAR = nx.Config.for_model("popular")


def make_events():
    """Returns up to `DAY_COUNT` daily baskets per user, with random types, ratings and weights."""
    events = pd.DataFrame(make_basket_rows(), columns=["user", "item", "time"])
    rng = np.random.default_rng(0)
    return events.assign(
        event=rng.choice(["view", "purchase"], len(events), p=[0.6, 0.4]),
        rating=rng.integers(1, 6, len(events)),
        quantity=rng.integers(1, 4, len(events)),
    )


def read_events(events):
    return nx.read_interactions(events, columns=nx.Columns(weight="quantity"), filters=nx.Filters(min_rating=2))


def get_day_start(day):
    return START_TIME + day * DAY


def decode_baskets(run, held_out):
    """Returns the target item IDs by user ID."""
    user_ids = run.data.user_vocabulary.decode(held_out.users).to_pylist()
    baskets = np.split(held_out.targets.values, held_out.targets.offsets[1:-1])
    item_ids = (set(run.data.item_vocabulary.decode(basket).to_pylist()) for basket in baskets)
    return dict(zip(user_ids, item_ids, strict=True))


def get_last_baskets(events):
    """Returns the item IDs of each user's newest events, by user ID."""
    is_last = events["time"] == events.groupby("user")["time"].transform("max")
    return events[is_last].groupby("user")["item"].agg(set).to_dict()


EVENTS = make_events()
OLDER_EVENTS = EVENTS[EVENTS["time"] < get_day_start(4)]


@pytest.fixture(scope="module")
def run():
    return train(read_events(EVENTS), CONFIG)


@pytest.mark.slow
@pytest.mark.parametrize("name", nx.MODELS)
def test_model_scores_at_chance_on_random_bundles(name):
    """Each basket is a whole bundle of 1 to 4 items, so any item of a target's own basket would reveal it."""
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", f"i{bundle}-{index}", get_day_start(day))
        for user in range(400)
        for day, bundle in enumerate(rng.permutation(40)[: rng.integers(4, 8)])
        for index in range(1 + bundle % 4)
    ]
    config = make_quick_config(name, training={"epochs": 6, "validate_every": 6}, evaluation={"cutoffs": [10]})
    if config.model.is_gradient_trained:
        config = config.change(optimizer={"learning_rate": 0.01})
    metrics = train(to_dataset(rows), config).metrics
    assert np.isfinite(metrics["losses"]).all()
    assert metrics["test"]["recall@10"] == pytest.approx(10 / 89, abs=0.06)


@pytest.mark.parametrize("name", ["transrec", pytest.param("auto", marks=pytest.mark.slow)])
def test_weighted_baskets_train_equally_on_one_and_four_devices(name):
    config = make_quick_config(
        name,
        optimizer={"name": "sgd", "learning_rate": 1.0},
        training={"epochs": 1, "batch_size": 9999, "event_weights": {"purchase": 3}},
    )
    expected, actual = (train(read_events(EVENTS), config, devices=device_count) for device_count in (1, 4))
    assert_trees_close(actual.variables, expected.variables, rtol=1e-3, atol=1e-5)
    for key in ("test", "losses"):
        assert actual.metrics[key] == pytest.approx(expected.metrics[key], rel=1e-5)


def test_resumed_run_on_shuffled_rows_equals_uninterrupted_run(run, tmp_path):
    train(read_events(EVENTS), CONFIG.change(training={"epochs": 1}), tmp_path)
    train(read_events(EVENTS.sample(frac=1, random_state=0)), CONFIG, tmp_path)
    resumed = nx.Run.load(tmp_path)
    assert_trees_equal(resumed.variables, run.variables)
    assert resumed.metrics["losses"] == run.metrics["losses"]
    assert resumed.test(devices=jax.devices()[:1])[0].means() == run.metrics["test"]


@pytest.mark.parametrize("ties", [None, "basket", "file-order"])
def test_event_store_preserves_event_types_filtered_events_and_ties(tmp_path, ties):
    data = dataclasses.replace(read_events(EVENTS), ties=ties)
    nx.save_interactions(data, tmp_path)
    loaded = nx.read_interactions(tmp_path)
    assert (loaded.ties, loaded.event_type_names) == (ties, ("view", "purchase"))
    assert len(loaded.filtered_events.items) > 0
    assert_trees_equal(vars(loaded.filtered_events), vars(data.filtered_events))
    assert_trees_equal(loaded.histories.event_features, data.histories.event_features)


def test_sampled_ranks_against_all_unseen_items_equal_full_ranks():
    config = MARKOV.change(evaluation={"exclude_seen": True})
    older_run = train(read_events(OLDER_EVENTS), config)
    for data in (None, read_events(EVENTS)):
        expected, _ = older_run.test(data)
        actual, _ = older_run.test(data, negatives=older_run.data.num_items)
        assert np.isfinite(expected.ranks).any()
        for name, values in expected.per_user().items():
            np.testing.assert_allclose(actual.per_user()[name], values, err_msg=name)


def test_temporal_split_holds_out_last_basket_of_each_period():
    rows = make_basket_rows()
    periods = {"validation_from": str(get_day_start(3)), "test_from": str(get_day_start(5))}
    run = train(to_dataset(rows), POPULAR.change(splitting={"method": "time", **periods}))
    events = pd.DataFrame(rows, columns=["user", "item", "time"])
    assert run.split.train.lengths.sum() == (events["time"] < get_day_start(3)).sum()
    for held_out, first_day, end_day in [(run.split.validation, 3, 5), (run.split.test, 5, DAY_COUNT)]:
        period = events[events["time"].between(get_day_start(first_day), get_day_start(end_day), "left")]
        assert decode_baskets(run, held_out) == get_last_baskets(period)


@pytest.mark.slow
def test_blend_ranks_same_targets_as_its_members(run, tmp_path):
    markov_run = train(read_events(EVENTS), MARKOV)
    blended = nx.blend([run, markov_run], tmp_path, devices=jax.devices()[:1])
    assert blended.metrics["protocol"] == run.metrics["protocol"]
    assert nx.Run.load(tmp_path).test()[0].means() == pytest.approx(blended.metrics["test"])


@pytest.mark.slow
def test_warm_start_holds_out_only_new_baskets_after_type_frequencies_change(tmp_path):
    older_events = EVENTS[EVENTS["time"] < get_day_start(3)]
    newer_events = EVENTS.drop(index=older_events.index).assign(event="purchase")
    config = nx.Config.for_model(make_small_model("auto"), training={"epochs": 1})
    source = train(read_events(older_events), config, final_refit=True)
    data = read_events(pd.concat([older_events, newer_events]))
    assert data.event_type_names == source.data.event_type_names[::-1]

    train(data, source.config, tmp_path, init_from=source, final_refit=True)

    run = nx.Run.load(tmp_path)
    assert run.config.model.event_types
    assert run.data.event_type_names == run.refit.data.event_type_names == source.data.event_type_names
    assert run.refit.split.train.lengths.sum() == data.num_events
    assert (run.split.train.lengths >= run.warm_start_lengths).all()
    assert run.test()[0].means() == pytest.approx(run.metrics["test"])
    assert len(nx.Recommender(run).recommend(user="u1", k=3).items) == 3


@pytest.mark.parametrize("name", ["popular", "user-frequency", "markov", "transrec"])
def test_train_rejects_split_without_training_target(name, tmp_path):
    events = pd.DataFrame(
        {
            "user": "u",
            "item": list("abcd"),
            "time": get_day_start(np.arange(4)),
            "event": ["view", "view", "purchase", "purchase"],
        }
    )
    config = make_quick_config(name, splitting={"target_events": ["purchase"]})
    with pytest.raises(nx.UserError, match=r"No training event is a target.*Splitting\.target_events='purchase'"):
        train(nx.read_interactions(events), config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_metrics_of_tied_targets_do_not_depend_on_largest_cutoff():
    # The test targets x, y and z are the only unseen items, and all have a training count of 0.
    events = [("a", 0), ("b", 1), ("x", 2), ("y", 2), ("z", 2)]
    data = to_dataset([("u", item, get_day_start(day)) for item, day in events])
    run = train(data, POPULAR.change(evaluation={"exclude_seen": True}))
    assert run.test(cutoffs=[2, 5])[0].means()["recall@2"] == pytest.approx(2 / 3)
    assert run.test(cutoffs=[2])[0].means()["recall@2"] == pytest.approx(2 / 3)


def test_presplit_data_with_doubled_rows_validates_on_last_training_basket():
    events = EVENTS[["user", "item", "time"]]
    is_test = events["time"] >= get_day_start(4)
    train_events = events[~is_test]
    run = train(nx.read_interactions(pd.concat([train_events] * 2), test=events[is_test]), POPULAR)
    later_events = train_events[train_events["time"] >= get_day_start(1)]
    assert decode_baskets(run, run.split.validation) == get_last_baskets(later_events)
    assert decode_baskets(run, run.split.test) == get_last_baskets(events[is_test])


def test_basket_run_rejects_newer_data_without_timestamps():
    run = train(nx.read_interactions(OLDER_EVENTS), POPULAR)
    with pytest.raises(nx.UserError, match=r"`data` has no timestamps.*`Columns\.time`"):
        run.test(nx.read_interactions(EVENTS.drop(columns="time")))
