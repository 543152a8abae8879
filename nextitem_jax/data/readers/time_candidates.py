"""Finds the columns that could order the events, from their names and their first values."""

import contextlib

import numpy as np
import pyarrow as pa

from nextitem_jax.data.readers import column_names
from nextitem_jax.data.readers.column_names import find_columns, has_role_name, normalize_name
from nextitem_jax.data.readers.time_parts import DATE_UNITS, SECONDS_PER_UNIT, is_clock_column
from nextitem_jax.data.text_values import NUMBER_PATTERN, all_match, compute_match_fraction, sample_text
from nextitem_jax.data.timestamps import NANOSECONDS_PER_DAY, is_date_column, is_timestamp_column, parse_timestamps
from nextitem_jax.errors import UserError

_MIDNIGHT_PATTERN = r"[ T](0?0:00(:00(\.0+)?)?($|[^:.\d])|12:00(:00)? AM)"


class TimeCandidates:
    """The candidates for `Columns.time`. Only these columns are read completely.

    Args:
        samples: the first values of each column that has no other role.
        has_header: whether the column names come from the source.

    Attributes:
        samples: the first values of each column as text, without missing ones.
        has_header: as the argument.
        time_names: the columns that may hold timestamps.
        clock_names: the columns with times of day as text.
        calendar_names: the columns of the year, the month and the day; empty unless all three exist.
        order_names: the other columns that may order events or refine a time.
    """

    def __init__(self, samples: dict[str, pa.ChunkedArray], *, has_header: bool) -> None:
        self.samples = {name: sample_text(sample) for name, sample in samples.items()}
        self.has_header = has_header
        self.clock_names = [name for name in samples if self._is_clock(name)]
        self.time_names = [name for name in samples if name not in self.clock_names and self._may_be_time(name)]
        calendar_matches = [find_columns(unit, list(samples)) for unit in DATE_UNITS]
        self.calendar_names = [names[0] for names in calendar_matches] if all(calendar_matches) else []
        self.order_names = self._find_order_columns()

    @property
    def names(self) -> list[str]:
        """All candidates."""
        return [*self.time_names, *self.clock_names, *self.calendar_names, *self.order_names]

    def is_absolute(self, name: str) -> bool:
        """Returns whether a column holds dates or Unix times, as opposed to durations or offsets."""
        return has_date_name(name) or has_role_name("action_time", name) or is_timestamp_column(self.samples[name])

    def is_precise(self, name: str) -> bool:
        """Returns whether a column holds timestamps with a time of day."""
        if not self.is_absolute(name):
            return False
        sample = self.samples[name]
        if all_match(sample, NUMBER_PATTERN):
            with contextlib.suppress(UserError):
                return bool(np.any(parse_timestamps(sample) % NANOSECONDS_PER_DAY))
        return compute_match_fraction(sample, r"\d:\d\d") > compute_match_fraction(sample, _MIDNIGHT_PATTERN)

    def may_be_time_of_day(self, name: str) -> bool:
        """Returns whether the name or the values of a column suggest a time within a day or a session."""
        is_unnamed_clock = is_clock_column(self.samples[name]) and not column_names.is_duration_name(name)
        return is_unnamed_clock or column_names.is_time_offset_name(name)

    def find_time_of_day(self) -> list[str]:
        """Returns the columns that complete a date: a clock, an hour with any minute and second, or a number."""
        if self.clock_names:
            return (find_columns("time", self.clock_names) or self.clock_names)[:1]
        unit_names = []
        for unit in SECONDS_PER_UNIT:
            if not (matches := find_columns(unit, self.order_names)):
                break
            unit_names.append(matches[0])
        relative_names = [name for name in self.time_names if len(self.samples[name]) and not self.is_absolute(name)]
        return unit_names or [name for name in relative_names if column_names.is_time_offset_name(name)][:1]

    def _is_clock(self, name: str) -> bool:
        """Returns whether a column holds the events' time of day, as opposed to a duration or a delivery time."""
        if not is_clock_column(self.samples[name]):
            return False
        date_name = normalize_name(name).replace("time", "date")
        has_matching_date = any(other != name and normalize_name(other) == date_name for other in self.samples)
        return has_role_name("time", name) or has_role_name("clock", name) or has_matching_date or not self.has_header

    def _may_be_time(self, name: str) -> bool:
        if has_role_name("time", name):
            return True
        sample = self.samples[name]
        # An invalid value under such a name must be reported, but `date_verified=yes` is not a time.
        has_time_like_name = has_role_name("other_time", name) or has_role_name("action_time", name)
        if has_time_like_name and compute_match_fraction(sample, r"\d.{3}") > 0.5:
            return True
        return is_date_column(sample) or (is_timestamp_column(sample) and not column_names.is_id_name(name))

    def _find_order_columns(self) -> list[str]:
        names = [name for name in self.samples if name not in self.time_names and not has_role_name("rating", name)]
        # The better the timestamps, the fewer other columns can matter. Without any, every number is a candidate.
        if any(has_role_name("time", name) and self.is_precise(name) for name in self.time_names):
            names = list(filter(column_names.is_position_name, names))
        elif self.time_names:
            names = [name for name in names if suggests_order(name) or self.may_be_time_of_day(name)]
        numeric_names = [name for name in names if compute_match_fraction(self.samples[name], NUMBER_PATTERN) > 0.5]
        return [name for name in names if name in numeric_names or (self.time_names and self.may_be_time_of_day(name))]


def has_date_name(name: str) -> bool:
    """Returns whether `name` is conventional for the date of an event, such as `date` or `order_date`."""
    return has_role_name("date", name) and has_role_name("time", name)


def suggests_order(name: str) -> bool:
    """Returns whether `name` suggests a position, a serial number or a point in time."""
    return column_names.is_order_name(name) or column_names.is_time_offset_name(name)
