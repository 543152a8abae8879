"""How the reader chooses the user, the item and the order of events, and how it treats their values."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import get_item_sequences
from reading_helpers import read_content, read_sequences, write_file

import nextitem_jax as nx

pytestmark = pytest.mark.usefixtures("in_tmp_path")

USER_COUNT = 12
HISTORY_LENGTH = 6
USERS, STEPS = np.divmod(np.arange(USER_COUNT * HISTORY_LENGTH), HISTORY_LENGTH)
ITEMS = (3 * USERS + 5 * STEPS) % 17
TIMES = pd.Timestamp("2024-03-13 01:00") + pd.to_timedelta(24 * USERS + 10 * STEPS, "h")
DATES = TIMES.strftime("%F")
RELEASE_DATES = (pd.Timestamp("2001-01-01") + pd.to_timedelta(ITEMS * 7 % 17 * 100, "D")).strftime("%F")
NOISE = np.random.default_rng(0).permutation(len(USERS)) * 977
EXPECTED_SEQUENCES = {str(user): [str(item) for item in ITEMS[user == USERS]] for user in range(USER_COUNT)}


def make_frame(**columns):
    return pd.DataFrame({"user": USERS, "item": ITEMS, **columns})


def shuffle_rows(frame):
    return frame.sample(frac=1, random_state=0)


ORDER_COLUMNS = {
    "item attribute": {"release_date": RELEASE_DATES, "watched_at": TIMES},
    "item attribute named date": {"date": RELEASE_DATES, "seen": TIMES},
    "item attribute and counter": {"release_date": RELEASE_DATES, "step": STEPS},
    "user attribute": {"signup_date": DATES[USERS * HISTORY_LENGTH], "seen": TIMES},
    "constant": {"export_date": "2024-06-01", "seen": TIMES},
    "more precise": {"date": DATES, "seen": TIMES},
    "duration named time": {"time": NOISE % 500, "seen": TIMES},
    "unrelated date": {"timestamp": TIMES, "ship_date": DATES[::-1]},
    "processing time": {"review_date": TIMES, "updated_at": TIMES[::-1]},
    "counter": {"step": STEPS + 1, "price": NOISE},
    "basket and position": {"position": STEPS % 2, "order_id": NOISE[USERS * 3 + STEPS // 2], "order_no": STEPS // 2},
    "date and serial number": {"date": DATES, "event_id": np.arange(len(USERS)) * 7},
    "date and counter": {"date": DATES[USERS * HISTORY_LENGTH], "step": STEPS},
    "session start and counter": {"timestamp": TIMES[USERS * HISTORY_LENGTH], "step": STEPS},
    "date and hour": {"date": DATES, "hour": TIMES.hour},
    "date and seconds": {"date": DATES, "time": TIMES.hour * 3600 + 99},
    "date and clock": {"order_date": DATES, "order_time": TIMES.strftime("%H:%M")},
}


@pytest.mark.parametrize("is_file", [False, True])
@pytest.mark.parametrize("case", ORDER_COLUMNS)
def test_time_is_chosen_by_values(case, is_file):
    frame = shuffle_rows(make_frame(**ORDER_COLUMNS[case]))
    source = write_file(frame.to_csv(index=False)) if is_file else frame
    data = nx.read_interactions(source)
    assert get_item_sequences(data) == EXPECTED_SEQUENCES
    assert nx.read_interactions(source, data.columns).fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("columns", "time"),
    [
        ({"date": DATES[USERS * HISTORY_LENGTH], "timeframe": STEPS * 54_321 + USERS}, "date,timeframe"),
        ({"event_id": np.arange(len(USERS)) * 7}, "event_id"),
        ({"nth": STEPS}, "nth"),
        ({"other_date": DATES[::-1], "seen": TIMES}, "seen"),
        ({"rank": STEPS}, "rank"),
        ({"Zeit": 45_000 + USERS + STEPS / 7}, "Zeit"),
        ({"Datum": DATES, "Uhrzeit": TIMES.strftime("%H:%M")}, "Datum,Uhrzeit"),
    ],
)
def test_ambiguous_time_is_an_error_that_names_the_option(columns, time):
    frame = shuffle_rows(make_frame(**columns))
    with pytest.raises(nx.UserError, match=f"`Columns.time='{time}'`|'{time}' could each be the time"):
        nx.read_interactions(frame)
    assert get_item_sequences(nx.read_interactions(frame, nx.Columns(time=time))) == EXPECTED_SEQUENCES


def test_item_attribute_is_never_the_time():
    frame = make_frame(release_date=RELEASE_DATES)
    with pytest.raises(nx.UserError, match=r"one value per item.*`Columns\.time='none'`"):
        nx.read_interactions(frame)
    assert get_item_sequences(nx.read_interactions(frame, nx.Columns(time="none"))) == EXPECTED_SEQUENCES


@pytest.mark.parametrize(
    "columns",
    [{"step": STEPS}, {"price": NOISE, "rating": NOISE % 5}, {"date": DATES, "dwell_time": NOISE, "rank": NOISE % 9}],
)
def test_row_order_is_kept_if_no_column_contradicts_it(columns):
    data = nx.read_interactions(make_frame(**columns))
    assert get_item_sequences(data) == EXPECTED_SEQUENCES
    assert data.columns.time == ("date" if "date" in columns else None)


@pytest.mark.parametrize("sort_keys", [["date"], ["user", "date"]])
def test_newest_first_rows_equal_oldest_first_rows(sort_keys):
    oldest_first = make_frame(date=DATES).sort_values(sort_keys, kind="stable")
    data = nx.read_interactions(oldest_first[::-1])
    assert get_item_sequences(data) == EXPECTED_SEQUENCES
    assert data.fingerprint == nx.read_interactions(oldest_first).fingerprint
    assert "newest first" in data.source


def test_newest_first_files_may_be_listed_oldest_first():
    frame = make_frame(date=DATES).sort_values("date", kind="stable")
    write_file(frame[:35][::-1].to_csv(index=False), "part-1.csv")
    write_file(frame[35:][::-1].to_csv(index=False), "part-2.csv")
    assert get_item_sequences(nx.read_interactions("part-*.csv")) == EXPECTED_SEQUENCES


@pytest.mark.parametrize("units_per_second", [1, 10**3, 10**6, 10**9])
def test_times_one_unit_apart_are_sorted(units_per_second):
    start = 1_700_000_000 * units_per_second
    assert read_sequences(f"u,c,{start + 3}\nu,a,{start + 1}\nu,b,{start + 2}\n") == {"u": ["a", "b", "c"]}


def test_row_order_is_irrelevant_if_times_are_distinct():
    frame = make_frame(time=range(len(USERS)))
    assert nx.read_interactions(shuffle_rows(frame)).fingerprint == nx.read_interactions(frame).fingerprint


def test_tied_times_keep_row_order():
    items = [str(item) for item in np.random.default_rng(0).permutation(100)]
    assert read_sequences("".join(f"u,{item},1700000000\nv,1,1700000000\n" for item in items))["u"] == items


@pytest.mark.parametrize("separator", ["/", ""])
def test_dates_that_fit_both_orders_require_a_format(separator):
    content = "user,item,date\nu,a,01/02/2024\nu,b,02/01/2024\n".replace("/", separator)
    with pytest.raises(nx.UserError, match=r"row 2: .* day first or month first: set `Columns\.time_format="):
        read_content(content)
    assert read_sequences(content, time_format="%d/%m/%Y".replace("/", separator)) == {"u": ["b", "a"]}
    assert read_sequences(content, time_format="%m/%d/%Y".replace("/", separator)) == {"u": ["a", "b"]}


def test_recorded_time_format_resolves_ambiguous_newer_data():
    data = read_content("user,item,date\nu,x,25/12/2023\n", "old.csv")
    newer = write_file("user,item,date\nu,a,01/02/2024\nu,b,02/01/2024\n")
    assert data.columns == nx.Columns("user", "item", "date", "%d/%m/%Y")
    assert get_item_sequences(nx.read_interactions(newer, data.columns)) == {"u": ["b", "a"]}
    assert get_item_sequences(nx.read_interactions("old.csv", test=newer)) == {"u": ["x", "b", "a"]}


def test_implausible_time_is_an_error_unless_accepted():
    frame = make_frame(time=[0, *range(1_700_000_001, 1_700_000_000 + len(USERS))])
    with pytest.raises(nx.UserError, match=r"row 1: The time 0 is implausible.*`Columns\.time_format='unix'`"):
        nx.read_interactions(frame)
    assert get_item_sequences(nx.read_interactions(frame, nx.Columns(time_format="unix"))) == EXPECTED_SEQUENCES


@pytest.mark.parametrize("time", ["1700000000", "2024-01-01 12:00:00 UTC"])
def test_missing_times_are_dropped_and_counted(time):
    data = read_content(f"user,item,time\nu,a,{time}\nu,b,NULL\nu,c,\nu,d,\\N\n")
    assert (get_item_sequences(data), data.dropped) == ({"u": ["a"]}, {"a blank time": 3})


def test_session_replaces_mostly_missing_user():
    frame = pd.DataFrame({"sessionId": USERS, "userId": np.where(USERS < 4, "7", "NA"), "itemId": ITEMS})
    data = nx.read_interactions(frame)
    assert (get_item_sequences(data), data.columns.user) == (EXPECTED_SEQUENCES, "sessionId")
    assert "'userId' is mostly missing" in data.source
    assert nx.read_interactions(frame, nx.Columns(user="userId")).user_ids.to_pylist() == ["7"]
    assert nx.read_interactions(frame.assign(userId=USERS // 2)).columns.user == "userId"


def test_mostly_missing_user_beside_another_key_is_an_error():
    frame = pd.DataFrame({"cart_token": USERS, "user": np.where(USERS < 4, "7", ""), "item": ITEMS})
    with pytest.raises(nx.UserError, match=r"missing in 67% of the rows: set `Columns\.user`.*'cart_token'"):
        nx.read_interactions(frame)
    assert get_item_sequences(nx.read_interactions(frame, nx.Columns(user="cart_token"))) == EXPECTED_SEQUENCES


def test_parent_product_code_is_the_item():
    record = {"asin": "B0CHILD", "parent_asin": "B0PARENT", "user_id": "u"}
    assert read_sequences(json.dumps(record)) == {"u": ["B0PARENT"]}


def test_product_codes_in_first_column_require_options():
    content = "B00005N7P0,A1000000001065,5.0,1005177600\nB00005N7P0,A1000000001066,5.0,1004486400\n"
    with pytest.raises(nx.UserError, match=r"`Columns\.user='2'` and `Columns\.item='1'`"):
        read_content(content)
    assert read_content(content, user="2", item="1").num_users == 2


@pytest.mark.parametrize(
    "format_row", [lambda item: f"u,{item}\n", lambda item: json.dumps({"user": 1, "item": item}) + "\n"]
)
def test_ids_are_text(format_row):
    items = ["007", 7, "NA", 0, 9007199254740993]
    data = read_content("".join(map(format_row, items)))
    assert list(get_item_sequences(data).values()) == [list(map(str, items))]
    assert data.histories.items.min() == 1


@pytest.mark.parametrize("item", ["07", "+7", "7000000000", ""])
def test_integer_like_ids_keep_their_text(item):
    assert read_sequences(f"user,item\n0,7\n0,{item}\n") == {"0": ["7", item] if item else ["7"]}


def test_float_ids_from_pandas_are_integers():
    frame = pd.DataFrame({"user": [17850, None, 17850], "item": [1, "b", 3], "junk": [{}, object(), 1]})
    data = nx.read_interactions(frame)
    assert (get_item_sequences(data), data.dropped) == ({"17850": ["1", "3"]}, {"a blank user": 1})


def test_id_with_and_without_float_suffix_is_one_id():
    assert read_sequences("user,item\n17850,a\n17850.0,b\n2.0,c\n") == {"17850": ["a", "b"], "2": ["c"]}


@pytest.mark.parametrize("blank", ["", " "])
def test_blank_rows_are_dropped_and_counted(blank):
    rows = f"17850.0,a\n{blank},b\n{blank},c\n17850.0,d\n1,\n\n \n"
    data = read_content(f"CustomerID,StockCode\n{rows}CustomerID,StockCode\n")
    assert get_item_sequences(data) == {"17850.0": ["a", "d"]}
    assert data.dropped == {"no user and no item": 2, "a repeated header": 1, "a blank user": 2, "a blank item": 1}


@pytest.mark.parametrize("prefix", ["", "u"])
@pytest.mark.parametrize("marker", ["NULL", "nan", "NA", r"\N", "guest", "0", "-1"])
def test_placeholder_user_is_dropped_and_counted(marker, prefix):
    rows = [f"{prefix}{user + 1},{item}" for user, item in zip(USERS, ITEMS, strict=True)] + [f"{marker},1"] * 30
    data = read_content("\n".join(["user,item", *rows]))
    assert (data.num_users, data.dropped) == (USER_COUNT, {f"the placeholder user {marker!r}": 30})


def test_placeholder_item_is_dropped_and_counted():
    data = read_content("user,item\nu,a\nu,NULL\n")
    assert (get_item_sequences(data), data.dropped) == ({"u": ["a"]}, {"the placeholder item 'NULL'": 1})


@pytest.mark.parametrize(
    "ids", [["5.01235E+12"], ["5,01235E+12"], [str((123456789012345 + step) * 10_000) for step in range(10)]]
)
def test_ids_rounded_by_a_spreadsheet_are_an_error(ids):
    with pytest.raises(nx.UserError, match=r"row 3: The item ID .* was rounded by a spreadsheet"):
        read_content("user;item\nu;12E34\n" + "".join(f"u;{item}\n" for item in ids))


def test_long_integer_ids_are_kept():
    items = [str(10**18 + step) for step in range(20)]
    assert read_sequences("user,item\n" + "".join(f"u,{item}\n" for item in items)) == {"u": items}


def test_lone_surrogate_in_lists_is_an_error():
    with pytest.raises(nx.UserError, match="lone surrogate"):
        nx.read_interactions([["a", "\ud800"]])


@pytest.mark.parametrize("name", ["t_rel", "game_tick"])
def test_relative_time_column_is_an_error_until_named(name):
    rows = [(f"u{user}", f"i{user + step}", 70.5 * step + user) for user in range(20) for step in (2, 0, 3, 1)]
    frame = pd.DataFrame(rows, columns=["user", "item", name])
    with pytest.raises(nx.UserError, match=f"`Columns.time='{name}'`"):
        nx.read_interactions(frame)
    data = nx.read_interactions(frame, nx.Columns(time=name))
    assert get_item_sequences(data)["u1"] == ["i1", "i2", "i3", "i4"]
