"""Exception types for invalid user input, and helpers for their messages."""

import difflib
from collections.abc import Collection, Iterable

_MIN_SUGGESTION_SIMILARITY = 0.75


class UserError(ValueError):
    """Invalid data, settings or paths. The message is one line: the cause, then the fix."""


class InvalidValueError(UserError):
    """An invalid value in a column.

    Attributes:
        index: the index of the value in its column, which a reader converts to a file name and a row.
    """

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def suggest_choices(invalid_name: object, choices: Iterable[str]) -> str:
    """Returns the fix for an error message: the closest of `choices` to `invalid_name`, or else all of them.

    >>> suggest_choices("widht", ["width", "order"])
    "did you mean 'width'?"
    >>> suggest_choices("depth", ["width", "order"])
    'choose from width, order.'
    """
    choices = list(choices)
    matches = difflib.get_close_matches(str(invalid_name), choices, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    if matches:
        return f"did you mean {matches[0]!r}?"
    return f"choose from {', '.join(choices)}."


def check_known_names(names: Iterable[str], known_names: Collection[str], message_prefix: str) -> None:
    """Raises a `UserError` if one of `names` is not in `known_names`.

    The message is `message_prefix`, the first unknown name, and a suggestion.
    """
    unknown_names = [name for name in names if name not in known_names]
    if unknown_names:
        name = unknown_names[0]
        fix = suggest_choices(name, known_names) if known_names else "it has none."
        raise UserError(f"{message_prefix} {name!r}: {fix}")
