"""A small dataset, and short ways to write it in other forms and read it."""

import datetime
import gzip

from helpers import get_item_sequences

import nextitem_jax as nx

_START = datetime.datetime(2024, 1, 30, 14, 5)
EVENTS = [
    (user, item, _START + datetime.timedelta(days=days))
    for user, item, days in [("u1", "007", 3), ("u2", "7", 0), ("u1", "NA", 1), ("u2", "0", 2), ("u1", "7", 2)]
]
EXPECTED_SEQUENCES = {"u1": ["NA", "7", "007"], "u2": ["7", "0"]}
COLUMNS = {name: [event[index] for event in EVENTS] for index, name in enumerate(["user", "item", "time"])}


def to_unix_time(time, units_per_second=1):
    return int(time.replace(tzinfo=datetime.UTC).timestamp()) * units_per_second


def format_events(header="user,item,time", separator=",", format_time=str, line_end="\n"):
    lines = [separator.join([user, item, str(format_time(time))]) for user, item, time in EVENTS]
    if header:
        lines.insert(0, header.replace(",", separator))
    return line_end.join(lines) + line_end


def write_file(content, name="events.csv"):
    open_file = gzip.open if name.endswith(".gz") else open
    with open_file(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def read_content(content, name="events.csv", filters=None, **columns):
    return nx.read_interactions(write_file(content, name), nx.Columns(**columns), filters)


def read_sequences(content, **columns):
    return get_item_sequences(read_content(content, **columns))
