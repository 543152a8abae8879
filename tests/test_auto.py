"""The features of `auto` beyond the model contract: data-dependent defaults, count statistics and repeats."""

import numpy as np
import pytest
import references
from helpers import assert_trees_equal, make_quick_config, make_random_sequences, make_small_model, train

import nextitem_jax as nx
from nextitem_jax.models import transition_counts

pytestmark = pytest.mark.xdist_group("auto")
SEQUENCES = make_random_sequences()


@pytest.fixture(scope="module")
def run():
    return train(SEQUENCES, make_quick_config("auto"))


def resolve_auto_config(sequences, **sections):
    split = nx.leave_one_out(nx.read_interactions(sequences))
    return nx.Config.for_model("auto", **sections).apply_data_defaults(split)


@pytest.mark.parametrize("events_per_block", [1, 17, 10**6])
@pytest.mark.parametrize("seed", range(3))
def test_find_top_successors_matches_dense_matrix(monkeypatch, events_per_block, seed):
    monkeypatch.setattr(transition_counts, "_EVENTS_PER_BLOCK", events_per_block)
    rng = np.random.default_rng(seed)
    data = nx.Interactions.from_sequences([rng.zipf(1.5, rng.integers(1, 9)).clip(max=25).tolist() for _ in range(30)])
    sequences = np.split(data.histories.items, data.histories.offsets[1:-1])
    expected = references.compute_transition_strengths(sequences, data.num_items, order=3, decay=0.7)
    successors, strengths = transition_counts.find_top_successors(
        data.histories, data.num_items, order=3, decay=0.7, successor_count=4
    )
    np.testing.assert_allclose(strengths, -np.sort(-expected)[:, :4], rtol=1e-5)
    np.testing.assert_allclose(strengths, np.take_along_axis(expected, successors, 1), rtol=1e-5)


def test_count_late_events_decays_with_each_later_event():
    histories = nx.Interactions.from_sequences([["a", "b", "c"], ["a"]]).histories
    expected = np.array([0, 0.25 + 1, 0.5, 1]) * 4 / 2.75
    np.testing.assert_allclose(transition_counts.count_late_events(histories, 3, decay=0.5), expected)


def test_compute_recency_bias_compares_recent_events_with_steady_demand():
    events = {"user": [1, 1, 2, 2], "item": ["a", "b", "a", "c"], "time": [1, 500, 2, 500]}
    histories = nx.read_interactions(events).histories
    # Three, two or no quarters of the events are later, and each quarter halves a weight. The mean weight is 19/32.
    expected = np.log([1, (1 / 8 + 1 / 4 + 1) / (38 / 32 + 1), 2 / (19 / 32 + 1), 2 / (19 / 32 + 1)])
    biases = transition_counts.compute_recency_bias(histories, 3, time_scale=0.25 / np.log(2), smoothing=1)
    np.testing.assert_allclose(biases, expected)


@pytest.mark.parametrize(
    ("history_length", "item_count", "width", "max_length", "dropout", "untied", "temperature", "repeats"),
    [
        (10, 9000, 128, 50, 0.5, False, 0.1, False),
        (300, 5, 128, 100, 0.15, True, 0.05, True),
        (250_000, 5, 64, 100, 0.15, True, 0.05, True),
    ],
    ids=["sparse", "dense", "large"],
)
def test_auto_defaults_depend_on_training_events(
    history_length, item_count, width, max_length, dropout, untied, temperature, repeats
):
    sequences = np.random.default_rng(0).integers(item_count, size=(9, history_length)).tolist()
    config = resolve_auto_config(sequences)
    assert config.model.width == width
    assert config.model.max_length == max_length
    assert config.model.dropout == dropout
    assert config.model.untied == untied
    assert config.model.repeats == repeats
    assert config.loss.temperature == temperature
    assert resolve_auto_config(sequences, model={"dropout": 0.0}).model.dropout == 0


def test_auto_defaults_do_not_override_explicit_settings():
    sequences = make_random_sequences(200, 12, 10)
    assert resolve_auto_config(sequences).model.untied
    explicit_settings = {"model": {"untied": False, "prior": 0}, "loss": {"temperature": 1, "avoid": "target"}}
    config = resolve_auto_config(sequences, **explicit_settings)
    assert config == config.change(**explicit_settings)
    assert config.loss.negatives == 500


@pytest.mark.parametrize(("user_count", "expected_prior"), [(10, 0.28), (50, 0.08), (200, 0.04)])
def test_auto_default_prior_decreases_with_events_per_item(user_count, expected_prior):
    assert resolve_auto_config([list(range(20))] * user_count).model.prior == expected_prior


@pytest.mark.parametrize(("exclude_seen", "avoid", "repeats"), [(None, "history", False), (False, "auto", True)])
def test_auto_defaults_depend_on_exclude_seen(exclude_seen, avoid, repeats):
    config = resolve_auto_config([list(range(150))] * 3, evaluation={"exclude_seen": exclude_seen})
    assert config.loss.avoid == avoid
    assert config.model.repeats == repeats


def test_auto_enables_recency_for_refit_and_temporal_split():
    events = [
        (user, item, 100 * step + user) for user, items in enumerate(SEQUENCES) for step, item in enumerate(items)
    ]
    users, items, times = zip(*events, strict=True)
    data = nx.read_interactions({"user": users, "item": items, "time": times})
    leave_one_out_run = train(data, make_quick_config("auto"))
    refit_run = train(data, leave_one_out_run.refit_config())
    warm_started_run = train(data, leave_one_out_run.config, init_from=refit_run)
    temporal_config = make_quick_config("auto").apply_data_defaults(nx.split_interactions(data, nx.Splitting("time")))
    assert leave_one_out_run.config.model.recency is None
    assert refit_run.config.model.recency is True
    assert warm_started_run.config.model.recency is True
    assert temporal_config.model.recency is True

    bias_without_recency = refit_run.model.clone(recency=False).counted(refit_run.split.train)["bias"]
    recency_bias = transition_counts.compute_recency_bias(data.histories, data.num_items, time_scale=0.02, smoothing=2)
    bias = refit_run.variables["counts"]["bias"]
    np.testing.assert_allclose(bias - bias_without_recency, 0.5 * recency_bias, atol=1e-6)


def test_auto_counts_ignore_held_out_events(run):
    swapped_held_out = [[*items[:-2], *other[-2:]] for items, other in zip(SEQUENCES, SEQUENCES[::-1], strict=True)]
    assert run.variables["counts"]["evidence"].any()
    assert_trees_equal(train(swapped_held_out, run.config).variables["counts"], run.variables["counts"])


def test_auto_prior_does_not_affect_trained_weights():
    def train_variables(prior):
        # One epoch, since the prior may change which of several epochs is selected.
        return train(SEQUENCES, make_quick_config("auto", model={"prior": prior}, training={"epochs": 1})).variables

    with_prior = train_variables(0.28)
    assert_trees_equal({name: with_prior[name] for name in ("tables", "params")}, train_variables(0.0))


def test_auto_resumes_with_same_counts(run, tmp_path):
    train(SEQUENCES, run.config.change(training={"epochs": 1}), tmp_path)
    assert_trees_equal(train(SEQUENCES, run.config, tmp_path).variables, run.variables)


def test_auto_warm_start_recomputes_counts_on_new_data(run):
    new_data = nx.Interactions.from_sequences([[*items, 40 + items[0] % 3] for items in SEQUENCES])
    new_run = train(new_data, run.config, init_from=run)
    assert_trees_equal(new_run.variables["counts"], new_run.model.counted(new_run.split.train))


def test_export_of_auto_requires_without_boosts(run, tmp_path):
    with pytest.raises(nx.UserError, match="without_boosts"):
        nx.export(nx.Recommender(run), tmp_path / "index")


def test_auto_scores_exceed_vector_scores_by_successor_boosts(run):
    recommender = nx.Recommender(run)
    item_ids = run.data.item_ids.to_pylist()
    item = SEQUENCES[0][0]
    vector_scores = nx.item_vectors(recommender, without_boosts=True) @ nx.query_vector(recommender, [item])
    recommendations = recommender.recommend([item], k=40)
    boosts = recommendations.scores - vector_scores[[item_ids.index(item_id) for item_id in recommendations.items]]
    evidence = run.variables["counts"]["evidence"][item_ids.index(str(item)) + 1]
    np.testing.assert_allclose(boosts.sum(), run.model.prior * evidence.sum(), rtol=1e-3)


def test_auto_repeat_term_learns_lag_of_repeated_item():
    # Each user cycles through three items that no other user has. A table of width 2 cannot memorize 900 items.
    sequences = np.tile(np.random.default_rng(0).permutation(900).reshape(300, 3), 3).tolist()
    config = nx.Config.for_model(
        make_small_model("auto", width=2, prior=0.0),
        optimizer={"learning_rate": 0.02},
        training={"epochs": 20},
        evaluation={"cutoffs": (1,)},
    )
    run = train(sequences, config)
    assert run.config.model.repeats
    assert run.metrics["test"]["hr@1"] > 0.9
