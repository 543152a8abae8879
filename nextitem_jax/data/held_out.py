"""Held-out targets with the histories that predict them."""

import dataclasses
from typing import override

import numpy as np

from nextitem_jax.data.histories import Histories, Prefixes, make_item_sets, make_pair_keys, merge_item_sets
from nextitem_jax.ragged import RaggedArray, concatenate_ranges


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOut(Prefixes):
    """The input events of each evaluated user, as prefixes, and the targets that follow them.

    Attributes:
        targets: the distinct target items of each user, at least one. 0 stands for an item that the model lacks.
        filtered_items: the items of each user's earlier filtered events; None if no event was filtered.
    """

    targets: RaggedArray
    filtered_items: RaggedArray | None = None

    @override
    def __getitem__(self, selection: np.ndarray | slice) -> HeldOut:
        indices = np.arange(len(self))[selection]
        return dataclasses.replace(
            self,
            users=self.users[indices],
            starts=self.starts[indices],
            lengths=self.lengths[indices],
            targets=self.targets.take_rows(indices),
            filtered_items=None if self.filtered_items is None else self.filtered_items.take_rows(indices),
        )

    def get_seen_items(self) -> RaggedArray:
        """Returns the distinct, sorted items of each user's input events and earlier filtered events."""
        return merge_item_sets(self.item_sets(), self.filtered_items)


def find_last_target_baskets(histories: Prefixes, ends: np.ndarray) -> np.ndarray:
    """Finds the last basket with a target among the first `ends` `[histories]` events of each history.

    Returns:
        `[histories]`: the number of events before that basket, or -1 if there is none.
    """
    last_targets = histories.store.find_previous_targets(histories.starts + ends)
    basket_starts = histories.store.round_down_to_basket(np.maximum(last_targets, 0))
    return np.where(last_targets >= histories.starts, basket_starts - histories.starts, -1)


def hold_out_last_baskets(
    events: Histories, starts: np.ndarray, ends: np.ndarray, filtered_events: Histories | None
) -> HeldOut:
    """Holds out each user's last basket with a target in a range of their events.

    Args:
        events: every user's events, from `mark_targets`.
        starts: `[users]`, where the range starts in each history.
        ends: `[users]`, where it ends.
        filtered_events: `Interactions.filtered_events`.

    Returns:
        The users who have such a basket and an event before it. The input is all events before the basket.
    """
    histories = events.as_prefixes()
    input_lengths = find_last_target_baskets(histories, ends)
    is_evaluated = input_lengths >= np.maximum(starts, 1)
    inputs = histories.truncate(input_lengths)[is_evaluated]
    basket_starts = inputs.starts + inputs.lengths
    basket_sizes = events.round_up_to_basket(basket_starts + 1) - basket_starts
    basket_events = concatenate_ranges(basket_starts, basket_sizes)
    pair_keys = make_pair_keys(np.repeat(np.arange(len(inputs)), basket_sizes), events.items[basket_events])
    if events.target_weights is not None:
        pair_keys = pair_keys[events.target_weights[basket_events] > 0]
    filtered_items = None
    # Without timestamps, a filtered event may lie after the target, and excluding its item would leak.
    if filtered_events is not None and events.times is not None:
        filtered = filtered_events.as_prefixes()[is_evaluated].to_histories()
        is_earlier = filtered.times < events.times[basket_starts][filtered.owners()]
        filtered_items = filtered.filter_events(is_earlier).item_sets()
    targets = make_item_sets(pair_keys, len(inputs))
    return HeldOut(events, inputs.users, inputs.starts, inputs.lengths, targets, filtered_items)
