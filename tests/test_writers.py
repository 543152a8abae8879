"""Table files and event stores: their contents, and their state after a failure."""

import csv
import errno
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import make_command_environment, make_random_sequences

import nextitem_jax as nx

FILE_NAMES = ["out.csv", "out.csv.gz", "out.parquet"]
DATA = nx.Interactions.from_sequences(make_random_sequences())
OTHER_DATA = nx.Interactions.from_sequences(make_random_sequences(seed=1))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_write_tables_escapes_formulas_in_csv_and_keeps_text_in_parquet(tmp_path):
    table = pa.table(
        {"item": ["007", "-Ab_9", "=1+1", "-2+3"], "title": ['a,"b"\nc', "+x", "@y", "é"], "score": [-1.0] * 4}
    )
    for name in ("out.csv", "out.parquet"):
        nx.write_tables([table.slice(0, 1), table.slice(1)], tmp_path / name)
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet") == table
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        assert list(zip(*csv.reader(file), strict=True)) == [
            ("item", "007", "-Ab_9", "'=1+1", "'-2+3"),
            ("title", 'a,"b"\nc', "'+x", "'@y", "é"),
            ("score", "-1", "-1", "-1", "-1"),
        ]


@pytest.mark.parametrize("name", FILE_NAMES)
def test_write_tables_keeps_earlier_output_after_exception(tmp_path, name):
    def iterate_failing_tables():
        yield pa.table({"item": ["b"]})
        raise RuntimeError("failed")

    nx.write_tables([pa.table({"item": ["a"]})], tmp_path / name)
    expected = read_files(tmp_path)
    with pytest.raises(RuntimeError, match="failed"):
        nx.write_tables(iterate_failing_tables(), tmp_path / name)
    assert read_files(tmp_path) == expected


def test_write_tables_leaves_no_partial_file_after_sigterm(tmp_path):
    nx.write_tables([pa.table({"item": ["a"]})], tmp_path / "out.csv")
    expected = read_files(tmp_path)
    program = """
import os, signal
import pyarrow as pa
import nextitem_jax as nx

def iterate_tables():
    yield pa.table({"item": ["b"]})
    assert len(os.listdir()) == 2
    signal.raise_signal(signal.SIGTERM)

nx.write_tables(iterate_tables(), "out.csv")
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=make_command_environment())
    assert result.returncode == -signal.SIGTERM
    assert read_files(tmp_path) == expected


def test_write_tables_restores_sigterm_handler(tmp_path):
    expected = signal.getsignal(signal.SIGTERM)
    nx.write_tables([pa.table({"item": ["a"]})], tmp_path / "out.csv")
    assert signal.getsignal(signal.SIGTERM) == expected


@pytest.mark.parametrize("name", FILE_NAMES)
def test_write_tables_replaces_other_columns_only_with_overwrite(tmp_path, name):
    path = tmp_path / name
    nx.write_tables([pa.table({"user": ["u"], "item": ["a"]})], path)
    path.chmod(0o600)
    nx.write_tables([pa.table({"user": ["u"], "item": ["b"], "title": ["B"]})], path)
    expected = path.read_bytes()

    with pytest.raises(nx.UserError, match="`overwrite=True`"):
        nx.write_tables([pa.table({"item": ["c"]})], path)
    assert path.read_bytes() == expected

    nx.write_tables([pa.table({"item": ["c"]})], path, overwrite=True)
    assert path.read_bytes() != expected
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("content", [b"PAR1 truncated", b"\x1f\x8b truncated", b"\xff\xfe\0"])
def test_write_tables_keeps_unreadable_file(tmp_path, content):
    (tmp_path / "out.csv").write_bytes(content)
    with pytest.raises(nx.UserError, match="not an earlier output"):
        nx.write_tables([pa.table({"item": ["a"]})], tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("tables", "name", "expected"),
    [([pa.table({"item": ["a"]})], "out.xlsx", "no supported format"), ([], "out.csv", "`tables` is empty")],
)
def test_write_tables_rejects_invalid_argument(tmp_path, tables, name, expected):
    with pytest.raises(nx.UserError, match=expected):
        nx.write_tables(tables, tmp_path / name)
    assert read_files(tmp_path) == {}


@pytest.mark.parametrize("has_earlier_store", [False, True])
def test_save_interactions_changes_nothing_on_full_disk_and_completes_when_repeated(
    tmp_path, monkeypatch, has_earlier_store
):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if has_earlier_store:
        nx.save_interactions(OTHER_DATA, tmp_path)
    expected = read_files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(pyarrow.parquet, "write_table", raise_disk_full)  # after the arrays are written
        with pytest.raises(OSError, match="No space"):
            nx.save_interactions(DATA, tmp_path, overwrite=has_earlier_store)
    assert read_files(tmp_path) == expected

    nx.save_interactions(DATA, tmp_path, overwrite=has_earlier_store)
    assert nx.read_interactions(tmp_path).fingerprint == DATA.fingerprint


def test_save_interactions_completes_store_of_killed_process(tmp_path):
    nx.save_interactions(DATA, tmp_path)
    (tmp_path / "store.json").rename(tmp_path / "store.json.123.partial")
    (tmp_path / "item_ids.parquet").unlink()
    nx.save_interactions(DATA, tmp_path)
    assert nx.read_interactions(tmp_path).fingerprint == DATA.fingerprint


@pytest.mark.parametrize("name", ["items.npy", "item_ids.parquet", "store.json", "notes.txt"])
def test_save_interactions_keeps_foreign_file(tmp_path, name):
    with open(tmp_path / name, "wb") as file:
        np.save(file, np.arange(3))
    expected = read_files(tmp_path)
    with pytest.raises(nx.UserError, match="`overwrite=True`"):
        nx.save_interactions(DATA, tmp_path)
    assert read_files(tmp_path) == expected


def test_save_interactions_keeps_store_of_other_dataset(tmp_path):
    nx.save_interactions(OTHER_DATA, tmp_path)
    with pytest.raises(nx.UserError, match="`overwrite=True`"):
        nx.save_interactions(DATA, tmp_path)
    assert nx.read_interactions(tmp_path).fingerprint == OTHER_DATA.fingerprint
