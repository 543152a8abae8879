"""Chooses among the candidates for `Columns.time` by comparing their values."""

import functools
from collections.abc import Callable

import numpy as np

from nextitem_jax.data.readers import order_checks
from nextitem_jax.data.readers.column_names import find_columns, has_role_name
from nextitem_jax.data.readers.order_checks import EventSample
from nextitem_jax.data.readers.schema import require_single_column
from nextitem_jax.data.readers.time_candidates import TimeCandidates, has_date_name, suggests_order
from nextitem_jax.data.timestamps import NANOSECONDS_PER_DAY, are_excel_dates, is_date_column
from nextitem_jax.errors import UserError

_MAX_RATING = 10


class TimeResolver:
    """Chooses the time columns of a table, or raises an error that names the alternatives.

    Args:
        candidates: the columns to choose from.
        sample_events: samples the events. It is called at most once, and only if values must be compared.
    """

    def __init__(self, candidates: TimeCandidates, sample_events: Callable[[], EventSample]) -> None:
        self._candidates = candidates
        self._sample_events = sample_events

    def choose_columns(self) -> list[str]:
        """Returns the value of `Columns.time` as a list, which is empty if the rows are in order."""
        candidates = self._candidates
        primary = self._choose_timestamps()
        if primary is not None and (not candidates.calendar_names or self._outranks_calendar(primary)):
            return [primary, *self._choose_refinement(primary)]
        if candidates.calendar_names:
            return candidates.calendar_names + candidates.find_time_of_day()
        if candidates.clock_names:
            raise UserError(f"The column {candidates.clock_names[0]!r} has times but no dates: set `Columns.time`.")
        return self._choose_ordinals()

    @functools.cached_property
    def _events(self) -> EventSample:
        return self._sample_events()

    def _choose_timestamps(self) -> str | None:
        """Returns the column with the time of the events, as opposed to a date of their user or item."""
        candidates = self._candidates
        names = [name for name in candidates.time_names if len(candidates.samples[name])] or candidates.time_names
        if not names:
            return None
        if len(names) == 1 and (has_role_name("time", names[0]) or not candidates.has_header):
            return names[0]
        event_names = [name for name in names if not self._events.is_item_attribute(name)]
        if not event_names and not find_columns("time", names):
            self._check_other_order_exists(names[0])
            return None
        names = event_names or names
        # The date of a session is constant for each user, and another column completes it.
        names = [name for name in names if has_date_name(name) or not self._events.is_user_attribute(name)] or names
        names = [name for name in names if candidates.is_absolute(name)] or names
        if not find_columns("time", names):
            names = [name for name in names if not has_role_name("secondary_time", name)] or names
        return self._choose_by_name(names)

    def _outranks_calendar(self, name: str) -> bool:
        """Returns whether a column is a better time than separate columns of the year, the month and the day."""
        is_event_time = has_role_name("time", name) or not self._events.is_user_attribute(name)
        return is_event_time and self._candidates.is_absolute(name)

    def _check_other_order_exists(self, attribute_name: str) -> None:
        if not self._candidates.calendar_names and not self._choose_ordinals():
            raise UserError(
                f"The column {attribute_name!r} has one value per item, so it is not the time of the events: "
                f"set `Columns.time='none'` to keep the order of the rows, or `Columns.time={attribute_name!r}`."
            )

    def _choose_by_name(self, names: list[str]) -> str | None:
        """Returns the column with the most conventional name, or a more precise version of it."""
        conventional = find_columns("time", names)
        preferred = conventional or find_columns("other_time", names) or names
        precise_names = [name for name in names if self._candidates.is_precise(name)]
        dates = [name for name in preferred if name not in precise_names]
        if dates:
            refinements = [name for name in precise_names if all(self._is_same_day(date, name) for date in dates)]
            preferred = [name for name in preferred if name in refinements] or refinements or preferred
        if len(preferred) == 1 and not conventional:
            [choice] = preferred
            alternatives = [name for name in names if name != choice and self._contradicts(choice, name)]
            preferred = [choice, *alternatives]
        return require_single_column("time", preferred)

    def _is_same_day(self, date_name: str, time_name: str) -> bool:
        dates = self._events.get_times(date_name)
        times = self._events.get_times(time_name)
        if dates is None or times is None:
            return False
        # Half a day of tolerance on each side allows for different time zones.
        distances_from_noon = np.abs(times - dates - NANOSECONDS_PER_DAY / 2)
        return bool(np.mean(distances_from_noon > NANOSECONDS_PER_DAY) < 0.01)

    def _contradicts(self, chosen_name: str, other_name: str) -> bool:
        chosen = self._events.get_times(chosen_name)
        other = self._events.get_times(other_name)
        if chosen is None or other is None:
            return is_date_column(self._candidates.samples[other_name])
        return not order_checks.increases_with(other, chosen, self._events.users)

    def _choose_refinement(self, primary: str) -> list[str]:
        """Returns the columns that order the events of one user that have the same value of `primary`."""
        candidates = self._candidates
        is_date = candidates.is_absolute(primary) and not candidates.is_precise(primary)
        if is_date and (time_of_day := candidates.find_time_of_day()):
            return time_of_day
        if not candidates.order_names:
            return []
        users = self._events.users
        times = self._events.get_times(primary)
        if times is None:
            # The dates are ambiguous or invalid, which is reported when they are parsed.
            times = self._events.get_codes(primary)
        for name, values in self._find_reordering_columns(times).items():
            if order_checks.is_counter(values, users, times) and order_checks.has_enough_steps(values, users, times):
                return [name]
            if order_checks.increases_with(values, times, users) and order_checks.has_enough_steps(times, users):
                return [name]
            if is_date and candidates.may_be_time_of_day(name) and order_checks.is_distinct(values, users, times):
                raise UserError(
                    f"The column {name!r} may give the order of events with the same {primary!r}: "
                    f"set `Columns.time='{primary},{name}'`, or `Columns.time={primary!r}` to ignore it."
                )
        return []

    @functools.cached_property
    def _numeric_columns(self) -> dict[str, np.ndarray]:
        columns = {name: self._events.get_numbers(name) for name in self._candidates.order_names}
        return {name: values for name, values in columns.items() if values is not None}

    def _find_reordering_columns(self, *groups: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the numeric candidates that would reorder a user's rows within `groups`."""
        events = self._events
        return {
            name: values
            for name, values in self._numeric_columns.items()
            if not order_checks.is_in_file_order(values, events.users, *groups) and not events.is_item_attribute(name)
        }

    def _choose_ordinals(self) -> list[str]:
        """Returns the numeric columns that give the order in a table without timestamps."""
        if not self._candidates.order_names:
            return []
        if not self._candidates.has_header:
            self._check_only_ratings()
            return []
        users = self._events.users
        columns = self._numeric_columns
        named_columns = {name: values for name, values in columns.items() if suggests_order(name)}
        # A rank may count from the newest event or from the oldest.
        ascending_columns = {name: values for name, values in named_columns.items() if "rank" not in name.lower()}
        if ordinals := order_checks.find_ordinal_columns(ascending_columns, columns, users):
            keys = [columns[name] for name in ordinals]
            is_sorted = all(order_checks.is_in_file_order(key, users, *keys[:index]) for index, key in enumerate(keys))
            return [] if is_sorted else ordinals
        for name, values in self._find_reordering_columns().items():
            is_step_counter = order_checks.is_counter(values, users) and order_checks.has_enough_steps(values, users)
            if name in named_columns or is_step_counter or are_excel_dates(values):
                raise _make_order_error(name)
        return []

    def _check_only_ratings(self) -> None:
        """Raises for a numeric column that is not a rating: ratings are small, and recur within a user."""
        for name, values in self._numeric_columns.items():
            has_ties = not order_checks.compute_steps(values, [self._events.users], [values]).all()
            if np.nanmax(np.abs(values)) > _MAX_RATING or not has_ties:
                raise _make_order_error(name)


def _make_order_error(name: str) -> UserError:
    return UserError(
        f"The column {name!r} may give the order of events: set `Columns.time={name!r}`, with any finer column "
        "after a comma, or `Columns.time='none'` to keep the order of the rows."
    )
