"""Synthetic datasets of any size, for timing only. Popularity follows a power law, and events are independent."""

import pathlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import nextitem_jax as nx
from nextitem_jax.ragged import lengths_to_offsets

_MIN_HISTORY_LENGTH = 3  # so that leave-one-out evaluates every user
_START_SECONDS = 1_600_000_000
_END_SECONDS = 1_700_000_000
_NANOSECONDS_PER_SECOND = 10**9
_ID_DIGIT_COUNT = 8


class DatasetSize(NamedTuple):
    """The dimensions of a synthetic dataset."""

    num_users: int
    num_items: int
    num_events: int


def make_synthetic_dataset(size: DatasetSize) -> nx.Interactions:
    """Returns a dataset in which every user has enough events to be evaluated."""
    num_users, num_items, num_events = size
    rng = np.random.default_rng(0)
    user_weights = rng.exponential(size=num_users)
    extra_event_count = num_events - _MIN_HISTORY_LENGTH * num_users
    lengths = _MIN_HISTORY_LENGTH + rng.multinomial(extra_event_count, user_weights / user_weights.sum())
    popularity_ranks = (rng.random(num_events, np.float32) ** 2 * num_items).astype(np.int32).clip(max=num_items - 1)
    items = 1 + rng.permutation(num_items).astype(np.int32)[popularity_ranks]
    times = np.arange(_START_SECONDS, _START_SECONDS + num_events) * _NANOSECONDS_PER_SECOND
    histories = nx.Histories(np.arange(1, num_users + 1, dtype=np.int32), lengths_to_offsets(lengths), items, times)
    return nx.Interactions(histories, _make_ids("customer-", num_users), _make_ids("product-", num_items), "synthetic")


def write_shuffled_csv(data: nx.Interactions, path: pathlib.Path) -> None:
    """Writes the events of `data` in random order, with random timestamps."""
    rng = np.random.default_rng(0)
    order = rng.permutation(data.num_events)
    columns = {
        "user": data.user_ids.take(data.histories.owners()[order]),
        "item": data.item_ids.take(data.histories.items[order] - 1),
        "time": rng.integers(_START_SECONDS, _END_SECONDS, data.num_events),
    }
    pyarrow.csv.write_csv(pa.table(columns), str(path), pyarrow.csv.WriteOptions(quoting_style="none"))


def _make_ids(prefix: str, count: int) -> pa.Array:
    digits = pc.utf8_lpad(pa.array(np.arange(count)).cast(pa.string()), _ID_DIGIT_COUNT, "0")
    return pc.binary_join_element_wise(prefix, digits, "")
