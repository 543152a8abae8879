"""Sequence packing, chunks of batches, and the leave-one-out split."""

import tracemalloc

import numpy as np
import pytest
from helpers import make_random_sequences

import nextitem_jax as nx
from nextitem_jax.data.chunks import Chunks
from nextitem_jax.ragged import lengths_to_offsets


def make_histories(lengths):
    """Returns histories in which event i has item i + 1, so that an item identifies its event."""
    offsets = lengths_to_offsets(lengths)
    return nx.Histories(np.arange(1, len(lengths) + 1), offsets, np.arange(1, offsets[-1] + 1, dtype=np.int32))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("regime", "max_history", "min_history"),
    [
        ("window", 0, 0),
        ("window", 1, 1),
        ("window", 4, 1),
        ("window", 4, 4),
        ("window", 40, 1),
        ("shifted", 7, 1),
        ("shifted", 80, 1),
        ("prefix", 9, 1),
    ],
)
def test_training_rows_make_each_event_a_target_once_with_its_context(seed, regime, max_history, min_history):
    histories = make_histories(np.random.default_rng(seed).geometric(0.04, 60))
    batch = nx.training_rows(histories, regime=regime, max_history=max_history, min_history=min_history).batch()
    prior_event_counts = np.concatenate([np.arange(length) for length in histories.lengths])
    assert sorted(batch.targets[batch.targets > 0]) == histories.items[prior_event_counts >= min_history].tolist()
    for row, position in np.argwhere(batch.targets):
        target = batch.targets[row, position]
        is_same_segment = batch.segments[row, : position + 1] == batch.segments[row, position]
        context = batch.items[row, : position + 1][is_same_segment]
        context = context[context > 0]
        assert context.tolist() == list(range(target - len(context), target))
        assert batch.users[row, position] == np.searchsorted(histories.offsets, target)
        prior_event_count = prior_event_counts[target - 1]
        min_context_length = 1 if regime == "shifted" else min(prior_event_count, max_history)
        assert min_context_length <= len(context) <= prior_event_count
        if regime != "window":
            assert len(context) <= max_history
        if regime == "prefix":
            assert batch.positions[row, position] == 0


def test_training_rows_pack_short_histories_with_little_padding():
    histories = make_histories(np.random.default_rng(0).geometric(0.2, 5000) + 2)
    batch = nx.training_rows(histories, regime="shifted", max_history=50).batch()
    assert (batch.targets > 0).mean() > 0.98


def test_training_rows_give_times_in_seconds_from_first_event():
    timestamps = (1_700_000_000 + np.array([0, 7, 9])) * 10**9
    data = nx.Interactions.from_events(["u"] * 3, ["a", "b", "c"], timestamps)
    assert nx.training_rows(data.histories, regime="shifted", max_history=2).batch().times.tolist() == [[0, 7]]


def test_chunks_host_memory_does_not_grow_with_max_history():
    histories = make_histories(np.random.default_rng(0).geometric(0.02, 2000))

    def measure_peak_bytes(max_history):
        tracemalloc.start()
        Chunks(nx.training_rows(histories, regime="shifted", max_history=max_history), batch_size=1000, seed=0)[0]
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(500) < 1.2 * measure_peak_bytes(50)


@pytest.mark.parametrize("device_count", [1, 3])
def test_chunks_hold_each_row_once_per_epoch_in_new_order(device_count):
    rows = nx.training_rows(make_histories(np.full(300, 11)), regime="shifted", max_history=10)
    chunks = Chunks(rows, batch_size=70, seed=0, num_devices=device_count)
    first, second = (chunk.targets for chunk in chunks.iterate_range(0, 2))
    assert sorted(first[first > 0]) == sorted(second[second > 0]) == sorted(rows.batch().targets.ravel())
    assert not np.array_equal(first, second)


def test_leave_one_out_holds_out_last_two_events_of_histories_with_three_or_more():
    sequences = [*make_random_sequences(), [1], [2, 3]]
    data = nx.Interactions.from_sequences(sequences)
    split = nx.leave_one_out(data)

    def decode_items(items):
        return [int(item_id) for item_id in data.item_ids.take(items - 1).to_pylist()]

    histories = [sequences[int(user_id)] for user_id in data.user_ids.to_pylist()]
    train_histories = [history[:-2] if len(history) >= 3 else history for history in histories]
    evaluated = [history for history in histories if len(history) >= 3]
    assert decode_items(split.train.to_histories().items) == [item for history in train_histories for item in history]
    assert decode_items(split.validation.targets.values) == [history[-2] for history in evaluated]
    assert decode_items(split.test.targets.values) == [history[-1] for history in evaluated]
    assert decode_items(split.test.to_histories().items) == [item for history in evaluated for item in history[:-1]]
