"""Filters and summary statistics."""

import pytest
from helpers import get_item_sequences

import nextitem_jax as nx

TABLE = {
    "user": list("uuuuuuvv"),
    "item": list("aaabacba"),
    "time": [f"2024-01-0{day}" for day in (1, 1, 2, 3, 4, 5, 2, 6)],
    "Rating": [5, 4, 3, 2, 5, None, 4, 1],
    "event_type": ["view", "Buy", "view", "buy", "view", "cart", "view", "view"],
}


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, {"u": "aaabac", "v": "ba"}),
        ({"min_rating": 4}, {"u": "aaa", "v": "b"}),
        ({"event_types": ("BUY", "cart")}, {"u": "abc"}),
        ({"since": "2024-01-02", "until": "2024-01-05"}, {"u": "aba", "v": "b"}),
        ({"duplicates": "exact"}, {"u": "aabac", "v": "ba"}),
        ({"duplicates": "consecutive"}, {"u": "abac", "v": "ba"}),
        ({"duplicates": "first"}, {"u": "abc", "v": "ba"}),
        ({"duplicates": "last"}, {"u": "bac", "v": "ba"}),
        ({"min_user_events": 3, "min_item_events": 2}, {"u": "aaaba"}),
        ({"min_user_events": 3, "min_item_events": 2, "k_core": True}, {"u": "aaaa"}),
    ],
)
def test_filters_count_dropped_events(filters, expected):
    data = nx.read_interactions(TABLE, filters=nx.Filters(**filters))
    assert {user: "".join(items) for user, items in get_item_sequences(data).items()} == expected
    assert data.num_events + sum(data.dropped.values()) == 8
    assert data.item_ids.to_pylist() == sorted(set("".join(expected.values())))
    assert data.filters == nx.Filters(**filters)


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"event_types": ("purchase",)}, "choose from view, buy, cart"),
        ({"min_rating": 6}, "No event is left"),
        ({"min_user_events": 7}, "No event is left"),
        ({"since": "yesterday"}, "`Filters.since` must be a date"),
        ({"since": "01/02/2024"}, "`Filters.since` must be a date"),
        ({"until": "2024"}, "`Filters.until` must be a date"),
    ],
)
def test_filters_reject_invalid_values(filters, message):
    with pytest.raises(nx.UserError, match=message):
        nx.read_interactions(TABLE, filters=nx.Filters(**filters))


def test_min_rating_reads_the_remaining_column_without_a_header():
    rows = {0: ["u", "u"], 1: ["a", "b"], 2: [1, 5], 3: [1_700_000_000, 1_700_000_001]}
    assert get_item_sequences(nx.read_interactions(rows, filters=nx.Filters(min_rating=4))) == {"u": ["b"]}


def test_event_store_keeps_its_read_options(tmp_path):
    filters = nx.Filters(min_rating=2, min_user_events=3, min_item_events=2)
    data = nx.read_interactions(TABLE, filters=filters)
    nx.save_interactions(data, tmp_path)
    for options in ((), (data.columns, data.filters)):
        stored = nx.read_interactions(tmp_path, *options)
        assert (stored.fingerprint, stored.filters) == (data.fingerprint, filters)
        assert stored.columns == nx.Columns("user", "item", "time", rating="Rating")
    refiltered = nx.read_interactions(tmp_path, filters=nx.Filters(duplicates="first"))
    assert (refiltered.num_events, refiltered.filters.min_rating, refiltered.filters.duplicates) == (2, 2, "first")
    expected = nx.read_interactions(data, filters=nx.Filters(min_rating=5))
    assert nx.read_interactions(tmp_path, filters=nx.Filters(min_rating=5)).fingerprint == expected.fingerprint
    assert expected.histories.event_features["rating"].tolist() == [5] * expected.num_events
    with pytest.raises(nx.UserError, match=r"`Filters\.min_rating=5` requires ratings"):
        nx.read_interactions([["a", "b"]], filters=nx.Filters(min_rating=5))


def test_describe_computes_statistics():
    summary = nx.describe(nx.read_interactions(TABLE))
    assert (summary["users"], summary["items"], summary["events"]) == (2, 3, 8)
    assert (summary["repeat_share"], summary["tied_time_share"], summary["unseen_target_share"]) == (2 / 8, 1 / 6, 1)
    assert summary["period"] == ["2024-01-01T00:00:00Z", "2024-01-06T00:00:00Z"]
    assert summary["outlier_users"] == {}
    assert nx.describe(nx.read_interactions([[1], [2]]))["test_users"] == 0


def test_describe_names_outlier_users():
    data = nx.read_interactions([[1, 2, 3]] * 20 + [list(range(200))])
    assert nx.describe(data)["outlier_users"] == {"20": 200}
