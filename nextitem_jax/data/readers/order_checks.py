"""Tests on the values of a column that show whether it can order a user's events."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.readers.id_checks import MISSING_USER_MARKERS, find_ids
from nextitem_jax.data.readers.time_parts import is_clock_column
from nextitem_jax.data.text_values import parse_numbers
from nextitem_jax.data.timestamps import normalize_time_column, parse_timestamps
from nextitem_jax.data.vocabulary import encode_ids
from nextitem_jax.errors import UserError

_SAMPLED_USER_COUNT = 2000
_MAX_SAMPLED_ROW_COUNT = 200_000
_MIN_EVIDENCE_COUNT = 5  # pairs of rows, below which a regularity may be chance
_NEARLY_ALL = 0.9


class EventSample:
    """The rows of a subset of users, in file order.

    Args:
        columns: complete columns by name, with one row per event.
        user_name: the key of the user column.
        item_name: the key of the item column.

    Attributes:
        users: `[rows]`, user indices.
        items: `[rows]`, item indices.
    """

    def __init__(self, columns: dict[str, pa.ChunkedArray], user_name: str, item_name: str) -> None:
        users = encode_ids(columns[user_name])
        stride = len(users.ids) // _SAMPLED_USER_COUNT + 1
        is_sampled = np.arange(len(users.ids) + 1) % stride == 0
        is_sampled[0] = False  # blank
        is_sampled &= ~find_ids(users, MISSING_USER_MARKERS)
        if not user_name.isdecimal():
            is_sampled &= ~find_ids(users, (user_name,))  # concatenated exports repeat their header
        mask = is_sampled[users.indices]
        mask[np.flatnonzero(mask)[_MAX_SAMPLED_ROW_COUNT:]] = False
        self._columns = {name: column.filter(mask) for name, column in columns.items()}
        self.users = users.indices[mask]
        self.items = encode_ids(self._columns[item_name]).indices

    def get_numbers(self, name: str) -> np.ndarray | None:
        """Returns a column as `[rows]` float64, with NaN for missing values, or None if it is not numeric."""
        return self._convert(name, as_times=False)

    def get_times(self, name: str) -> np.ndarray | None:
        """Like `get_numbers`, for timestamps in nanoseconds."""
        return self._convert(name, as_times=True)

    def get_codes(self, name: str) -> np.ndarray:
        """Returns `[rows]`: integers that are equal where the values of a column are equal."""
        return encode_ids(self._columns[name].cast(pa.string())).indices

    def is_user_attribute(self, name: str) -> bool:
        """Returns whether a column has one value per user, with enough rows to show it."""
        repeat_count = len(self.users) - len(np.unique(self.users))
        return repeat_count >= _MIN_EVIDENCE_COUNT and is_determined_by(self.get_codes(name), self.users)

    def is_item_attribute(self, name: str) -> bool:
        """Returns whether a column varies but has one value per item, with enough rows to show it."""
        # Only the repeats by other users are evidence, since a duplicate row repeats its time too.
        pair_count = len(np.unique((self.users.astype(np.int64) << 32) | self.items))
        if pair_count - len(np.unique(self.items)) < _MIN_EVIDENCE_COUNT:
            return False
        codes = self.get_codes(name)
        return bool(np.ptp(codes)) and is_determined_by(codes, self.items)

    def _convert(self, name: str, *, as_times: bool) -> np.ndarray | None:
        try:
            column = normalize_time_column(self._columns[name])
            present = column.drop_null()
            if len(present) == 0 or (pa.types.is_temporal(column.type) and not as_times):
                return None
            if not as_times and is_clock_column(present):
                present = pc.replace_substring_regex(present, r"\D", "")
            values = parse_timestamps(present) if as_times else parse_numbers(present)
        except UserError:
            return None
        if values is None:
            return None
        result = np.full(len(column), np.nan)
        result[column.is_valid().to_numpy()] = values
        return result


def compute_steps(values: np.ndarray, groups: list[np.ndarray], sort_keys: list[np.ndarray]) -> np.ndarray:
    """Returns the differences between consecutive `values` within each group, without NaNs.

    Args:
        values: `[rows]`.
        groups: keys `[rows]` that together define the groups.
        sort_keys: keys `[rows]` that order each group, most significant first. Ties remain in file order.
    """
    order = np.lexsort([*groups, *sort_keys][::-1])
    is_same_group = np.all([key[order][1:] == key[order][:-1] for key in groups], axis=0)
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.diff(values[order])[is_same_group]
    return steps[~np.isnan(steps)]


def is_determined_by(values: np.ndarray, *groups: np.ndarray) -> bool:
    """Returns whether `values` are constant within each group."""
    return not compute_steps(values, list(groups), []).any()


def is_in_file_order(values: np.ndarray, *groups: np.ndarray) -> bool:
    """Returns whether sorting each group by `values` would change nothing."""
    return bool(np.all(compute_steps(values, list(groups), []) >= 0))


def is_counter(values: np.ndarray, *groups: np.ndarray, allow_ties: bool = False) -> bool:
    """Returns whether `values` are nearly always consecutive integers within each group."""
    steps = compute_steps(values, list(groups), [values])
    if allow_ties:
        steps = steps[steps != 0]
    return len(steps) > 0 and np.mean(steps == 1) >= _NEARLY_ALL


def is_distinct(values: np.ndarray, *groups: np.ndarray) -> bool:
    """Returns whether `values` are nearly always distinct within each group."""
    steps = compute_steps(values, list(groups), [values])
    return len(steps) > 0 and np.mean(steps != 0) >= _NEARLY_ALL


def increases_with(values: np.ndarray, times: np.ndarray, users: np.ndarray) -> bool:
    """Returns whether `values` never decrease from a user's earlier `times` to their later ones."""
    is_valid = ~np.isnan(values) & ~np.isnan(times)
    steps = compute_steps(values[is_valid], [users[is_valid]], [times[is_valid], values[is_valid]])
    return bool(np.all(steps >= 0))


def has_enough_steps(values: np.ndarray, *groups: np.ndarray) -> bool:
    """Returns whether `values` change often enough within groups for a regularity to be evidence."""
    return int(np.count_nonzero(compute_steps(values, list(groups), [values]))) >= _MIN_EVIDENCE_COUNT


def find_ordinal_columns(
    candidates: dict[str, np.ndarray], all_columns: dict[str, np.ndarray], users: np.ndarray
) -> list[str]:
    """Finds a counter of each user's events, or a counter of their baskets and one of the positions in a basket.

    Args:
        candidates: the columns `[rows]` whose names suggest an order.
        all_columns: all numeric columns. A basket counter determines more of them than a position does.
        users: `[rows]`, user indices.

    Returns:
        The names, most significant first; empty if there is no such order or if it is ambiguous.
    """
    counters = [name for name, values in candidates.items() if is_counter(values, users, allow_ties=True)]
    event_counters = [name for name in counters if is_distinct(candidates[name], users)]
    if event_counters:
        first = candidates[event_counters[0]]
        agree = all(increases_with(candidates[name], first, users) for name in event_counters)
        return event_counters[:1] if agree else []
    dependent_counts = {
        name: sum(is_determined_by(values, users, candidates[name]) for values in all_columns.values())
        for name in counters
    }
    baskets = [name for name in counters if dependent_counts[name] == max(dependent_counts.values())]
    if len(baskets) != 1:
        return []
    positions = [name for name, values in candidates.items() if is_counter(values, users, candidates[baskets[0]])]
    return baskets + positions if len(positions) == 1 else []
