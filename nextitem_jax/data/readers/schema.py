"""Assigns the roles of user, item, rating and event type to the columns of a table."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.read_options import Columns
from nextitem_jax.data.readers.column_names import find_columns, has_role_name, is_key_name, match_name, normalize_name
from nextitem_jax.data.readers.id_checks import MISSING_USER_MARKERS
from nextitem_jax.data.readers.table_group import TableGroup
from nextitem_jax.data.text_values import SAMPLE_SIZE, compute_match_fraction, sample_text
from nextitem_jax.data.timestamps import is_date_column
from nextitem_jax.data.vocabulary import as_text
from nextitem_jax.errors import UserError, suggest_choices

_AMAZON_PRODUCT_PATTERN = r"^(B[0-9A-Z]{9}|\d{9}[\dX])$"
_AMAZON_REVIEWER_PATTERN = r"^A[0-9A-Z]{8,}$"
_MOSTLY_MISSING_FRACTION = 0.5
_MOSTLY_COMPLETE_FRACTION = 0.1  # of missing values


def is_event_header(requested: Columns, row: list[str]) -> bool:
    """Returns whether `row` names a user and an item column, by the requested names or else the conventional ones."""
    conventional_roles = {"user": ["user"], "item": ["item", "history", "items"]}
    for role, name_roles in conventional_roles.items():
        choice = getattr(requested, role)
        if choice is None or choice.isdecimal():
            is_named = any(find_columns(name_role, row) for name_role in name_roles)
        else:
            is_named = any(match_name(name, row) for name in (choice, *choice.split(",")))
        if not is_named:
            return False
    return True


@dataclasses.dataclass(frozen=True)
class ColumnResolver:
    """Finds columns by the user's choices, or else by their names and positions. It never guesses between two."""

    table: TableGroup
    requested: Columns

    def find_requested(self, role: str) -> list[str]:
        """Returns the columns that `requested` names for `role`, which may be none."""
        choice = getattr(self.requested, role)
        if choice is None:
            return []
        is_single = role not in ("item", "time") or match_name(choice, self.table.column_names) == [choice]
        return [self._resolve_choice(role, name.strip()) for name in ([choice] if is_single else choice.split(","))]

    def find_user_and_items(self) -> tuple[str, list[str]]:
        """Returns the user column, and either one item column or a history column and a target column."""
        users = self.find_requested("user") or self._find_users()
        items = self.find_requested("item") or self._find_items()
        if not users or not items:
            users, items = self._assign_by_position(users, items)
        [user] = users
        if user in items:
            raise UserError(f"The column {user!r} cannot be both user and item: set `Columns.user` or `Columns.item`.")
        if len(set(items)) != len(items) or len(items) > 2:
            raise UserError(f"`Columns.item` must name one column, or two different ones, got {items}.")
        return user, items

    def find_feature(self, role: str, unused_names: Sequence[str]) -> str:
        """Returns the column of an optional role, such as "rating", that is required for this read."""
        names = self.find_requested(role) or self._find_conventional(role)
        if not names and role == "rating" and not self.table.has_header and len(unused_names) == 1:
            names = list(unused_names)
        if not names:
            raise UserError(f"{self.table.name} has no {role} column for the filters: set `Columns.{role}`.")
        return names[0]

    def replace_sparse_user(self, user: str, items: Sequence[str]) -> str:
        """Returns a complete session column if the inferred column `user` is mostly missing, or else `user`.

        Raises:
            UserError: if there is no session column, but another complete column of IDs.
        """
        table = self.table
        others = [name for name in table.column_names if name in table.common_names and name not in (user, *items)]
        alternatives = find_columns("session", others) or [name for name in others if is_key_name(name)]
        if self.requested.user is not None or not alternatives:
            return user
        missing_fraction = _compute_missing_fraction(table.read_columns([user])[user])
        if missing_fraction <= _MOSTLY_MISSING_FRACTION:
            return user
        fractions = {
            name: _compute_missing_fraction(column) for name, column in table.read_columns(alternatives).items()
        }
        complete = [name for name in alternatives if fractions[name] < _MOSTLY_COMPLETE_FRACTION]
        if complete and not has_role_name("session", complete[0]):
            raise UserError(
                f"The user column {user!r} is missing in {missing_fraction:.0%} of the rows: set `Columns.user` to a "
                f"complete column such as {complete[0]!r}, or `Columns.user={user!r}` to drop those rows."
            )
        return require_single_column("user", complete) or user

    def _resolve_choice(self, role: str, choice: str) -> str:
        names = self.table.column_names
        if choice.isdecimal() and choice not in names:
            if not 1 <= int(choice) <= len(names):
                raise UserError(f"`Columns.{role}` must be a name or a number from 1 to {len(names)}, got {choice}.")
            return names[int(choice) - 1]
        if match := require_single_column(role, match_name(choice, names)):
            return match
        fix = suggest_choices(choice, names) if self.table.has_header else "there is no header, so use its number."
        raise UserError(f"`Columns.{role}={choice!r}` is not a column of {self.table.name}: {fix}")

    def _find_conventional(self, role: str, parameter_role: str | None = None) -> list[str]:
        """Returns the one column with a conventional name for `role`, if there is any."""
        name = require_single_column(parameter_role or role, _prefer_ids(find_columns(role, self.table.column_names)))
        return [] if name is None else [name]

    def _find_users(self) -> list[str]:
        candidates = _prefer_ids(find_columns("user", self.table.column_names))
        if len(candidates) > 1:
            fractions = {name: _compute_missing_fraction(self.table.get_sample(name)) for name in candidates}
            candidates = [name for name in candidates if fractions[name] <= _MOSTLY_MISSING_FRACTION] or candidates
        return [name] if (name := require_single_column("user", candidates)) else []

    def _find_items(self) -> list[str]:
        targets = self._find_conventional("item")
        histories = self._find_conventional("history", "item")
        # Beside an item column, a bare `sequence` is more likely a step number.
        if targets and histories and not self._holds_several_ids(histories[0]):
            return targets
        return histories + targets or self._find_conventional("items", "item")

    def _holds_several_ids(self, name: str) -> bool:
        sample = self.table.get_sample(name)
        if pa.types.is_nested(sample.type) or compute_match_fraction(sample_text(sample), r"\w[ ,;|]+['\"]*\w") > 0:
            return True
        return has_role_name("item", normalize_name(name).removesuffix("list"))

    def _assign_by_position(self, users: list[str], items: list[str]) -> tuple[list[str], list[str]]:
        names = self.table.column_names
        if self.table.has_header or len(names) < 2:
            raise UserError(
                f"Cannot identify the user and the item among the columns {', '.join(names)[:200]} of "
                f"{self.table.name}: set `Columns.user` and `Columns.item`."
            )
        if not users and not items:
            self._check_leading_ids()
        unused_names = (name for name in names if name not in users + items)
        try:
            return users or [next(unused_names)], items or [next(unused_names)]
        except StopIteration:
            raise UserError(f"{self.table.name} has no column left for the user: check `Columns.item`.") from None

    def _check_leading_ids(self) -> None:
        """Raises if the first two columns are evidently not the user and then the item."""
        first, second = (sample_text(self.table.get_sample(name)) for name in self.table.column_names[:2])
        has_products_first = compute_match_fraction(first, _AMAZON_PRODUCT_PATTERN) > 0.9
        if has_products_first and compute_match_fraction(second, _AMAZON_REVIEWER_PATTERN) > 0.9:
            raise UserError(
                f"The first column of {self.table.name} holds product codes, where users are expected: "
                "set `Columns.user='2'` and `Columns.item='1'`."
            )
        if is_date_column(first) or is_date_column(second):
            raise UserError(
                f"{self.table.name} has dates where IDs are expected: set `Columns.user` and `Columns.item`."
            )


def require_single_column(role: str, candidates: Sequence[str]) -> str | None:
    """Returns the only one of `candidates`, or None if there is none. Raises if there are several."""
    if len(candidates) > 1:
        names = " and ".join(map(repr, candidates))[:200]
        raise UserError(f"The columns {names} could each be the {role}: set `Columns.{role}`.")
    return candidates[0] if candidates else None


def _prefer_ids(names: list[str]) -> list[str]:
    return [name for name in names if normalize_name(name).endswith("id")] or names


def _compute_missing_fraction(column: pa.ChunkedArray) -> float:
    """Estimates the fraction of missing user IDs from rows that are spread over the whole column."""
    if pa.types.is_nested(column.type) or len(column) == 0:
        return 0.0
    rows = np.linspace(0, len(column) - 1, min(len(column), 10 * SAMPLE_SIZE)).astype(np.int64)
    is_missing = pc.is_in(as_text(_take_sorted_rows(column, rows)), pa.array(["", *MISSING_USER_MARKERS]))
    return pc.mean(is_missing).as_py()


def _take_sorted_rows(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """Like `column.take(rows)` for ascending `rows`, but does not concatenate the chunks first."""
    mask = np.zeros(len(column), bool)
    mask[rows] = True
    return column.filter(mask)
