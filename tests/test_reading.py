"""File formats, data frames, limits and error messages of the reader."""

import datetime
import gzip
import json
import pathlib

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from helpers import PUBLIC_DATA, get_item_sequences, requires_public_data
from reading_helpers import (
    COLUMNS,
    EVENTS,
    EXPECTED_SEQUENCES,
    format_events,
    read_content,
    read_sequences,
    to_unix_time,
    write_file,
)

import nextitem_jax as nx
from nextitem_jax.data.readers.titles import read_titles
from nextitem_jax.ragged import argsort_by_keys

pytestmark = pytest.mark.usefixtures("in_tmp_path")

HARD_INPUTS = PUBLIC_DATA.parent / "inputs"
requires_hard_inputs = pytest.mark.skipif(not HARD_INPUTS.is_dir(), reason="the reference inputs are not available")

RECORDS = [{"reviewerID": u, "asin": i, "tags": [1], "unixReviewTime": to_unix_time(t)} for u, i, t in EVENTS]
NESTED_RECORDS = [{"user": {"id": u}, "product": {"id": i}, "context": {"timestamp": str(t)}} for u, i, t in EVENTS]
DATE_FORMATS = [
    "%d/%m/%Y %H:%M",
    "%m/%d/%Y %I:%M %p",
    "%d.%m.%y %H:%M",
    "%d %b %Y %H:%M",
    "%Y%m%d%H%M",
    "%d%m%Y%H%M",
    "%Y-%m-%dT%H:%MZ",
    "%a %b %d %H:%M:%S +0000 %Y",
]


def format_lines(records, format_record=json.dumps):
    return "".join(format_record(record) + "\n" for record in records)


def to_excel_date(time):
    return (time - datetime.datetime(1899, 12, 30)) / datetime.timedelta(days=1)


EQUIVALENT_FILES = {
    "clean": format_events(),
    **{f"separator {s!r}": format_events(separator=s) for s in (";", "\t", "|", "::", ", ")},
    **{f"no header {s!r}": format_events("", s, to_unix_time) for s in (",", " ", "::")},
    **{f"dates {f}": format_events(format_time=lambda time, f=f: time.strftime(f)) for f in DATE_FORMATS},
    **{f"unix x{n}": format_events(format_time=lambda time, n=n: to_unix_time(time, n)) for n in (1, 10**3, 10**9)},
    "mixed units": format_events(format_time=lambda time: to_unix_time(time, 1000 if time.day % 2 else 1)),
    "grouped digits": format_events("", ";", lambda time: f"{to_unix_time(time):,}"),
    "excel dates with another name": format_events("user,item,watched_at", format_time=to_excel_date),
    "excel dates": format_events(format_time=to_excel_date),
    "optional fraction": format_events(format_time=lambda time: f"{time}{'.000' if time.day % 2 else ''} UTC"),
    "windows": "\ufeff" + format_events(line_end="\r\n"),
    "carriage returns": format_events(line_end="\r"),
    "utf-16": format_events(separator="\t", line_end="\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + format_events()).encode("utf-16-be"),
    "letter case": format_events("Customer ID,PRODUCT_ID,Event Time"),
    "recbole": format_events("user_id:token,item_id:token,timestamp:float", "\t", to_unix_time),
    "title": "Orders, January\n\n" + format_events(),
    "padded title": "Orders;;\n;;\n" + format_events(separator=";"),
    "title without header": "Orders\n" + format_events(""),
    "empty rows": format_events(line_end="\n\n,,\n \n"),
    "quoted": "".join('"' + '","'.join(line.split(",")) + '"\n' for line in format_events().splitlines()),
    "date and clock": format_events("user,item,date,time").replace(" ", ","),
    "date and hhmmss": format_events("user,item,date,time", format_time=lambda time: f"{time:%F,%H%M%S}"),
    "date and hhmm": format_events("user,item,date,time", format_time=lambda time: f"{time:%Y%m%d,%H%M}"),
    "calendar fields": format_events(
        "user,item,year,month,day,hour,minute", format_time=lambda t: f"{t.year},{t.month},{t.day},{t.hour},{t.minute}"
    ),
    "free text": format_events("user,item,time,words", " ", lambda t: f"{to_unix_time(t)} {'a ' * t.day}"),
    "json": format_lines(RECORDS),
    "json with NaN": format_lines(record | {"price": float("nan")} for record in RECORDS),
    "json with an unused surrogate": format_lines(record | {"text": "\ud800"} for record in RECORDS),
    "nested json": format_lines(NESTED_RECORDS),
    "json array": json.dumps(RECORDS),
    "indented json array": json.dumps(NESTED_RECORDS, indent=2).encode("utf-16"),
    "json array in an object": json.dumps({"count": 5, "data": RECORDS}, indent=2),
    "python literals": format_lines(RECORDS, repr),
}


@pytest.mark.parametrize("name", ["events.txt", "events.txt.gz"])
@pytest.mark.parametrize("dialect", EQUIVALENT_FILES)
def test_read_interactions_gives_same_events_for_every_dialect(dialect, name):
    data = read_content(EQUIVALENT_FILES[dialect], name)
    assert get_item_sequences(data) == EXPECTED_SEQUENCES
    assert data.histories.times[0] == to_unix_time(COLUMNS["time"][2], 10**9)
    assert nx.read_interactions(name, data.columns, data.filters).fingerprint == data.fingerprint


@pytest.mark.parametrize(
    "make_frame", [dict, pd.DataFrame, pl.DataFrame, pa.table, lambda columns: pd.DataFrame(columns).astype("category")]
)
def test_read_interactions_accepts_frames(make_frame):
    assert nx.read_interactions(make_frame(COLUMNS)).fingerprint == read_content(format_events()).fingerprint


def test_read_interactions_accepts_parquet_and_event_store():
    expected = read_content(format_events())
    pyarrow.parquet.write_table(pa.table(COLUMNS), "events.parquet")
    write_file(pathlib.Path("events.parquet").read_bytes(), "events.parquet.gz")
    nx.save_interactions(expected, "store")
    for source in ("events.parquet", "events.parquet.gz", "store"):
        assert nx.read_interactions(source).fingerprint == expected.fingerprint
    assert isinstance(nx.read_interactions("store").histories.items.base, np.memmap)


def test_event_store_keeps_positional_user_ids():
    nx.save_interactions(nx.read_interactions([[3, 1], [2]]), "store")
    assert nx.read_interactions("store").has_positional_user_ids


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
@pytest.mark.parametrize("source", ["events", "events/*/*/*"])
def test_read_interactions_reads_hive_partitions_as_columns(file_format, source):
    types = ["view", "view", "view", "buy", "buy"]
    table = pa.table(COLUMNS | {"time": list(map(str, COLUMNS["time"])), "type": types})
    pyarrow.dataset.write_dataset(
        table, "events", format=file_format, partitioning=["type", "time"], partitioning_flavor="hive"
    )
    assert get_item_sequences(nx.read_interactions(source)) == EXPECTED_SEQUENCES
    purchases = nx.read_interactions(source, filters=nx.Filters(event_types=("buy",)))
    assert get_item_sequences(purchases) == {"u1": ["7"], "u2": ["0"]}


def write_workbook(**worksheets):
    workbook = openpyxl.Workbook()
    for name, rows in worksheets.items():
        worksheet = workbook.create_sheet(name)
        for row in rows:
            worksheet.append(row)
    workbook.save("events.xlsx")
    return "events.xlsx"


def test_read_interactions_reads_every_worksheet_with_events():
    header = ["user", "item", "date", "time"]
    rows = [[user, item, time.date(), time.time()] for user, item, time in EVENTS]
    path = write_workbook(notes=[["a", "b"]], first=[["Orders"], [], header, *rows[:2]], second=[header, *rows[2:]])
    data = nx.read_interactions(path)
    assert data.fingerprint == read_content(format_events()).fingerprint
    assert "worksheet 'notes' skipped" in data.source


def test_read_interactions_reads_workbook_numbers_as_integers():
    path = write_workbook(events=[["user", "item"], [17850, 5012345678901]])
    assert get_item_sequences(nx.read_interactions(path)) == {"17850": ["5012345678901"]}


def test_read_interactions_rejects_oversized_workbook(monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "user"
    workbook.active["XFD1048576"] = "x"
    workbook.save("sparse.xlsx")
    with pytest.raises(nx.UserError, match="spans over 67,108,864 cells"):
        nx.read_interactions("sparse.xlsx")
    monkeypatch.setattr("nextitem_jax.data.readers.workbook.MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(nx.UserError, match="decompresses to over 1,000 bytes"):
        nx.read_interactions("sparse.xlsx")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("item", ["é", "€", "™ £5", "Été à Nîmes", "Ñ"])
def test_read_interactions_decodes_short_files(item, encoding):
    assert read_sequences(f"user,item\nu,{item}\n".encode(encoding)) == {"u": [item]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_read_interactions_decodes_file_longer_than_its_sampled_head(encoding):
    item = "東" * 1001
    assert read_sequences(("user,item\n" + f"u,{item}\n" * 2200).encode(encoding)) == {"u": [item] * 2200}


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("title_column", [0, 2, 3])
@pytest.mark.parametrize(
    "titles",
    [{1: '"Heroes'}, {1: '"Blue', 4: 'Bus (12" Mix)'}, {1: '"Blue', 4: 'Mix 12"'}, {0: '"A', 1: '"B', 5: '"C'}],
    ids=["unclosed", "closed mid-field", "closed by chance", "several"],
)
def test_read_interactions_keeps_rows_after_stray_quote(titles, title_column, separator):
    rows = [["user", "item", "time"]] + [["u", f"i{index}", str(1_700_000_000 + index)] for index in range(6)]
    for index, row in enumerate(rows):
        row.insert(title_column, titles.get(index - 1, "title"))
    content = "".join(separator.join(row) + "\n" for row in rows)
    assert read_sequences(content) == {"u": [f"i{index}" for index in range(6)]}


def test_read_interactions_finds_stray_quote_beside_quoted_fields():
    content = 'user,item,artist,title\nu1,i1,"A, B","Blue\nu1,i2,C,Song\nu1,i3,D,Mix 12"\n'
    assert read_sequences(content) == {"u1": ["i1", "i2", "i3"]}


def test_read_interactions_accepts_multiline_fields():
    content = 'user,item,review\nu1,i1,"Good, ""cheap""\nfast, light, small\n\nBuy it"\nu1,i2,ok\n'
    data = read_content(content)
    assert (get_item_sequences(data), data.dropped) == ({"u1": ["i1", "i2"]}, {})


@pytest.mark.parametrize(
    "content", ["1 5 6 7\n2 6\n\n3 7 5\n", "1,5,6,7\n2,6,,\n3,7,5,\n", "1\t5\t6\t7\n2\t6\n3\t7\t5"]
)
def test_read_interactions_reads_one_line_per_user(content):
    data = read_content(content)
    assert get_item_sequences(data) == {"1": ["5", "6", "7"], "2": ["6"], "3": ["7", "5"]}
    assert nx.read_interactions("events.csv", data.columns).fingerprint == data.fingerprint


SESSIONS = [
    {"session": 1, "events": [{"aid": 6, "ts": 1_700_000_002}, {"aid": 5, "ts": 1_700_000_001}]},
    {"session": 2, "events": [{"aid": 7, "ts": 1_700_000_000}]},
    {"session": 3, "events": []},
]


@pytest.mark.parametrize(
    "source",
    [
        'user,item_ids,timestamps\n1,"6,5","1700000002,1700000001"\n2,7,1700000000\n3,,\n',
        "user,history,note\n1,5 6,a b c\n2,7,d\n3,,e\n",
        "user,products\n1,5|6\n2,7\n3,\n",
        "user,item\n1,\"['5', '6']\"\n2,['7']\n3,[]\n",
        format_lines(SESSIONS),
        format_lines([{"user": 1, "items": [5, 6]}, {"user": 2, "items": 7}, {"user": 3, "items": None}]),
        format_lines(
            [
                {"user": 1, "orders": [{"date": "2024-01-02", "items": [6]}, {"date": "2024-01-01", "items": [5]}]},
                {"user": 2, "orders": [{"date": "2024-01-02", "items": [7]}]},
                {"user": 3},
            ]
        ),
        pa.Table.from_pylist(SESSIONS),
        pd.DataFrame({"user": [1, 2, 3], "item": [[5, 6], [7], None]}),
        pl.DataFrame({"user": ["1", "2", "3"], "items": [["5", "6"], ["7"], []]}),
    ],
    ids=lambda source: type(source).__name__,
)
def test_read_interactions_expands_rows_with_several_events(source):
    data = read_content(source) if isinstance(source, str) else nx.read_interactions(source)
    assert (get_item_sequences(data), data.dropped) == ({"1": ["5", "6"], "2": ["7"]}, {"a blank item": 1})


def test_read_interactions_tells_lists_from_composite_ids():
    assert read_sequences("1\t101 102 103 104 105 106\n2\t107 108 109\n")["2"] == ["107", "108", "109"]
    assert read_sequences("user,item\n1,a1|b2|c3\n1,a1|b2|c4\n") == {"1": ["a1|b2|c3", "a1|b2|c4"]}


def test_read_interactions_merges_history_rows():
    header = "user_id:token\titem_id_list:token_seq\titem_id:token\n"
    write_file(header + "1\ta\tb\n1\ta b\tc\n", "seq.train.inter")
    write_file(header + "1\ta b c\td\n2\tx\ty\n", "seq.valid.inter")
    write_file(header + "1\ta b c d\te\n2\tx y\tz\n", "seq.test.inter")
    expected = {"1": list("abcde"), "2": list("xyz")}
    assert get_item_sequences(nx.read_interactions("seq.*.inter")) == expected
    data = nx.read_interactions("seq.train.inter", validation="seq.valid.inter", test="seq.test.inter")
    assert get_item_sequences(data) == expected
    assert data.split_offsets.tolist() == [[3, 4], [0, 2]]
    assert read_sequences(header + "1\ta b\tc\n1\tb c\td\n1\tc d\te\n") == {"1": list("abcde")}


def test_read_interactions_rejects_history_column_as_time():
    with pytest.raises(nx.UserError, match="cannot have a second role"):
        read_content("user,item_list,item\n1,a,b\n", time="item_list")


def test_read_interactions_reports_skipped_title():
    assert read_content(EQUIVALENT_FILES["padded title"]).source.endswith("title lines skipped: 1")


def test_read_interactions_accepts_lists():
    assert get_item_sequences(nx.read_interactions([[3, 1], ["a"]])) == {"0": ["3", "1"], "1": ["a"]}


@pytest.mark.parametrize("source", ["parts", "parts/part-*.csv"])
def test_read_interactions_reads_files_in_natural_order(tmp_path, source):
    (tmp_path / "parts").mkdir()
    for name, row in [("part-10.csv", "u,c"), ("part-2.csv", "u,b"), ("part-1.csv", "u,a"), ("part-3.csv", "")]:
        write_file("user,item\n" + row, f"parts/{name}")
    write_file("", "parts/_SUCCESS")
    assert get_item_sequences(nx.read_interactions(source)) == {"u": ["a", "b", "c"]}
    for other_layout in ("u::d::1700000000\n", "user,item,time\nu,d,1700000000\n"):
        write_file(other_layout, "parts/part-11.csv")
        with pytest.raises(nx.UserError, match="not parts of one dataset"):
            nx.read_interactions(source)


@pytest.mark.parametrize("seed", range(5))
def test_argsort_by_keys_matches_lexsort(seed):
    rng = np.random.default_rng(seed)
    wide_key = rng.choice(rng.integers(-(2**63), 2**63 - 1, 40), 500)
    narrow_key = rng.integers(-3, 3, 500, np.int32)
    np.testing.assert_array_equal(argsort_by_keys(narrow_key, wide_key), np.lexsort([wide_key, narrow_key]))
    whole_seconds = rng.integers(-(2**32), 2**32, 500) * 10**9
    np.testing.assert_array_equal(argsort_by_keys(whole_seconds), np.argsort(whole_seconds, stable=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("user,item\n", "is empty"),
        ("a\nb\n", "only one column"),
        ("Title\nuser,item,time\nu,a,1\n\n \nu,b,soon\nu,c,3\n", "events.csv, row 6: Cannot read the time 'soon'"),
        ("user,item,time\n,a,x\nu,a,2024-01-01\nu,b,2024-13-45\n", "row 4: Cannot read the time '2024-13-45'"),
        ("u::a::1700000000\n\nu::b::1700000001\nu::c::oops\n", "events.csv, row 4: Cannot read the time 'oops'"),
        ("user,item,time\nu,a,1\n\nu,b\n", "events.csv, row 4 has 2 fields, not 3"),
        ("1,a\n1,b\n1,c,d\n", "events.csv, row 3 has 3 fields, not 2"),
        ("".join(f"{user},a,5,1700000000\n" for user in range(9)) + "9,b\n", "row 10 has 2 fields, not 4"),
        ('user,item\nu,a\nu,"b\nu,c\n', "row 3: The item ID .* has an unclosed quote"),
        ('user,item,title\nann,pen,"A\nbob,cup,B"\n', "line 2 opens a quote"),
        ('{"user": 1, "item": 2}\n{"user": 1, "item"\n', "events.csv, row 2 is not one complete record"),
        ('# export\n{"user": 1, "item": 2}\n{"user": 1, "item": 3}', "row 1 is not one complete record"),
        ('[{"user": 1, "item": 2}, 3]', "row 2 is not a JSON object"),
        ('[{"user": 1, "item": 2},\n{"user"', "not valid JSON"),
        ('{"user": 1, "item": 2}\n{"user": 1, "item": "\\ud800"}', "row 2: the field 'item' has a lone surrogate"),
        ('user,items,times\n1,"5,6","1700000000,1700000001"\n2,7,"1700000000,1700000001"', "row 3: .* 2 values for 1"),
        ("user,item_list,item\n1,a,b\n1,c d,e\n", "row 3: The item list does not continue"),
        ("who,what\n1,2\n1,3\n1,4\n", "set `Columns.user` and `Columns.item`"),
        ("item,title,genres\n1,A,x|y\n2,B,y|z\n3,C,x|y|z\n", "set `Columns.user` and `Columns.item`"),
        ("user_id,customer_id,item\n1,2,3\n", "could each be the user: set `Columns.user`"),
        ("1,5,2\n1,6,1\n", "set `Columns.time='3'`"),
        ("2024-01-01,u,a\n2024-01-02,u,b\n", "dates where IDs are expected"),
        ("user,item\nu,a\n".encode("utf-16-le"), "not UTF-8, UTF-16 with a byte order mark, or Windows-1252"),
        (b"PK\x03\x04junk", "not a valid workbook"),
        pytest.param("user,item\nu,a\nu," + "x" * 2**24, "over 4 MiB", id="long row"),
        pytest.param("x" * 2**23, "over 4 MiB", id="long first row"),
        pytest.param('{"user": "' + "x" * 2**23 + '"}', "over 4 MiB", id="long record"),
        pytest.param('{"a": ' * 40 + "1" + "}" * 40, "nested over 32 levels", id="deep record"),
        pytest.param("user,items\nu," + "1 " * 1_000_001, "row 2: .* over the limit of 1,000,000", id="long list"),
    ],
)
def test_read_interactions_names_location_and_cause_of_invalid_input(content, message):
    with pytest.raises(nx.UserError, match=message):
        read_content(content)


def test_read_interactions_rejects_truncated_gzip(tmp_path):
    compressed = gzip.compress("".join(f"{index % 50},{index}\n" for index in range(5000)).encode())
    (tmp_path / "events.gz").write_bytes(compressed[: len(compressed) // 2])
    with pytest.raises(nx.UserError, match="Cannot read"):
        nx.read_interactions("events.gz")


def test_read_interactions_rejects_too_many_ids(monkeypatch):
    monkeypatch.setattr("nextitem_jax.data.vocabulary.MAX_ID_COUNT", 3)
    with pytest.raises(nx.UserError, match="over 3 distinct IDs"):
        read_content(format_events())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        '007::Amélie, "A" (2001)::Drama|Comedy\n9::Other::Drama\n',
        'Catalog\nPrice;Title;Item ID\n1;"Amélie, ""A"" (2001)";007\n2;Other;9\n',
        'item\ttitle\n9\t"Other\n007\tAmélie, "A" (2001)\n',
        json.dumps({"asin": "007", "title": 'Amélie, "A" (2001)'}),
    ],
)
def test_read_titles_looks_up_each_item(content, encoding):
    titles = read_titles(write_file(content.encode(encoding)), pa.array(["007", "7"]))
    assert titles.to_pylist() == ['Amélie, "A" (2001)', ""]
    assert titles.type == pa.large_string()


@requires_public_data
@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("cellphone-10.csv.gz", (9_534, 53_479, 139_141)),
        ("beauty-5core.txt.gz", (22_363, 12_101, 198_502)),
        ("beauty-5core-timed.tsv.gz", (22_363, 12_101, 198_502)),
        ("games.txt.gz", (31_013, 23_715, 287_107)),
        ("movietweetings-ratings.dat.gz", (16_554, 10_506, 100_000)),
        ("online-retail.csv.gz", (4_334, 3_659, 396_337)),
    ],
)
def test_public_datasets_have_published_counts(name, expected_counts):
    data = nx.read_interactions(PUBLIC_DATA / name)
    assert (data.num_users, data.num_items, data.num_events) == expected_counts


@requires_hard_inputs
def test_reference_inputs_give_expected_histories():
    expectations = json.loads((HARD_INPUTS / "expected.json").read_text())
    refusals = {}
    for name, expectation in expectations.items():
        try:
            data = nx.read_interactions(HARD_INPUTS / name)
        except nx.UserError as error:
            refusals[name] = str(error)
        else:
            assert get_item_sequences(data) == expectation["histories"], name
    for name, message in refusals.items():
        assert expectations[name]["ambiguous"], message
        if expectations[name]["histories"] is not None:
            suggested_time = message.split("`Columns.time='")[1].partition("'")[0]
            data = nx.read_interactions(HARD_INPUTS / name, nx.Columns(time=suggested_time))
            assert get_item_sequences(data) == expectations[name]["histories"], name


@requires_hard_inputs
def test_reference_history_rows_and_titles_are_read():
    data = nx.read_interactions(HARD_INPUTS / "recbole_lists.*.inter")
    assert (data.num_events, get_item_sequences(data)["1"]) == (61, ["10", "4", "27", "17", "3"])
    assert read_titles(HARD_INPUTS / "movies_latin1.dat", pa.array(["3"]))[0].as_py() == "Été à Nîmes, L (1983)"
