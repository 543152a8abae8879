"""A property test: a dataset in a random dialect gives its histories or a user error, never other histories."""

import csv
import datetime
import io
import json
import random

import pytest
from helpers import get_item_sequences
from reading_helpers import read_content, to_unix_time

import nextitem_jax as nx

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TIME_COLUMNS = [
    lambda time: {"timestamp": to_unix_time(time)},
    lambda time: {"ts": to_unix_time(time, 1000)},
    lambda time: {"time": to_unix_time(time, 1000 if time.minute % 2 else 1)},
    lambda time: {"watched_at": time.isoformat()},
    lambda time: {"event_time": f"{time} UTC"},
    lambda time: {"Date": f"{time:%d/%m/%Y %H:%M}"},
    lambda time: {"Order Date": f"{time:%m/%d/%y %I:%M %p}"},
    lambda time: {"created": f"{time:%a %b %d %H:%M:%S +0000 %Y}"},
    lambda time: {"date": (time - datetime.datetime(1899, 12, 30)) / datetime.timedelta(days=1)},
    lambda time: {"date": f"{time:%F}", "time": f"{time:%H:%M}"},
    lambda time: {"date": f"{time:%d%m%Y}", "time": int(f"{time:%H%M}")},
    lambda time: {"date": f"{time:%d.%m.%Y}", "clicked": str(time)},
    lambda time: {"year": time.year, "month": time.month, "day": time.day, "hour": time.hour},
]
TITLES = ["Song", "Café £5", '"Heroes', 'Mix 12"', 'Bus (12" Mix)', "2001", ""]
QUOTED_TITLES = [*TITLES, "a, b; c|d", "two\nlines", 'say "hi",\nthen, go']
EXTRA_COLUMNS = {
    "rating": lambda rng, user, item: rng.randint(1, 5),
    "price": lambda rng, user, item: rng.randrange(10**4) / 100,
    "category_id": lambda rng, user, item: 10**9 + item % 3,
    "dwell_time": lambda rng, user, item: rng.randrange(1000),
    "release_date": lambda rng, user, item: f"{1990 + item * 7 % 30}-05-17",
    "signup_date": lambda rng, user, item: f"2020-01-{1 + user:02}",
}


def generate_records(rng, titles):
    """Returns one record per event, oldest first for each user, and the expected item sequences."""
    user_name = rng.choice(["user", "user_id", "Customer ID", "sessionId"])
    item_name = rng.choice(["item", "product_id", "movieId", "SKU"])
    user_format, item_format = rng.choices(["{}", "{:04}", "x{}", "é-{}"], k=2)
    format_time = rng.choice(TIME_COLUMNS)
    extra_names = rng.sample(list(EXTRA_COLUMNS), rng.randint(0, 3))
    has_title = rng.random() < 0.5
    records = []
    sequences = {}
    for user in range(rng.randint(6, 15)):
        time = datetime.datetime(2024, rng.randint(1, 12), rng.randint(1, 28))
        for _ in range(rng.randint(3, 8)):
            time += datetime.timedelta(minutes=rng.randint(60, 1500))
            item = rng.randrange(15)
            record = {user_name: user_format.format(user), item_name: item_format.format(item), **format_time(time)}
            record |= {name: EXTRA_COLUMNS[name](rng, user, item) for name in extra_names}
            if has_title:
                record["title"] = rng.choice(titles) if rng.random() < 0.2 else "Song"
            records.append(record)
            sequences.setdefault(record[user_name], []).append(record[item_name])
    return records, sequences


def generate_file(rng):
    """Returns the bytes of a random dataset in a random dialect, and its item sequences."""
    file_format = rng.choice(["csv", "csv", "unescaped", "json lines", "json array"])
    records, sequences = generate_records(rng, TITLES if file_format == "unescaped" else QUOTED_TITLES)
    rng.choice([lambda records: None, list.reverse, rng.shuffle])(records)
    names = rng.sample(list(records[0]), len(records[0]))
    rows = [names] + [[str(record[name]) for name in names] for record in records]
    line_end = rng.choice(["\n", "\r\n"])
    separator = rng.choice(",;\t|")
    text = io.StringIO()
    match file_format:
        case "csv":
            quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=line_end).writerows(rows)
        case "unescaped":
            text.writelines(separator.join(row) + line_end for row in rows)
        case "json lines":
            text.writelines(json.dumps(record, ensure_ascii=False) + line_end for record in records)
        case "json array":
            json.dump(records, text, indent=rng.choice([None, 1]))
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])), sequences


@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 5000), marks=pytest.mark.slow)])
def test_random_dialect_gives_original_histories_or_user_error(seeds):
    error_count = 0
    for seed in seeds:
        content, expected = generate_file(random.Random(seed))
        try:
            data = read_content(content)
        except nx.UserError:
            error_count += 1
            continue
        assert get_item_sequences(data) == expected, f"seed {seed}: {data.source}"
    assert error_count < 0.05 * len(seeds)
