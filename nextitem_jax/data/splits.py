"""Splits each history into training, validation and test events."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from nextitem_jax.data.held_out import HeldOut, find_last_target_baskets, hold_out_last_baskets
from nextitem_jax.data.histories import WEIGHT_FEATURE, Histories, Prefixes
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.protocol import Splitting
from nextitem_jax.data.repeats import count_repeated_targets
from nextitem_jax.data.targets import has_several_types, mark_targets, weight_targets
from nextitem_jax.data.timestamps import parse_timestamp
from nextitem_jax.errors import UserError
from nextitem_jax.ragged import count_per_segment
from nextitem_jax.storage_format import EvaluationProtocol

DEFAULT_PERIOD_FRACTION = 0.05  # of the events of the target types, in each held-out period of a temporal split
_REPEAT_FRACTION_THRESHOLD = 0.05


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Zero-copy views of a dataset's training, validation and test events.

    Attributes:
        train: the training events of every user, in the order of user indices.
        validation: the validation targets, each with all earlier events of its user.
        test: the test targets, likewise.
        num_items: the size of the item vocabulary.
        settings: the settings that made the split, with `ties` resolved.
        metadata: the split's entries of the protocol in `metrics.json`.
        event_type_names: `Interactions.event_type_names`.
        filtered_events: `Interactions.filtered_events`.
    """

    train: Prefixes
    validation: HeldOut
    test: HeldOut
    num_items: int
    settings: Splitting
    metadata: EvaluationProtocol
    event_type_names: tuple[str, ...] = ()
    filtered_events: Histories | None = None

    @functools.cached_property
    def item_counts(self) -> np.ndarray:
        """`[num_items + 1]`: the number of training events of each item."""
        return sum(
            (block.count_items(self.num_items) for block in self.train.iterate_blocks()),
            start=np.zeros(self.num_items + 1, np.int64),
        )

    @functools.cached_property
    def repeat_fraction(self) -> float:
        """The fraction of training targets that repeat an earlier item of their user.

        The "basket" protocol averages it over users, so that a few very active users cannot decide it.
        """
        repeat_counts = count_repeated_targets(self.train, self.filtered_events)
        target_counts = self.train.store.count_targets(self.train.starts, self.train.starts + self.train.lengths)
        if self.settings.ties == "file-order":
            return float(repeat_counts.sum() / max(target_counts.sum(), 1))
        # A user with one training event cannot repeat, and so says nothing about the evaluated users.
        is_counted = (target_counts > 0) & (self.train.lengths > 1)
        return float(np.mean(repeat_counts[is_counted] / target_counts[is_counted])) if is_counted.any() else 0.0

    @property
    def has_many_repeats(self) -> bool:
        """Whether excluding seen items from rankings would make too many targets unreachable."""
        return self.repeat_fraction > _REPEAT_FRACTION_THRESHOLD

    @property
    def is_temporal(self) -> bool:
        """Whether the events to predict are known to follow every training event, as they do in production."""
        return self.train.store.times is not None and self.metadata["split"] in ("time", "none")

    @property
    def uses_event_types(self) -> bool:
        """Whether the data has several event types, and the protocol distinguishes them."""
        return has_several_types(self.train.store) and (
            self.settings.ties == "basket" or bool(self.settings.target_events)
        )

    def get_weighted_train(self, event_weights: Mapping[str, float]) -> Prefixes:
        """Returns `train` with the target weights that follow from `event_weights` and the event feature "weight"."""
        if not event_weights and WEIGHT_FEATURE not in self.train.store.event_features:
            return self.train
        has_target_events = bool(self.settings.target_events)
        histories = self.train.to_histories()
        histories = weight_targets(histories, event_weights, self.event_type_names, has_target_events=has_target_events)
        return histories.as_prefixes()


def leave_one_out(data: Interactions) -> Split:
    """Splits as the papers do: each user's last row is for testing, and the one before it for validation.

    Users with fewer than three events are only trained on.
    """
    return split_interactions(data, Splitting(ties="file-order"))


def split_interactions(data: Interactions, settings: Splitting, min_train_lengths: np.ndarray | None = None) -> Split:
    """Splits a dataset.

    Args:
        data: the dataset, from `apply_protocol`.
        settings: how to split it.
        min_train_lengths: `[users]`, the number of leading events of each history that are never held out.

    Returns:
        The split. A user's targets are those of their last basket with a target in the validation or test period,
        if an event precedes it.

    Raises:
        UserError: if the training, validation or test subset would be empty.
    """
    settings = settings.resolve_ties(data)
    events = mark_targets(data, settings)
    histories = events.as_prefixes()
    boundaries, metadata = _find_boundaries(data, histories, settings)
    if min_train_lengths is not None:
        min_boundaries = events.round_up_to_basket(histories.starts + min_train_lengths) - histories.starts
        boundaries = np.maximum(boundaries, min_boundaries)
    train_end, validation_end = boundaries
    metadata |= describe_targets(settings)
    if settings.method != "none":
        starts_with_test_target = (validation_end == 0) & (find_last_target_baskets(histories, histories.lengths) == 0)
        metadata["train_only_users"] = int(np.sum(train_end == histories.lengths))
        metadata["test_users_without_history"] = int(np.sum(starts_with_test_target))
    split = Split(
        train=histories.truncate(train_end),
        validation=hold_out_last_baskets(events, train_end, validation_end, data.filtered_events),
        test=hold_out_last_baskets(events, validation_end, histories.lengths, data.filtered_events),
        num_items=data.num_items,
        settings=settings,
        metadata=metadata,
        event_type_names=data.event_type_names,
        filtered_events=data.filtered_events,
    )
    if settings.method != "none":
        _check_subsets_nonempty(split, data.source)
    return split


def describe_targets(settings: Splitting) -> EvaluationProtocol:
    """Returns the entries of the protocol that say which events are targets. `settings.ties` must be resolved."""
    metadata: EvaluationProtocol = {"timestamp_ties": str(settings.ties)}
    if settings.target_events:
        metadata["target_events"] = list(settings.target_events)
    return metadata


def _find_boundaries(
    data: Interactions, histories: Prefixes, settings: Splitting
) -> tuple[np.ndarray, EvaluationProtocol]:
    """Returns `[2, users]`, where each history's training and validation events end, and the split's metadata."""
    if settings.method == "none":
        return np.stack([histories.lengths, histories.lengths]), {"split": "none"}
    if data.split_offsets is not None:
        if settings.method == "time":
            raise UserError("`Splitting.method='time'` cannot apply to data that is already split: remove it.")
        # A basket that spans two files belongs to the later one.
        boundaries = histories.store.round_down_to_basket(histories.starts + data.split_offsets.T) - histories.starts
        return boundaries, {"split": "ready-made"}
    if settings.method == "time":
        return _find_temporal_boundaries(histories.store, settings)
    validation_end = find_last_target_baskets(histories, histories.lengths)
    train_end = find_last_target_baskets(histories, np.maximum(validation_end, 0))
    return np.where(train_end > 0, np.stack([train_end, validation_end]), histories.lengths), {"split": "leave-one-out"}


def _find_temporal_boundaries(events: Histories, settings: Splitting) -> tuple[np.ndarray, EvaluationProtocol]:
    if events.times is None:
        raise UserError("`Splitting.method='time'` requires timestamps, but the data has none: set `Columns.time`.")
    times = events.times
    if settings.target_events and events.target_weights is not None:
        times = times[events.target_weights > 0]
    period_event_count = max(round(DEFAULT_PERIOD_FRACTION * len(times)), 1)
    if settings.test_from:
        test_start = parse_timestamp(settings.test_from, "Splitting.test_from")
    else:
        test_start = find_period_start(times, period_event_count)
    if settings.validation_from:
        validation_start = parse_timestamp(settings.validation_from, "Splitting.validation_from")
    else:
        validation_start = find_period_start(times[times < test_start], period_event_count)
    metadata: EvaluationProtocol = {
        "split": "time",
        "validation_from": f"{np.datetime64(validation_start, 'ns')}Z",
        "test_from": f"{np.datetime64(test_start, 'ns')}Z",
    }
    if validation_start >= test_start:
        raise UserError(
            "`Splitting.validation_from` must be before `Splitting.test_from`, "
            f"got {metadata['validation_from']} and {metadata['test_from']}."
        )
    boundaries = [count_per_segment(events.times < start, events.offsets) for start in (validation_start, test_start)]
    return np.stack(boundaries), metadata


def find_period_start(times: np.ndarray, event_count: int) -> int:
    """Returns the earliest of the newest `event_count` timestamps, or 0 if `times` is empty."""
    if len(times) == 0:
        return 0
    index = max(len(times) - event_count, 0)
    return int(np.partition(times, index)[index])


def _check_subsets_nonempty(split: Split, source: str) -> None:
    subsets = {"training": split.train, "validation": split.validation, "test": split.test}
    empty_names = [name for name, prefixes in subsets.items() if not prefixes.lengths.any()]
    if not empty_names:
        return
    if split.metadata["split"] != "leave-one-out":
        raise UserError(
            f"The {empty_names[0]} subset has no target that follows an earlier event of the same user: "
            "move the boundaries of the split."
        )
    if split.settings.target_events:
        raise UserError(
            f"No user has two targets of `Splitting.target_events={','.join(split.settings.target_events)!r}` after "
            "their first event, which validation and testing need: use `Splitting.method='time'`, or other types."
        )
    if split.train.store.has_baskets:
        raise UserError(
            "No user has targets at the 3 distinct timestamps that training, validation and testing need: check "
            f"`Columns.user` and `Columns.time` ({source}), or use `Splitting.ties='file-order'`."
        )
    raise UserError(
        f"No user has the 3 events that training, validation and testing need: check `Columns.user` ({source})."
    )
