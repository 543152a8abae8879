"""The commands' output files, and the files that they must not replace."""

import csv
import gzip
import pathlib
import shutil

import matplotlib.figure
import pytest
from command_runner import call_command, call_successfully, get_command_error
from helpers import make_quick_config, make_random_sequences, train

import nextitem_jax as nx

pytestmark = [pytest.mark.usefixtures("workspace"), pytest.mark.xdist_group("command_outputs")]

RECOMMEND = ["recommend", "--workdir=markov", "--k=2"]
EXPLAIN = ["explain", "--workdir=atm", "--history=i1,i2"]
FOREIGN_TEXT = "sku,price\n1,9.99\n"


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    sequences = make_random_sequences(users=30, items=15, shortest=6)
    sequences[0].insert(0, "_rare")
    rows = [f"u{user},i{item}" for user, sequence in enumerate(sequences) for item in sequence]
    (directory / "parts").mkdir()
    for path in (directory / "events.csv", directory / "parts" / "part-1.csv"):
        path.write_text("\n".join(["user,item", *rows]) + "\n")
    data = nx.read_interactions(directory / "events.csv")
    train(data, make_quick_config("markov"), directory / "markov")
    train(data, make_quick_config("atm", model={"squared": True}), directory / "atm")
    return directory


@pytest.fixture
def workspace(template_directory, in_tmp_path):
    shutil.copytree(template_directory, in_tmp_path, dirs_exist_ok=True)


def assert_rejected_without_changes(expected, *arguments):
    def read_files():
        return {path: path.read_bytes() for path in pathlib.Path().rglob("*") if path.is_file()}

    files_before = read_files()
    assert expected in get_command_error(*arguments)
    assert read_files() == files_before


@pytest.mark.parametrize(
    "arguments",
    [
        [*RECOMMEND, "--data=events.csv", "--output=./events.csv"],
        [*RECOMMEND, "--data=parts/*.csv", "--output=parts/part-1.csv"],
        [*RECOMMEND, "--data=parts/*.csv", "--output=parts/new.csv"],
        [*RECOMMEND, "--data=par*", "--output=parts/part-1.csv"],
        [*RECOMMEND, "--data=parts", "--output=parts/part-1.csv"],
        [*RECOMMEND, "--data=parts", "--test_data=events.csv", "--output=events.csv"],
        [*RECOMMEND, "--all_users", "--deny=events.csv", "--output=events.csv"],
        [*RECOMMEND, "--all_users", "--titles=events.csv", "--output=events.csv"],
        [*RECOMMEND, "--all_users", "--output=markov/events/item_ids.parquet"],
        [*EXPLAIN, "--plot=atm/checkpoints/why.png"],
        ["export", "--workdir=atm", "--output=atm"],
        ["describe", "--data=markov/events", "--save=markov/events"],
        ["describe", "--data=parts", "--save=parts/store"],
        ["compare", "--runs=markov,atm", "--workdir=markov/events", "--nobaselines"],
    ],
)
def test_output_never_overlaps_input(arguments):
    assert_rejected_without_changes("overlaps the input", *arguments, "--overwrite")


def test_recommend_detects_input_behind_symbolic_link(tmp_path):
    (tmp_path / "parts" / "part-2.csv").symlink_to(tmp_path / "events.csv")
    assert_rejected_without_changes("overlaps", *RECOMMEND, "--data=parts", "--output=events.csv", "--overwrite")


def test_recommend_keeps_source_file_of_run():
    assert_rejected_without_changes("pass --overwrite", *RECOMMEND, "--all_users", "--output=events.csv")


def test_recommend_keeps_source_file_that_has_output_columns():
    call_successfully(*RECOMMEND, "--all_users", "--k=4", "--output=old.csv")
    train(nx.read_interactions("old.csv", nx.Columns(time="none")), make_quick_config("markov"), "distilled")
    assert_rejected_without_changes(
        "--overwrite", "recommend", "--workdir=distilled", "--all_users", "--output=old.csv"
    )


@pytest.mark.parametrize(
    ("path", "arguments"),
    [
        ("out/prices.csv", [*RECOMMEND, "--all_users", "--output=out/prices.csv"]),
        ("out/why.svg", [*EXPLAIN, "--plot=out/why.svg"]),
        ("out/items.parquet", ["export", "--workdir=atm", "--output=out"]),
        ("out/query.jax", ["export", "--workdir=atm", "--output=out"]),
        ("out/items.npy", ["describe", "--data=events.csv", "--save=out"]),
    ],
)
def test_foreign_file_is_replaced_only_with_overwrite_and_earlier_output_always(tmp_path, path, arguments):
    (tmp_path / "out").mkdir()
    (tmp_path / path).write_text(FOREIGN_TEXT)
    (tmp_path / path).chmod(0o640)
    assert_rejected_without_changes("pass --overwrite", *arguments)

    call_successfully(*arguments, "--overwrite")
    assert (tmp_path / path).read_bytes() != FOREIGN_TEXT.encode()

    call_successfully(*arguments)
    assert (tmp_path / path).stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("best.gin", ["tune", "--model=markov", "--data=events.csv", "--trials=1", "--workdir=study"]),
        ("comparison.csv", ["compare", "--runs=markov,atm", "--nobaselines", "--workdir=study"]),
        ("curves.png", ["compare", "--models=popular", "--data=events.csv", "--nobaselines", "--workdir=study"]),
    ],
)
def test_study_replaces_foreign_file_only_with_overwrite(tmp_path, name, arguments):
    path = tmp_path / "study" / name
    path.parent.mkdir()
    path.write_text(FOREIGN_TEXT)
    assert "pass --overwrite" in call_command(*arguments).stderr
    assert path.read_text() == FOREIGN_TEXT

    call_successfully(*arguments, "--overwrite")
    assert path.read_bytes() != FOREIGN_TEXT.encode()
    call_successfully(*arguments)


@pytest.mark.parametrize("name", ["why.png", "why.svg", "why.pdf"])
def test_explain_distinguishes_own_plot_from_other_matplotlib_plot(name):
    call_successfully(*EXPLAIN, f"--plot={name}")
    call_successfully(*EXPLAIN, f"--plot={name}")
    figure = matplotlib.figure.Figure((8, 4))
    figure.subplots().set_xlabel("Revenue")
    figure.savefig(name)
    assert_rejected_without_changes("pass --overwrite", *EXPLAIN, f"--plot={name}")


@pytest.mark.parametrize("name", ["lists.csv", "lists.csv.gz", "markov/lists.csv"])
def test_recommend_replaces_output_of_first_release(tmp_path, name):
    released_output = b'user,rank,item,score,title\n"u0",1,"i3",0.5,"A title"\n'
    open_file = gzip.open if name.endswith(".gz") else open
    with open_file(name, "wb") as file:
        file.write(released_output)
    call_successfully(*RECOMMEND, "--all_users", f"--output={name}")
    with open_file(name, "rt") as file:
        assert len(list(csv.DictReader(file))) == 30 * 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--output=lists.xlsx"], "--output=lists.xlsx names no supported format"),
        (["--output=missing/lists.csv"], "create it first"),
        (["--output=lists.csv", "--allow=empty.txt"], "holds no item ID"),
        (["--output=lists.csv", "--allow=unknown"], "knows no item of --allow"),
        (["--output=lists.csv", "--deny=missing.txt"], "--deny=missing.txt is missing"),
        (["--output=lists.csv", "--deny=parts/missing"], "--deny=parts/missing is missing"),
    ],
)
def test_recommend_rejects_invalid_request_and_keeps_earlier_output(tmp_path, arguments, expected):
    (tmp_path / "empty.txt").write_text("\n")
    call_successfully(*RECOMMEND, "--all_users", "--output=lists.csv")
    assert_rejected_without_changes(expected, *RECOMMEND, "--all_users", *arguments)


def test_recommend_counts_and_ignores_unknown_denied_items():
    result = call_successfully(*RECOMMEND, "--history=i1", "--deny=unknown")
    assert result.stdout == call_successfully(*RECOMMEND, "--history=i1").stdout
    assert result.stderr == "Unknown to the run: 1 denied items.\n"


def test_export_prints_number_of_excluded_items():
    arguments = ["export", "--workdir=atm", "--output=index"]
    assert "Excluded 1 of 16 items" in call_successfully(*arguments).stdout
    assert "Excluded 0 of 16 items" in call_successfully(*arguments, "--min_users=1").stdout
