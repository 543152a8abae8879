"""Event types, weights, ratings, time gaps and filtered events."""

import numpy as np
import pandas as pd
import pytest
from helpers import PUBLIC_DATA, make_quick_config, make_small_model, requires_public_data, train

import nextitem_jax as nx

START_TIME = 1_700_000_000
HOUR = 3600
MARKOV = nx.Config.for_model("markov", evaluation={"cutoffs": [10]})


def read_rows(rows, names=("user", "item", "time", "event"), **options):
    frame = pd.DataFrame(rows, columns=list(names))
    return nx.read_interactions(frame.assign(time=frame["time"] + START_TIME), **options)


def make_funnel_rows(user_count=300, item_count=100):
    """Each user views 6 random items, and adds to the cart and purchases every second one."""
    rng = np.random.default_rng(0)
    return [
        (f"u{user}", f"i{item}", visit * HOUR + 10 * step, event)
        for user in range(user_count)
        for visit, item in enumerate(rng.permutation(item_count)[:6])
        for step, event in enumerate(["view", "cart", "purchase"][: 3 if visit % 2 else 1])
    ]


def get_training_weights(data, event_weights=None, **splitting):
    split = nx.split_interactions(data, nx.Splitting(method="none", **splitting))
    return split.get_weighted_train(event_weights or {}).store.target_weights.tolist()


FUNNEL_ROWS = [
    ("u", "a", 0, "view"),
    ("u", "b", 10, "View"),
    ("u", "a", 20, "cart"),  # within 30 minutes of the view
    ("u", "a", 5 * HOUR, "purchase"),  # another type, right after the cart event
    ("u", "b", 6 * HOUR, "view"),
    ("u", "b", 6 * HOUR + 5, "view"),  # a reload
    ("u", "b", 9 * HOUR, "view"),  # a new visit
]


def test_default_targets_are_first_steps_of_funnels():
    assert get_training_weights(read_rows(FUNNEL_ROWS)) == [1, 1, 0, 0, 1, 0, 1]


def test_event_weights_go_to_first_step_of_funnel():
    assert get_training_weights(read_rows(FUNNEL_ROWS), {"view": 0.5, "PURCHASE": 5}) == [5, 0.5, 0, 0, 0.5, 0, 0.5]


def test_target_events_select_targets_and_event_weights_add_training_targets():
    data = read_rows(FUNNEL_ROWS)
    assert get_training_weights(data, target_events=("purchase",)) == [0, 0, 0, 1, 0, 0, 0]
    assert get_training_weights(data, {"cart": 2}, target_events=("purchase",)) == [0, 0, 2, 1, 0, 0, 0]


def test_weight_column_sets_target_weights():
    rows = [("u", "a", 0, 2.5), ("u", "b", 1, 0), ("u", "c", 2, 4)]
    data = read_rows(rows, ("user", "item", "time", "rating"), columns=nx.Columns(weight="rating"))
    assert get_training_weights(data) == [2.5, 0, 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"splitting": {"target_events": ["purchse"]}}, "unknown event type 'purchse': did you mean 'purchase'"),
        ({"training": {"event_weights": {"click": 2}}}, "unknown event type 'click'"),
        ({"training": {"event_weights": {"view": -1}}}, "must be finite and not negative"),
        ({"training": {"event_weights": {"view": 0, "cart": 0, "purchase": 0}}}, "Every training event has weight 0"),
    ],
)
def test_train_rejects_invalid_event_settings_before_writing(tmp_path, changes, message):
    with pytest.raises(nx.UserError, match=message):
        train(read_rows(make_funnel_rows(20)), MARKOV.change(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_train_rejects_target_events_without_types_or_without_usable_targets():
    config = MARKOV.change(splitting={"target_events": ["purchase"]})
    with pytest.raises(nx.UserError, match="requires event types"):
        train([[1, 2, 3]], config)
    with pytest.raises(nx.UserError, match="No user has two targets"):
        train(read_rows(FUNNEL_ROWS), config)


def test_read_interactions_takes_first_varying_column_as_event_type():
    rows = [("u", "a", 0, "web", "view", "x"), ("u", "b", 1, "web", "cart", "y")]
    data = read_rows(rows, ("user", "item", "time", "interaction", "event", "action"))
    assert set(data.event_type_names) == {"view", "cart"}


def test_read_interactions_rejects_negative_weight():
    rows = [("u", "a", 0, 1), ("u", "b", 1, -2)]
    with pytest.raises(nx.UserError, match=r"row 2.*-2"):
        read_rows(rows, ("user", "item", "time", "quantity"), columns=nx.Columns(weight="quantity"))


def test_random_funnels_score_at_chance_unless_ties_are_file_order():
    data = read_rows(make_funnel_rows())
    for name in ("markov", "user-frequency"):
        config = nx.Config.for_model(name, evaluation={"cutoffs": [10]})
        assert train(data, config).metrics["test"]["hr@10"] == pytest.approx(10 / 95, abs=0.06)
        assert train(data, config.change(splitting={"ties": "file-order"})).metrics["test"]["hr@10"] > 0.9


@requires_public_data
def test_shared_funnel_file_scores_at_chance():
    run = train(nx.read_interactions(PUBLIC_DATA.parent / "inputs" / "funnel.csv"), MARKOV)
    assert run.metrics["test"]["hr@10"] < 0.06


def test_purchases_after_views_are_ranked_as_repeats():
    config = nx.Config.for_model("user-frequency", splitting={"target_events": ["purchase"]})
    metrics = train(read_rows(make_funnel_rows()), config).metrics
    assert (metrics["protocol"]["exclude_seen"], metrics["protocol"]["target_events"]) == (False, ["purchase"])
    assert metrics["test"]["hr@10"] == 1


@pytest.mark.parametrize("feature", ["event_types", "ratings", "time_gaps"])
def test_auto_learns_structure_that_only_a_feature_reveals(feature):
    """The next item is 1 or 7 further, as the feature of the current event says."""
    rng = np.random.default_rng(0)
    is_long_step = rng.integers(2, size=(400, 6))
    items = (rng.integers(60, size=(400, 1)) + np.cumsum(np.roll(1 + 6 * is_long_step, 1, 1), 1)) % 60
    gaps = np.where(is_long_step, 100 * HOUR, HOUR) if feature == "time_gaps" else np.full((400, 6), HOUR)
    data = nx.Interactions.from_events(
        np.repeat(np.arange(400), 6),
        items.ravel(),
        START_TIME + gaps.cumsum(1).ravel(),
        event_types=np.where(is_long_step, "like", "view").ravel() if feature == "event_types" else None,
        event_features={"rating": 1.0 + 4 * is_long_step.ravel()} if feature == "ratings" else None,
    )
    settings = {} if feature == "event_types" else {feature: True}  # event types are read by default
    config = nx.Config.for_model(
        make_small_model("auto", width=32, dropout=0.0, prior=0.0, **settings),
        loss={"name": "softmax", "lookahead": ()},
        optimizer={"learning_rate": 0.02},
        training={"epochs": 30, "validate_every": 30, "batch_size": 200, "average_epochs": 0},
        evaluation={"cutoffs": [1]},
    )
    run = train(data, config)
    assert run.metrics["test"]["hr@1"] > 0.75  # without the feature, 0.5 is the best possible
    if feature == "event_types":
        assert len(nx.Recommender(run).recommend(["3"]).items) == 10
    else:
        with pytest.raises(nx.UserError, match="which the histories lack"):
            nx.Recommender(run).recommend(["3"])


def test_filtered_events_count_as_seen_in_recommendations_and_evaluation(tmp_path):
    ratings = {"fan": "a5 b5 a5 b5 x5 y5", "critic": "a1 c5 d5 b1 e5", "late": "c5 d5 e5 a1"}
    rows = [
        (user, event[0], index, int(event[1]))
        for user, events in ratings.items()
        for index, event in enumerate(events.split())
    ]
    data = read_rows(rows, ("user", "item", "time", "rating"), filters=nx.Filters(min_rating=4))
    config = nx.Config.for_model("popular", evaluation={"exclude_seen": True})
    train(data, config, tmp_path / "run")
    run = nx.Run.load(tmp_path / "run")
    recommender = nx.Recommender(run)

    assert set(recommender.recommend(user="critic").items) == {"x", "y"}
    for batches in (recommender.recommend_many(), recommender.recommend_many(data)):
        table = next(batches).table.to_pandas()
        assert set(table["item"][table["user"] == "critic"]) == {"x", "y"}
    # The critic's earlier low ratings are excluded from the ranking, but the other user's later one is not.
    critic_rank, _, late_rank = run.test()[0].ranks
    assert (critic_rank, late_rank) == (3, 5)


def test_run_with_other_event_types_does_not_resume(tmp_path):
    rows = make_funnel_rows(20)
    train(read_rows(rows), make_quick_config(), tmp_path)
    with pytest.raises(nx.UserError, match="its event features differ"):
        train(read_rows([*rows[:-1], (*rows[-1][:3], "cart")]), make_quick_config(), tmp_path)


def test_align_event_types_keeps_each_events_type():
    data = read_rows(FUNNEL_ROWS).align_event_types(["purchase", "click"])
    assert data.event_type_names == ("purchase", "click", "view", "cart")
    types = [data.event_type_names[index - 1] for index in data.histories.event_features["event_type"]]
    assert types == [row[3].lower() for row in FUNNEL_ROWS]
