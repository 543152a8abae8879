"""The options that control how a dataset is read. An event store saves them by field name."""

import dataclasses
from typing import Literal

from nextitem_jax.validation import Count, Validated


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns to read, each as a header name or a number counted from 1. The reader infers those that are None.

    Attributes:
        user: the user IDs.
        item: the item IDs. "history,target" names a column of earlier items and a column of the item after them.
        time: the timestamps, or any number that orders events. Several comma-separated columns are combined, most
            significant first, as in "date,time". "none" keeps the order of the rows.
        time_format: a `strptime` format, "unix" or "excel", for times that are ambiguous or unusual.
        rating: the ratings.
        event: the event types, such as "purchase". "none" reads no event types.
        weight: each event's weight in the loss, such as a quantity or the rating. It is never inferred.
    """

    user: str | None = None
    item: str | None = None
    time: str | None = None
    time_format: str | None = None
    rating: str | None = None
    event: str | None = None
    weight: str | None = None


@dataclasses.dataclass(frozen=True)
class Filters(Validated):
    """The events to keep. By default nothing is dropped.

    Attributes:
        min_rating: the lowest rating to keep.
        event_types: the event types to keep, in any letter case.
        since: the first date or Unix time to keep.
        until: the first date or Unix time to drop.
        duplicates: among a user's events of one item, "exact" drops those at the time of an earlier one,
            "consecutive" those directly after another, and "first" or "last" all but that one.
        min_user_events: the fewest events of a user to keep.
        min_item_events: the same for items. Both are counted before either drops anything, as in SASRec's code.
        k_core: whether to repeat those two filters until every remaining user and item has enough events.
    """

    min_rating: float | None = None
    event_types: tuple[str, ...] = ()
    since: str | None = None
    until: str | None = None
    duplicates: Literal["keep", "exact", "consecutive", "first", "last"] = "keep"
    min_user_events: Count = 1
    min_item_events: Count = 1
    k_core: bool = False

    @property
    def extra_columns(self) -> tuple[str, ...]:
        """The fields of `Columns` that these filters need, apart from the user, the item and the time."""
        is_required = {"rating": self.min_rating is not None, "event": bool(self.event_types)}
        return tuple(role for role in is_required if is_required[role])
