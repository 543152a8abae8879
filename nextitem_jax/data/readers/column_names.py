"""The conventional names of columns, by role."""

import re
from collections.abc import Sequence

_USER_NOUNS = "user|customer|reviewer|visitor|client|member|buyer"
_ITEM_NOUNS = "item|product|movie|article|track|song|video|book|game"
_SECONDARY_ITEM_NOUNS = "venue|place|poi|business|listing|content|news|recipe|course|goods|anime|app|offer|hotel"
_LIST_NOUNS = "list|seq|sequence|history"
_EVENT_NOUNS = "event|order|ordered|purchase|transaction|invoice|interaction|created|utc"

# Patterns for normalized names. A column that matches an earlier pattern of a role takes precedence.
_PATTERNS = {
    "user": (rf"(id)?({_USER_NOUNS})(id|name)?|uid", r"session(id)?"),
    "session": (r"(user)?session(id)?", r"(visitor|client|anonymous|cookie|device|userpseudo)(id)?"),
    "item": (
        rf"(id)?({_ITEM_NOUNS})id|iid|id(item|product)",
        rf"{_ITEM_NOUNS}|sku|stockcode|parentasin",
        r"asin",
        rf"({_SECONDARY_ITEM_NOUNS}|sku)id|aid|isbn",
    ),
    "history": (rf"({_ITEM_NOUNS})(id)?s?({_LIST_NOUNS})|({_LIST_NOUNS})(({_ITEM_NOUNS})(id)?s?)?",),
    "items": (rf"(\w+ed)?({_ITEM_NOUNS}|sku)(id)?s",),
    "time": (
        r"(unix|event)?(timestamp|datetime|time)|ts|unixreviewtime",
        rf"({_EVENT_NOUNS}|unix)?(date|timestamp|datetime)|({_EVENT_NOUNS})at",
    ),
    "date": (r"(event|order|purchase)?date|day|dt",),
    "clock": (r"timeofday|clock|hour|localtime",),
    "action_time": (r".*ed(at|on)|when",),
    # When a row was processed or an event ended, as opposed to when it happened.
    "secondary_time": (r"(last)?(update|modif|ingest|load|export|receiv|scrap|crawl|process|insert|end).*",),
    # A date of anything, such as `release_date`.
    "other_time": (r".*(timestamp|(?<!up)(?<!candi)date).*",),
    "rating": (r"rating|overall|stars", r"score"),
    "event": (r"(event|action|behaviou?r|interaction)(type|name)?", r"type"),
    "title": (r"(item|product|movie)?title", r"(item|product|movie)?name", r"description"),
    "free_text": (r"(review)?(text|words)|review|comment|body|title|description",),
    **{unit: (rf"(event|order)?{unit}(ofday)?",) for unit in ("year", "month", "day", "hour", "minute", "second")},
}
_POSITION_WORDS = {"order", "step", "seq", "sequence", "position", "pos", "rank", "index", "idx", "ordinal", "t"}
_SERIAL_NUMBER_PATTERN = r"(event|order|transaction|invoice|interaction|row|visit|basket|step|seq|sequence)(id|n[a-z]*)"
_TIME_WORD_PATTERN = (
    r"time\w*|t|ts|epoch|ticks?|day|week|hour|hourmin|minute|second|seconds|offset|elapsed|hhmm|hhmmss|clock"
)
_DURATION_PATTERN = (
    r"dwell|watch|play|duration|length|spent|read|load|response|run|prep|cook|wait|total|since(prior|last|prev)"
    r"|deliver|zone|ofweek"
)


def find_columns(role: str, names: Sequence[str]) -> list[str]:
    """Returns those of `names` that have the most conventional name for `role`.

    A nested field such as `context.user.id` is matched by its last one or two keys, if no complete name matches.
    """
    for key_count in (None, 2, 1):
        for pattern in _PATTERNS[role]:
            if matches := [name for name in names if re.fullmatch(pattern, normalize_name(name, key_count))]:
                return matches
    return []


def has_role_name(role: str, name: str) -> bool:
    """Returns whether `name` is conventional for `role`."""
    return bool(find_columns(role, [name]))


def match_name(requested: str, names: Sequence[str]) -> list[str]:
    """Returns `requested` if it is in `names`, or else the names that differ only in case and punctuation."""
    if requested in names:
        return [requested]
    return [name for name in names if normalize_name(name) == normalize_name(requested) != ""]


def normalize_name(name: str, key_count: int | None = None) -> str:
    """Returns `name`, or its last `key_count` dotted keys, in lower case without punctuation."""
    name = name.partition(":")[0]  # RecBole appends a type after a colon
    name = re.sub(r"\.\$\w+$", "", name)  # MongoDB wraps a value in a type, as in `user.$oid`
    if key_count is not None:
        name = "".join(name.split(".")[-key_count:])
    return re.sub(r"[\W_]", "", name.lower())


def is_id_name(name: str) -> bool:
    """Returns whether `name` suggests an identifier."""
    return bool(re.search(r"^id|(ids?|no|number)$", normalize_name(name)))


def is_key_name(name: str) -> bool:
    """Returns whether `name` suggests an identifier or another key that groups rows, such as `cart_token`."""
    return is_id_name(name) or normalize_name(name).endswith(("key", "token", "hash"))


def is_order_name(name: str) -> bool:
    """Returns whether `name` suggests a position or a serial number, such as `step` or `order_number`."""
    is_serial_number = re.fullmatch(_SERIAL_NUMBER_PATTERN, normalize_name(name, 1))
    return bool(is_serial_number) or is_position_name(name)


def is_position_name(name: str) -> bool:
    """Returns whether `name` suggests a position in a sequence, such as `step` or `add_to_cart_order`."""
    return not _POSITION_WORDS.isdisjoint(_split_words(name)[-1:])


def is_time_offset_name(name: str) -> bool:
    """Returns whether `name` suggests a point in time, such as `timeframe`, and not a duration or a weekday."""
    has_time_word = any(re.fullmatch(_TIME_WORD_PATTERN, word) for word in _split_words(name))
    return has_time_word and not is_duration_name(name)


def is_duration_name(name: str) -> bool:
    """Returns whether `name` suggests a length of time, or anything else that is not when an event happened."""
    return bool(re.search(_DURATION_PATTERN, normalize_name(name)))


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.partition(":")[0])]
