"""Commands that read `--data` with the columns and filters of an earlier run."""

import csv
import json
import pathlib

import pytest
from command_runner import call_successfully, get_command_error

import nextitem_jax as nx
from nextitem_jax.storage_format import EVENT_FEATURE_ARRAY_PREFIX, FILTERED_EVENTS_ARRAY_PREFIX

pytestmark = pytest.mark.usefixtures("filtered_run")

COLUMN_FLAGS = ["--user_column=who", "--item_column=what", "--time_column=at", "--event_column=how"]
FILTER_FLAGS = ["--event_types=buy", "--min_user_events=4"]
USER_COUNT = 12
START_TIME = 1700000000  # 2023-11-14T22:13:20Z


def write_events(path, purchase_count, extra_rows=()):
    """Writes `purchase_count` purchases per user, each followed by a view of an item that nobody buys."""
    rows = ["who,what,at,how"]
    for user in range(USER_COUNT):
        for step in range(purchase_count):
            rows.append(f"u{user},i{(user + step) % 10},{START_TIME + 2 * step},buy")
            rows.append(f"u{user},viewed{step},{START_TIME + 2 * step + 1},view")
    pathlib.Path(path).write_text("\n".join([*rows, *extra_rows]) + "\n")


def downgrade_to_format_1(workdir):
    path = pathlib.Path(workdir, "events", "store.json")
    manifest = json.loads(path.read_text())
    for key in ("columns", "filters", "positional_user_ids", "feature_fingerprint", "event_type_names", "ties"):
        del manifest[key]
    added_prefixes = (EVENT_FEATURE_ARRAY_PREFIX, FILTERED_EVENTS_ARRAY_PREFIX)
    manifest["arrays"] = [name for name in manifest["arrays"] if not name.startswith(added_prefixes)]
    path.write_text(json.dumps(manifest | {"format_version": 1}))


@pytest.fixture
def filtered_run(in_tmp_path):
    write_events("monday.csv", 4)
    write_events("tuesday.csv", 6, [f"newcomer,i1,{START_TIME},buy", f"browser,i2,{START_TIME},view"])
    return call_successfully(
        "train", "--model=markov", "--data=monday.csv", "--workdir=monday", *COLUMN_FLAGS, *FILTER_FLAGS
    )


def test_train_prints_columns_period_and_dropped_rows(filtered_run):
    assert "'who'" in filtered_run.stderr
    assert "2023-11-14T22:13:20Z to 2023-11-14T22:13:26Z" in filtered_run.stderr
    assert f"dropped {USER_COUNT * 4} rows with" in filtered_run.stderr


@pytest.mark.parametrize("flag", ["--refit", "--init_from"])
def test_train_reuses_columns_and_filters_of_source_run(flag):
    result = call_successfully("train", f"{flag}=monday", "--data=tuesday.csv", "--workdir=tuesday")
    data = nx.Run.load("tuesday").data
    assert (data.num_users, data.num_events) == (USER_COUNT, USER_COUNT * 6)
    assert data.filters == nx.Filters(event_types=("buy",), min_user_events=4)
    assert f"Reusing the run's {' '.join(COLUMN_FLAGS + FILTER_FLAGS)}\n" in result.stderr


def test_train_flag_replaces_one_stored_filter():
    call_successfully("train", "--refit=monday", "--data=tuesday.csv", "--min_user_events=1", "--workdir=tuesday")
    assert nx.Run.load("tuesday").data.num_events == USER_COUNT * 6 + 1


def test_train_reuses_options_when_resuming():
    result = call_successfully("train", "--data=monday.csv", "--workdir=monday")
    assert "Reusing the run's" in result.stderr


def test_evaluate_reuses_options_for_own_and_newer_data():
    result = call_successfully("evaluate", "--data=monday.csv", "--workdir=monday", "--json")
    assert "Data: monday.csv" in result.stderr
    assert json.loads(result.stdout)["protocol"]["users"] == USER_COUNT
    result = call_successfully("evaluate", "--data=tuesday.csv", "--workdir=monday", "--json", "--nobaselines")
    assert json.loads(result.stdout)["test"]["ndcg@10"] > 0  # a viewed item would be unknown to the run
    assert "--event_types=buy" in result.stderr


def test_train_does_not_filter_event_store_twice():
    call_successfully("describe", "--data=tuesday.csv", "--save=store", *COLUMN_FLAGS, *FILTER_FLAGS)
    result = call_successfully("train", "--refit=monday", "--data=store", "--workdir=tuesday")
    assert "Reusing" not in result.stderr
    assert nx.Run.load("tuesday").data.num_events == USER_COUNT * 6


def test_train_without_data_rejects_changed_filter():
    assert "pass --data" in get_command_error("train", "--refit=monday", "--min_user_events=2")
    call_successfully("train", "--refit=monday", *FILTER_FLAGS)


def test_train_requires_filters_that_format_1_run_did_not_store():
    downgrade_to_format_1("monday")
    arguments = ["--refit=monday", "--data=tuesday.csv", *COLUMN_FLAGS]
    assert "repeat its --event_types," in get_command_error("train", *arguments)
    call_successfully("train", *arguments, "--event_types=buy", "--workdir=filtered")
    call_successfully("train", *arguments, "--noreuse_read_options", "--workdir=unfiltered")
    assert nx.Run.load("filtered").data.num_events == USER_COUNT * 6 + 1
    assert nx.Run.load("unfiltered").data.num_events == USER_COUNT * 12 + 2


def test_recommend_reuses_event_filters_and_serves_every_user():
    result = call_successfully("recommend", "--workdir=monday", "--data=tuesday.csv", "--k=1")
    users = [row["user"] for row in csv.DictReader(result.stdout.splitlines())]
    assert sorted(users) == sorted([*(f"u{user}" for user in range(USER_COUNT)), "newcomer", "browser"])
    assert "--event_types=buy\n" in result.stderr
    assert "1 users have no event that passes" in result.stderr
    assert "history items" not in result.stderr  # the viewed items would be unknown to the run


def test_recommend_names_opt_out_when_stored_options_do_not_fit(tmp_path):
    (tmp_path / "plain.csv").write_text("user,item\na,i1\na,i2\n")
    assert "--noreuse_read_options" in get_command_error("recommend", "--workdir=monday", "--data=plain.csv")
    result = call_successfully("recommend", "--workdir=monday", "--data=plain.csv", "--noreuse_read_options")
    assert '"a",1,"i3"' in result.stdout


@pytest.mark.parametrize("training_header", [[], ["customer,product"]])
def test_recommend_infers_columns_of_file_with_other_layout(tmp_path, training_header):
    rows = [f"u{user},i{(user + step) % 10}" for user in range(USER_COUNT) for step in range(5)]
    (tmp_path / "training.csv").write_text("\n".join([*training_header, *rows]))
    (tmp_path / "requests.csv").write_text("item,user\ni1,a\ni2,a\n")
    call_successfully("train", "--model=markov", "--data=training.csv", "--workdir=run")
    result = call_successfully("recommend", "--workdir=run", "--data=requests.csv", "--k=1")
    assert result.stdout.splitlines()[1].startswith('"a",1,"i3"')
    assert "its columns were inferred" in result.stderr


def test_recommend_sorts_by_timestamps_that_training_data_lacked(tmp_path):
    rows = [f"u{user},i{(user + step) % 10}" for user in range(USER_COUNT) for step in range(5)]
    (tmp_path / "training.csv").write_text("\n".join(["user,item", *rows]))
    (tmp_path / "requests.csv").write_text("user,item,time\na,i1,2024-01-02\na,i6,2024-01-03\na,i2,2024-01-01\n")
    call_successfully("train", "--model=markov", "--data=training.csv", "--workdir=run")
    result = call_successfully("recommend", "--workdir=run", "--data=requests.csv", "--k=1")
    assert result.stdout.splitlines()[1].startswith('"a",1,"i7"')
