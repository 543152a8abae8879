"""The basket protocol: preparation, targets, packing and metrics, against slow references."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from basket_helpers import DAY, START_TIME, group_baskets, make_basket_rows, to_dataset
from helpers import assert_trees_equal, make_quick_config, train

import nextitem_jax as nx
from nextitem_jax import sampling
from nextitem_jax.data.protocol import apply_protocol
from nextitem_jax.data.targets import mark_targets
from nextitem_jax.models.leaks import make_random_variables
from nextitem_jax.models.transition_counts import count_transitions
from nextitem_jax.training import objective

MARKOV = nx.Config.for_model("markov")


def decode_rows(data, ragged):
    return [set(data.item_vocabulary.decode(row).to_pylist()) for row in np.split(ragged.values, ragged.offsets[1:-1])]


def test_split_holds_out_last_two_baskets_with_strictly_earlier_inputs():
    rows = make_basket_rows()
    data = to_dataset(rows)
    split = nx.split_interactions(data, nx.Splitting())
    baskets = {user: baskets for user, baskets in group_baskets(rows).items() if len(baskets) >= 3}
    for held_out, index in [(split.validation, -2), (split.test, -1)]:
        users = data.user_vocabulary.decode(held_out.users).to_pylist()
        assert users == sorted(baskets)
        assert decode_rows(data, held_out.targets) == [baskets[user][index] for user in users]
        assert held_out.lengths.tolist() == [sum(map(len, baskets[user][:index])) for user in users]
    assert np.array_equal(split.train.lengths[split.validation.users - 1], split.validation.lengths)


def test_split_with_distinct_timestamps_equals_leave_one_out():
    data = to_dataset([(user, item, START_TIME + index) for index, (user, item, _) in enumerate(make_basket_rows())])
    actual, expected = nx.split_interactions(data, nx.Splitting()), nx.leave_one_out(data)
    assert np.array_equal(actual.train.lengths, expected.train.lengths)
    assert np.array_equal(
        actual.test.targets.values, data.histories.items[expected.test.starts + expected.test.lengths]
    )


def test_split_moves_basket_that_spans_presplit_files_to_later_file():
    data = to_dataset([("u", item, START_TIME + day) for item, day in zip("abcde", [0, 1, 2, 2, 2], strict=True)])
    split = nx.split_interactions(dataclasses.replace(data, split_offsets=np.array([[1, 3]])), nx.Splitting())
    assert decode_rows(data, split.test.targets) == [set("cde")]
    assert split.test.lengths.tolist() == [2]


def test_apply_protocol_keeps_only_training_basket_of_presplit_data_in_training():
    data = to_dataset([("u", item, START_TIME + day) for item, day in zip("abcd", [0, 0, 0, 1], strict=True)])
    data = apply_protocol(dataclasses.replace(data, split_offsets=np.array([[2, 3]])), nx.Splitting())
    assert data.split_offsets.tolist() == [[3, 3]]


def test_split_rejects_data_without_three_timestamps():
    data = to_dataset([(user, item, START_TIME) for user, item, _ in make_basket_rows()])
    with pytest.raises(nx.UserError, match=r"3 distinct timestamps.*Splitting\.ties='file-order'"):
        nx.split_interactions(data, nx.Splitting())


@pytest.mark.parametrize(("regime", "max_history"), [("shifted", 6), ("window", 3), ("window", 0), ("prefix", 5)])
@pytest.mark.parametrize("target_fraction", [1.0, 0.3])
def test_training_rows_predict_each_target_once_from_end_of_previous_basket(regime, max_history, target_fraction):
    events = mark_targets(to_dataset(make_basket_rows(item_count=90, max_basket_size=70)), nx.Splitting())
    is_target = np.random.default_rng(0).random(len(events.items)) < target_fraction
    event_ids = np.arange(1, len(events.items) + 1, dtype=np.int32)  # as items, so that the batch identifies events
    events = dataclasses.replace(events, items=event_ids, target_weights=(is_target * event_ids).astype(np.float32))
    min_history = min(max_history, 1)
    expected = {}
    for start, stop in itertools.pairwise(events.offsets):
        for event in range(start, stop):
            earlier_ids = event_ids[start:stop][events.times[start:stop] < events.times[event]].tolist()
            if is_target[event] and len(earlier_ids) >= min_history:
                expected[event + 1] = earlier_ids

    rows = nx.training_rows(events, regime=regime, max_history=max_history, min_history=min_history)
    batch = rows.batch()

    assert sorted(batch.targets[batch.targets > 0]) == sorted(expected)
    assert rows.num_targets == len(expected)
    assert np.array_equal(batch.target_weights, batch.targets)
    for row, index in zip(*np.nonzero(batch.targets), strict=True):
        query = batch.query_indices[row, index]
        in_segment = batch.segments[row] == batch.segments[row, query]
        visible = in_segment if regime == "prefix" else in_segment & (np.arange(rows.row_length) <= query)
        inputs = [item for item in batch.items[row, visible].tolist() if item]
        earlier_ids = expected[batch.targets[row, index]]
        assert batch.segments[row, query] > 0
        assert inputs == earlier_ids[len(earlier_ids) - len(inputs) :]
        assert len(inputs) >= min(len(earlier_ids), 1 if regime == "shifted" else max_history)


@pytest.mark.parametrize("name", ["atm", "auto"])
def test_loss_of_basket_equals_sum_over_its_items_as_separate_histories(name):
    config = make_quick_config(name, loss={"name": "softmax", "lookahead": (), "avoid": "history"})
    model = config.model.clone(dropout=0.0) if name == "auto" else config.model
    model = model.sized(8, 1)
    variables = make_random_variables(model)
    sampler = sampling.make_sampler(8)

    def compute_loss(items, times):
        weights = (np.array(times) == max(times)) * np.array(items, np.float32)
        offsets = np.array([0, len(items)])
        events = nx.Histories(np.ones(1, np.int32), offsets, np.array(items), np.array(times), {}, True, weights)
        batch = nx.training_rows(events, regime=model.regime, max_history=model.max_history).batch()
        samples = objective.draw_step_samples(jax.random.key(0), config.loss, sampler, batch)
        compute_total_loss = jax.jit(objective.compute_total_loss, static_argnums=(0, 1))
        return float(compute_total_loss(model, config.loss, variables, sampler, batch, samples))

    separate_losses = [compute_loss([1, 2, item], [0, 1, 2]) for item in (3, 4, 5, 6)]
    assert compute_loss([1, 2, 3, 4, 5, 6], [0, 1, 2, 2, 2, 2]) == pytest.approx(sum(separate_losses), rel=1e-5)


def test_count_transitions_pairs_no_events_of_one_basket():
    times = np.array([0, 0, 1, 1, 2])
    events = nx.Histories(np.ones(1), np.array([0, 5]), np.array([1, 2, 3, 4, 5]), times, has_baskets=True)
    expected = np.zeros((6, 6))
    expected[2, [3, 4]] = expected[4, 5] = 1
    expected[1, [3, 4]] = expected[3, 5] = 0.5
    assert np.array_equal(count_transitions(events, 5, order=2, decay=0.5).toarray(), expected)


def test_apply_protocol_ignores_row_order_duplicates_and_outliers():
    rows = make_basket_rows()
    clean = apply_protocol(to_dataset(rows), nx.Splitting())
    shuffled_rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    bot_rows = [("bot", f"i{index % 45}", START_TIME + index) for index in range(2000)]
    variants = {
        "shuffled": (shuffled_rows, {}),
        "doubled": (rows + rows, {"an exact duplicate": len(rows)}),
        "newest repeated": (rows + rows[-200:], {"an exact duplicate": 200}),
        "bot": (rows + bot_rows, {"an outlier user": 2000}),
    }
    for name, (variant_rows, dropped) in variants.items():
        data = apply_protocol(to_dataset(variant_rows), nx.Splitting())
        assert (name, data.fingerprint, data.dropped) == (name, clean.fingerprint, dropped)


def test_apply_protocol_keeps_every_row_in_file_order_and_outliers_on_request():
    data = to_dataset(2 * make_basket_rows() + [("bot", "i1", START_TIME + index) for index in range(2000)])
    assert apply_protocol(data, nx.Splitting(ties="file-order")).fingerprint == data.fingerprint
    assert "bot" in apply_protocol(data, nx.Splitting(drop_outliers=False)).user_ids.to_pylist()


def test_apply_protocol_orders_baskets_independently_of_id_order():
    rows = [(f"u{user}", item, START_TIME + user) for user in range(400) for item in "ab"]
    first_items = apply_protocol(to_dataset(rows), nx.Splitting()).histories.items[::2]
    assert np.mean(first_items == 1) == pytest.approx(0.5, abs=0.1)


def test_train_on_doubled_shuffled_rows_with_bot_equals_train_on_clean_rows():
    rows = make_basket_rows()
    messy_rows = (rows + rows)[::-1] + [("bot", f"i{index % 45}", START_TIME + index) for index in range(2000)]
    clean, messy = (train(to_dataset(variant), make_quick_config()) for variant in (rows, messy_rows))
    assert_trees_equal(messy.variables, clean.variables)
    assert (messy.metrics["test"], messy.metrics["protocol"]) == (clean.metrics["test"], clean.metrics["protocol"])


def test_seen_items_stay_excluded_when_only_few_active_users_repeat():
    sequences = [list(range(user, user + 10)) for user in range(200)] + [[0, 1] * 45] * 5
    data = nx.Interactions.from_sequences(sequences)
    assert nx.Evaluation().excludes_seen(nx.split_interactions(data, nx.Splitting()))
    assert not nx.Evaluation().excludes_seen(nx.leave_one_out(data))


@pytest.mark.parametrize("name", ["markov", "transrec"])
def test_random_two_item_bundles_score_at_chance_unless_ties_are_file_order(name):
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", f"{side}{bundle}", START_TIME + day * DAY)
        for user in range(400)
        for day, bundle in enumerate(rng.permutation(50)[:5])
        for side in "ab"
    ]
    config = MARKOV if name == "markov" else make_quick_config(name, training={"epochs": 10, "validate_every": 10})
    config = config.change(evaluation={"cutoffs": [10]})
    recall = train(to_dataset(rows), config).metrics["test"]["recall@10"]
    leaked_recall = train(to_dataset(rows), config.change(splitting={"ties": "file-order"})).metrics["test"][
        "recall@10"
    ]
    assert recall == pytest.approx(10 / 92, abs=0.05)
    assert leaked_recall > 0.8


def test_training_reads_no_test_basket():
    rows = make_basket_rows()
    last_times = {user: time for user, _, time in rows}
    long_users = {user for user, baskets in group_baskets(rows).items() if len(baskets) >= 3}
    changed_rows = [
        (user, "i0" if user in long_users and time == last_times[user] else item, time) for user, item, time in rows
    ]
    original, changed = (train(to_dataset(variant), make_quick_config()) for variant in (rows, changed_rows))
    assert_trees_equal(changed.variables, original.variables)
    assert changed.metrics["test"] != original.metrics["test"]


def test_dataset_pins_ties_unless_config_sets_them():
    data = dataclasses.replace(to_dataset(make_basket_rows()), ties="file-order")
    assert train(data, MARKOV).metrics["protocol"]["timestamp_ties"] == "file-order"
    assert train(data, MARKOV.change(splitting={"ties": "basket"})).metrics["protocol"]["timestamp_ties"] == "basket"
