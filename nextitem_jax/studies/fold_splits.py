"""Divides a dataset into rolling temporal folds."""

import dataclasses

import numpy as np

from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.protocol import Splitting, apply_protocol
from nextitem_jax.data.splits import DEFAULT_PERIOD_FRACTION, find_period_start, split_interactions
from nextitem_jax.data.targets import mark_targets
from nextitem_jax.errors import UserError

_MIN_FOLD_COUNT = 2
_MAX_HELD_OUT_FRACTION = 0.5  # of the events, in all periods together


@dataclasses.dataclass(frozen=True, eq=False)
class Fold:
    """A temporal split of the events before a timestamp.

    Attributes:
        settings: the split.
        end_time: the exclusive end of the test period, in nanoseconds.
        test_users: `[users]`, the indices of the test users in the whole dataset.
    """

    settings: Splitting
    end_time: int
    test_users: np.ndarray

    def select_events(self, data: Interactions) -> Interactions:
        """Returns this fold's part of the whole dataset `data`, after `apply_protocol`."""
        return _select_events(data, self.settings, self.end_time)


def make_folds(data: Interactions, settings: Splitting, fold_count: int) -> list[Fold]:
    """Returns folds, oldest first, in which each test period is the next fold's validation period.

    Args:
        data: the dataset, as it was read.
        settings: the protocol. Its `method` is replaced.
        fold_count: the number of folds. Each period holds 5% of the events, or less if all would hold over half.

    Raises:
        UserError: if `data` or `settings` cannot have temporal folds, or if a fold would lack targets.
    """
    _check_arguments(data, settings, fold_count)
    settings = settings.resolve_ties(data)
    boundaries = _find_boundaries(data, settings, period_count=fold_count + 1)
    folds = []
    for index in range(fold_count):
        validation_start, test_start, end_time = boundaries[index : index + 3]
        fold_settings = dataclasses.replace(
            settings,
            method="time",
            validation_from=f"{np.datetime64(validation_start, 'ns')}Z",
            test_from=f"{np.datetime64(test_start, 'ns')}Z",
        )
        fold_data = _select_events(data, settings, end_time)
        try:
            split = split_interactions(fold_data, fold_settings)
        except UserError as error:
            raise UserError(
                f"`folds={fold_count}` leaves fold {index + 1} without a validation or test target that follows an "
                "earlier event of its user: use fewer folds, or more data."
            ) from error
        user_mapping = fold_data.user_vocabulary.map_indices(data.user_vocabulary)
        folds.append(Fold(fold_settings, end_time, user_mapping[split.test.users]))
    return folds


def _check_arguments(data: Interactions, settings: Splitting, fold_count: int) -> None:
    if fold_count < _MIN_FOLD_COUNT:
        raise UserError(
            f"`folds` must be at least {_MIN_FOLD_COUNT}, got {fold_count}: for one, use `Splitting.method='time'`."
        )
    if data.histories.times is None:
        raise UserError(f"`folds={fold_count}` requires timestamps, but the data has none: set `Columns.time`.")
    if data.split_offsets is not None:
        raise UserError(f"`folds={fold_count}` cannot apply to data that is already split: give all events as one set.")
    if settings.validation_from or settings.test_from:
        raise UserError(
            f"`folds={fold_count}` chooses its own periods: remove `Splitting.validation_from` and "
            "`Splitting.test_from`. `Filters.until` moves the end of the last fold."
        )


def _find_boundaries(data: Interactions, settings: Splitting, period_count: int) -> list[int]:
    """Returns `[period_count + 1]` increasing timestamps: the start of each period, and the end of the last."""
    events = mark_targets(apply_protocol(data, settings), settings)
    assert events.times is not None
    times = events.times
    if settings.target_events and events.target_weights is not None:
        times = times[events.target_weights > 0]
    period_fraction = min(DEFAULT_PERIOD_FRACTION, _MAX_HELD_OUT_FRACTION / period_count)
    period_event_count = max(round(period_fraction * len(times)), 1)
    boundaries = [int(events.times.max()) + 1]
    for _ in range(period_count):
        boundaries.append(find_period_start(times, period_event_count))
        times = times[times < boundaries[-1]]
        if len(times) == 0:
            raise UserError(
                f"The data has too few distinct timestamps for `folds={period_count - 1}`, which needs {period_count} "
                "held-out periods after the training events: use fewer folds, or more data."
            )
    return boundaries[::-1]


def _select_events(data: Interactions, settings: Splitting, end_time: int) -> Interactions:
    # The protocol is applied afterward, so that later events cannot decide who is an outlier.
    assert data.histories.times is not None
    return apply_protocol(data.filter_events(data.histories.times < end_time, "a time after the fold"), settings)
