"""Temporal splits and pre-split data."""

import numpy as np
import pytest
from helpers import make_quick_config, make_random_sequences, train

import nextitem_jax as nx


def format_split(data, split):
    """Returns {user: (training items, validation input and target, test input and target)}."""
    item_ids = ["", *data.item_ids.to_pylist()]

    def format_prefixes(prefixes):
        histories = prefixes.to_histories()
        sequences = np.split(histories.items, histories.offsets[1:-1])
        texts = ["".join(item_ids[item] for item in items) for items in sequences]
        return dict(zip(histories.users, texts, strict=True))

    with_targets = [prefixes.truncate(prefixes.lengths + 1) for prefixes in (split.validation, split.test)]
    subsets = [format_prefixes(prefixes) for prefixes in (split.train, *with_targets)]
    user_ids = data.user_ids.to_pylist()
    return {user_id: tuple(subset.get(user) for subset in subsets) for user, user_id in enumerate(user_ids, 1)}


def make_table(users, items, **other_columns):
    return {"user": list(users), "item": list(items), **other_columns}


def test_temporal_split_holds_out_last_event_of_each_period():
    data = nx.Interactions.from_events(list("uuuuuuvvwwx"), list("abcdefabcda"), [1, 2, 5, 6, 7, 8, 3, 4, 7, 9, 9])
    split = nx.split_interactions(data, nx.Splitting("time", "5", "7"))
    assert format_split(data, split) == {
        "u": ("ab", "abcd", "abcdef"),
        "v": ("ab", None, None),
        "w": ("", None, "cd"),
        "x": ("", None, None),
    }
    assert (split.metadata["train_only_users"], split.metadata["test_users_without_history"]) == (1, 1)


def test_temporal_split_keeps_test_period_out_of_training():
    users = np.random.default_rng(0).integers(40, size=600)
    times = np.arange(600)
    items = times % 50
    config = make_quick_config("atm", splitting={"method": "time"}, evaluation={"exclude_seen": False})
    original = train(nx.Interactions.from_events(users, items, times), config)
    modified = train(nx.Interactions.from_events(users, np.where(times < 570, items, 0), times), config)
    assert original.metrics["validations"] == modified.metrics["validations"]
    assert original.metrics["test"] != modified.metrics["test"]
    assert original.split.train.lengths.sum() == 540


def test_presplit_boundaries_survive_filters():
    held_out = {"validation": make_table("uv", "cz"), "test": make_table("uuv", "dea")}
    data = nx.read_interactions(make_table("uuvv", "abba"), **held_out)
    assert format_split(data, nx.leave_one_out(data)) == {"u": ("ab", "abc", "abcde"), "v": ("ba", "baz", "baza")}
    data = nx.read_interactions(make_table("uuuvv", "aabbe"), filters=nx.Filters(duplicates="first"), **held_out)
    assert format_split(data, nx.leave_one_out(data)) == {"u": ("ab", "abc", "abcde"), "v": ("be", "bez", "beza")}


def test_presplit_without_validation_holds_out_last_training_event():
    data = nx.read_interactions(make_table("uuv", "abc"), test=make_table("uv", "cd"))
    assert format_split(data, nx.leave_one_out(data)) == {"u": ("a", "ab", "abc"), "v": ("c", None, "cd")}


def test_presplit_rejects_held_out_event_before_training_event():
    with pytest.raises(nx.UserError, match="would see the future"):
        nx.read_interactions(make_table("uu", "ab", time=[1, 3]), test=make_table("u", "c", time=[2]))


def test_presplit_rejects_repeated_training_histories():
    sequences = make_random_sequences()
    with pytest.raises(nx.UserError, match="repeats the training events"):
        nx.read_interactions([sequence[:-1] for sequence in sequences], test=sequences)


def test_presplit_rejects_test_rows_that_are_in_training_data():
    train_table = make_table("uuvv", "abab", time=[1, 2, 1, 2])
    test_table = make_table("uv", "cb", time=[3, 2])
    with pytest.raises(nx.UserError, match="user 'v', are also in the training data"):
        nx.read_interactions(train_table, test=test_table)
    assert nx.read_interactions(train_table, filters=nx.Filters(duplicates="exact"), test=test_table).num_events == 5
    sequences = make_random_sequences()
    with pytest.raises(nx.UserError, match="also in the training data"):
        nx.read_interactions(sequences, test=[sequence[-1:] for sequence in sequences])


def test_presplit_accepts_repeat_purchases():
    assert nx.read_interactions([list("abab")] * 20, test=[["a"]] * 20).num_events == 100
