"""Named datasets, downloaded from a local server."""

import dataclasses
import functools
import hashlib
import http.server
import tarfile
import threading

import numpy as np
import pytest

import nextitem_jax as nx
from nextitem_jax.data.datasets import DATASETS

RATINGS = "".join(f"A{user},B{item},5.0,{1_700_000_000 + item}\n" for user in (9, 10) for item in range(user))


@pytest.fixture
def publish_file(tmp_path, monkeypatch):
    """Returns a function that points a dataset at a file on a loopback server, and returns the request log."""
    (tmp_path / "ratings.csv").write_text(RATINGS)
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "ratings.csv", "inner/ratings.csv")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("NEXTITEM_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish_file(file_name, dataset_name="amazon-tool", **changes):
        url = f"http://127.0.0.1:{server.server_port}/{file_name}"
        monkeypatch.setitem(DATASETS, dataset_name, dataclasses.replace(DATASETS[dataset_name], url=url, **changes))
        return requests

    yield publish_file
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("file_name", "changes"),
    [
        ("ratings.csv", {"sha256": hashlib.sha256(RATINGS.encode()).hexdigest()}),
        ("all.tar.gz", {"archive_members": ("ratings.json", "ratings.csv")}),
    ],
)
def test_load_data_set_downloads_once_and_filters(publish_file, tmp_path, file_name, changes):
    requests = publish_file(file_name, **changes)
    downloaded = nx.load_data_set("amazon-tool")
    cached = nx.load_data_set("amazon-tool")
    local = nx.load_data_set("amazon-tool", tmp_path / "ratings.csv")
    assert requests == [f"/{file_name}"]
    assert downloaded.fingerprint == cached.fingerprint == local.fingerprint
    assert (downloaded.user_ids.to_pylist(), downloaded.dropped) == (["A10"], {"a user of under 10 events": 9})


def test_load_data_set_reads_prepared_file_without_raw_columns_or_filters(publish_file):
    publish_file("ratings.csv", "steam", sha256=None)
    assert nx.load_data_set("steam").num_events == 19


@pytest.mark.parametrize(("file_name", "cause"), [("ratings.csv", "checksum"), ("gone.csv", "404")])
def test_failed_download_leaves_no_file_and_names_the_fix(publish_file, tmp_path, file_name, cause):
    publish_file(file_name, sha256="0" * 64)
    with pytest.raises(nx.UserError, match=f"{cause}.*`raw_file`.*amazon-tool"):
        nx.load_data_set("amazon-tool")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_load_data_set_requires_raw_file_without_public_address():
    with pytest.raises(nx.UserError, match=r"`raw_file`.*digikala"):
        nx.load_data_set("digikala")
    orders = {
        "ID_Order": range(25),
        "ID_Customer": np.arange(25) // 5,
        "ID_Item": np.arange(25) % 5,
        "DateTime_CartFinalize": ["2016-07-02 08:50:56.000"] * 25,
    }
    assert nx.load_data_set("digikala", orders).num_users == 5
