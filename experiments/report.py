"""The status text of the commands: training progress, and how a dataset was read."""

from collections.abc import Mapping

import pyarrow.compute as pc
import tqdm

import nextitem_jax as nx
from nextitem_jax.data.protocol import apply_protocol
from nextitem_jax.data.statistics import format_period
from nextitem_jax.multihost import is_primary_host

from .command import print_status

_BAR_FORMAT = "{l_bar}{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
_MAX_LISTED_USER_COUNT = 5


class ProgressDisplay:
    """A `Controls.observe` callback: a bar on a terminal, and otherwise one line per validation interval.

    It prints nothing until training starts, so an earlier error is the only output.

    Args:
        training: the training schedule.
        heading: the text to print when training starts.
    """

    def __init__(self, training: nx.Training, heading: str) -> None:
        self._training = training
        self._heading = heading
        self._bar: tqdm.tqdm | None = None

    def __call__(self, progress: nx.TrainingProgress) -> None:
        """Displays the latest progress."""
        if not is_primary_host():
            return
        epoch = progress.fractional_epoch
        if self._bar is None:
            print_status(f"{self._heading}, from epoch {epoch:.4g}" if epoch else self._heading)
            self._bar = tqdm.tqdm(
                total=self._training.epochs, initial=epoch, bar_format=_BAR_FORMAT, leave=False, disable=None
            )
            return
        status = _format_progress(progress)
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(epoch - self._bar.n)
        is_last = progress.final_validation is not None or epoch == self._training.epochs
        ends_interval = is_last or epoch % self._training.validate_every == 0
        if self._bar.disable and ends_interval:
            print_status(f"Epoch {epoch:.4g}: {status}")

    def close(self) -> None:
        """Removes the bar."""
        if self._bar is not None:
            self._bar.close()


def prepare_dataset(data: nx.Interactions, splitting: nx.Splitting) -> tuple[nx.Interactions, str]:
    """Returns the result of `apply_protocol`, and the status text that says how it was read and what was dropped."""
    prepared_data = apply_protocol(data, splitting)
    lines = [f"Data: {format_dataset(prepared_data)}"]
    if prepared_data.num_users < data.num_users:
        lines.append(_describe_dropped_outliers(list_dropped_users(data, prepared_data)))
    if data.ties == "basket" and splitting.ties == "file-order":
        lines.append(
            "warning: this copy of the data was prepared with --ties=basket, which reorders tied events and drops "
            "rows. Pass the original file as --data."
        )
    return prepared_data, "\n".join(lines)


def format_dataset(data: nx.Interactions) -> str:
    """Returns one line with the columns, size, period and dropped rows of a dataset."""
    size = f"{data.num_users:,} users, {data.num_items:,} items, {data.num_events:,} events"
    period = " to ".join(format_period(data.histories) or ["no timestamps"])
    return f"{data.source} ({size}; {period}; dropped {format_dropped_rows(data.dropped)})"


def format_dropped_rows(dropped: Mapping[str, int]) -> str:
    """Returns the text for `Interactions.dropped`."""
    return "; ".join(f"{count:,} rows with {reason}" for reason, count in dropped.items()) or "nothing"


def list_dropped_users(data: nx.Interactions, remaining_data: nx.Interactions) -> list[str]:
    """Returns the IDs of the users of `data` that `remaining_data` lacks."""
    return data.user_ids.filter(pc.invert(pc.is_in(data.user_ids, remaining_data.user_ids))).to_pylist()


def _describe_dropped_outliers(user_ids: list[str]) -> str:
    listed_ids = ", ".join(map(repr, user_ids[:_MAX_LISTED_USER_COUNT]))
    if len(user_ids) > _MAX_LISTED_USER_COUNT:
        listed_ids += f" and {len(user_ids) - _MAX_LISTED_USER_COUNT:,} more"
    return f"Dropped outlier users, with far more events than the others: {listed_ids}. --nodrop_outliers keeps them."


def _format_progress(progress: nx.TrainingProgress) -> str:
    phrases = []
    if progress.losses:
        phrases.append(f"loss {progress.losses[-1]:.4f}")
    if progress.validations:
        metric = progress.selection_metric
        latest_value = progress.validations[-1][metric]
        phrases.append(f"validation {metric} {latest_value:.4f} (best {progress.best_metrics[metric]:.4f})")
    return ", ".join(phrases)
