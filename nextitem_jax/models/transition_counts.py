"""Count statistics of training events: item-to-item transitions, and position- and time-weighted popularity."""

import itertools

import numpy as np
import scipy.sparse

from nextitem_jax.data.histories import Histories
from nextitem_jax.ragged import concatenate_ranges, lengths_to_offsets

_EVENTS_PER_BLOCK = 2**20
_MAX_QUANTILES = 2**12  # few enough that a binary search stays in the CPU cache


def count_transitions(
    histories: Histories, num_items: int, order: int, decay: float, source_events: np.ndarray | None = None
) -> scipy.sparse.csr_array:
    """Counts how often each item occurs soon after another.

        C_ij = sum of decay^(g - 1) over the events of j that are g <= order steps after an event of i

    Every event of a basket is as many steps away as its first event, and counts with its target weight.

    Args:
        histories: the events.
        num_items: the size of the catalogue.
        order: the maximum gap g.
        decay: the weight ratio of consecutive gaps.
        source_events: the indices in `histories.items` at which a transition may start, by default all.

    Returns:
        C `[num_items + 1, num_items + 1]`, as float32.
    """
    items = histories.items
    if source_events is None:
        source_events = np.arange(len(items))
    history_ends = histories.offsets[np.searchsorted(histories.offsets, source_events, "right")]
    shape = (num_items + 1, num_items + 1)
    matrix = scipy.sparse.csr_array(shape, dtype=np.float32)
    for gap in range(1, order + 1):
        sources = source_events[source_events + gap < history_ends]
        sources, targets = _pair_with_baskets(histories, sources, sources + gap)
        weights = np.full(len(sources), decay ** (gap - 1), np.float32)
        if histories.target_weights is not None:
            weights *= histories.target_weights[targets]
        matrix += scipy.sparse.csr_array((weights, (items[sources], items[targets])), shape)
    return matrix


def find_top_successors(
    histories: Histories, num_items: int, order: int, decay: float, successor_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Finds, for each item i, the items j with the largest normalized transition counts.

        T_ij = C_ij / (n_i^0.5 n_j^0.25),  where n is an item's number of events

    Args:
        histories: the events.
        num_items: the size of the catalogue.
        order: as in `count_transitions`, which defines C.
        decay: as in `count_transitions`.
        successor_count: the number of items j for each item i.

    Returns:
        The items j and their strengths T_ij, both `[num_items + 1, successor_count]`, strongest first. A row ends with
        zeros if the item has fewer successors.
    """
    event_counts = histories.count_items(num_items)
    events_by_item = np.argsort(histories.items, stable=True)
    top_successors = np.zeros((num_items + 1, successor_count), np.int32)
    top_strengths = np.zeros((num_items + 1, successor_count), np.float32)
    # The rows of C are computed in blocks, since all of C can be ten times the size of the dataset.
    item_offsets = lengths_to_offsets(event_counts)
    total_events = len(histories.items)
    block_starts = item_offsets[np.searchsorted(item_offsets, np.arange(0, total_events, _EVENTS_PER_BLOCK))]
    for start, stop in itertools.pairwise([*block_starts, total_events]):
        block = count_transitions(histories, num_items, order, decay, events_by_item[start:stop])
        rows = np.repeat(np.arange(num_items + 1), np.diff(block.indptr))
        normalizers = event_counts[rows] ** 0.5 * event_counts[block.indices] ** 0.25
        strengths = (block.data / normalizers).astype(np.float32)
        # Positive floats sort like their bit patterns, so one integer key sorts by row and then by descending strength.
        sorted_entries = np.argsort((rows << 32) - strengths.view(np.int32), stable=True)
        ranks = np.arange(len(rows)) - block.indptr[rows]
        is_top = ranks < successor_count
        top_entries = sorted_entries[is_top]
        destinations = (rows[is_top], ranks[is_top])
        top_successors[destinations] = block.indices[top_entries]
        top_strengths[destinations] = strengths[top_entries]
    return top_successors, top_strengths


def count_late_events(histories: Histories, num_items: int, decay: float) -> np.ndarray:
    """Counts each item's events, weighted by decay^(the number of later events in the same history).

    Returns:
        Weighted counts `[num_items + 1]`, scaled to sum to the number of events.
    """
    total_events = len(histories.items)
    history_ends = np.repeat(histories.offsets[1:], histories.lengths)
    weights = decay ** (history_ends - np.arange(total_events) - 1.0)
    return np.bincount(histories.items, weights, num_items + 1) * total_events / max(weights.sum(), 1)


def compute_recency_bias(histories: Histories, num_items: int, time_scale: float, smoothing: float) -> np.ndarray:
    """Compares each item's recent demand with its overall demand.

        bias = log((r + smoothing) / (e + smoothing))

    r counts the item's events, each weighted by exp(-(the fraction of all events that are later) / time_scale). e is
    the expected r under steady demand. Fractions of events make the bias independent of the unit and pace of time.

    Args:
        histories: the events.
        num_items: the size of the catalogue.
        time_scale: the fraction of all events over which a weight falls by a factor of exp(1).
        smoothing: the pseudo-count.

    Returns:
        Biases `[num_items + 1]`; zeros if the events have no timestamps.
    """
    if histories.times is None:
        return np.zeros(num_items + 1)
    weights = np.exp(-compute_event_ages(histories) / time_scale)
    recent_counts = np.bincount(histories.items, weights, num_items + 1)
    expected_counts = histories.count_items(num_items) * weights.mean()
    return np.log((recent_counts + smoothing) / (expected_counts + smoothing))


def compute_event_ages(histories: Histories) -> np.ndarray:
    """Returns `[events]`: the fraction of all events that are later or, without timestamps, of the same history's."""
    if histories.times is None:
        later_counts = np.repeat(histories.offsets[1:], histories.lengths) - np.arange(len(histories.items)) - 1
        return later_counts / np.repeat(histories.lengths, histories.lengths)
    stride = len(histories.times) // _MAX_QUANTILES + 1
    # Strided from the end, so that the last quantile is the newest timestamp.
    quantiles = np.sort(histories.times)[::-stride][::-1].copy()
    return 1 - np.searchsorted(quantiles, histories.times, "right") / len(quantiles)


def _pair_with_baskets(histories: Histories, sources: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs each of `sources` with every event of the basket that starts at its entry of `events`, if one does."""
    if not histories.has_baskets:
        return sources, events
    starts_basket = histories.round_down_to_basket(events) == events
    basket_starts = events[starts_basket]
    basket_sizes = histories.round_up_to_basket(basket_starts + 1) - basket_starts
    return np.repeat(sources[starts_basket], basket_sizes), concatenate_ranges(basket_starts, basket_sizes)
