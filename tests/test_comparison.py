"""Comparisons of models, and their report files."""

import csv
import json

import matplotlib.figure
import numpy as np
import pytest
from helpers import make_quick_config, make_random_sequences, train

import nextitem_jax as nx
from nextitem_jax.evaluation.baselines import BASELINE_NAMES
from nextitem_jax.reporting.tables import Table
from nextitem_jax.studies.comparison import Comparison, compare
from nextitem_jax.studies.papers import PAPERS, Reproduction
from nextitem_jax.studies.reports import write_report

pytestmark = pytest.mark.usefixtures("in_tmp_path")

DATA = nx.Interactions.from_sequences(make_random_sequences())
REPORT_FILES = ["comparison.csv", "comparison.md", "comparison.png", "comparison.tex", "curves.png"]
# Each resembles a report of its format.
USER_FILE_CONTENTS = {
    "csv": "model,hr@10\nmine,0.5\n",
    "md": "### Test metrics\n\n| Model | HR@10 |\n",
    "tex": "\\begin{table}\n\\centering\n\\caption{Mine}\n",
}


@pytest.fixture(scope="module")
def baseline_comparison():
    return compare(DATA, {"markov": make_quick_config("markov")})


def save_plain_plot(path):
    """Saves a plot with Matplotlib's own metadata, as a user or release 0.1.0 would."""
    matplotlib.figure.Figure((1, 1), dpi=120).savefig(path)


def write_user_file(path):
    if path.suffix == ".png":
        save_plain_plot(path)
    else:
        path.write_text(USER_FILE_CONTENTS[path.suffix.removeprefix(".")])


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_table_escapes_markup():
    table = Table("50% of it", [{"Model": "a_b & $c%|", "HR": "0.1 ± 0.2"}])
    assert r"a\_b \& \$c\%\textbar{}" in table.to_latex()
    assert r"\caption{50\% of it.}" in table.to_latex()
    assert r"a\_b \& \$c%\|" in table.to_markdown()


def test_compare_continues_after_failed_run_and_resumes(tmp_path):
    diverging_optimizer = {"name": "sgd", "learning_rate": 1e9, "penalty": 1e9, "weight_penalty": 1e9}
    configs = {"_$good": make_quick_config(), "bad": make_quick_config(optimizer=diverging_optimizer)}
    comparison = compare(DATA, configs, "runs", seeds=2)

    rows = {row["Model"]: row for row in comparison.make_summary_table().rows}
    seed_cells = {name: row["Seeds"] for name, row in rows.items()}
    assert seed_cells == {
        "_$good": "2",
        "bad": "0, 2 failed",
    } | dict.fromkeys(BASELINE_NAMES, "1")
    runs = [train(DATA, make_quick_config(training={"seed": seed})) for seed in (0, 1)]
    expected_hit_rate = np.mean([run.metrics["test"]["hr@10"] for run in runs])
    assert rows["_$good"]["HR@10"].startswith(f"{expected_hit_rate:.4f} ± ")
    assert rows["bad"]["HR@10"] == "failed"

    _, length_table, popularity_table, _ = comparison.make_tables()
    for table in (length_table, popularity_table):
        _, *user_counts = table.rows[-1].values()
        assert sum(map(int, user_counts)) == DATA.num_users

    comparison.write("out")
    csv_rows = csv.DictReader((tmp_path / "out" / "comparison.csv").read_text().splitlines())
    assert [row["model"] for row in csv_rows] == ["_$good", "_$good", *BASELINE_NAMES, "bad", "bad"]

    assert not any("baselines" in json.loads(path.read_text()) for path in tmp_path.glob("runs/*/metrics.json"))

    # The table includes the training time, so it is equal only if nothing was retrained.
    assert compare(DATA, configs, "runs", seeds=2).to_arrow() == comparison.to_arrow()


def test_comparison_reports_several_targets_per_user():
    # Training has a four times, b twice, and c and d once. Both test baskets are {a, e}, with a ranked first.
    baskets = ["abc", "a", "b", "ae"], ["abd", "a", "b", "ae"]
    events = [(user, item, time) for user in (0, 1) for time, items in enumerate(baskets[user]) for item in items]
    config = make_quick_config("popular", evaluation={"cutoffs": [1], "exclude_seen": False})
    data = nx.Interactions.from_events(*zip(*events, strict=True))
    summary, multi_target, by_length, by_popularity = compare(data, {"popular": config}, baselines=False).make_tables()
    assert "Ties: basket" in summary.to_text()
    assert summary.rows[0]["Novelty"] != "0.0"
    assert multi_target.rows[0]["RECALL@1"] == multi_target.rows[0]["MAP@1"] == "0.5000 ± 0.0000"
    assert multi_target.rows[0]["PRECISION@1"] == "1.0000 ± 0.0000"
    assert [row["5"] for row in by_length.rows] == ["1.0000", "2"]
    assert [list(row.values()) for row in by_popularity.rows] == [
        ["popular", "0.0000", "1.0000"],
        ["(users)", "2", "2"],
    ]


def test_compare_applies_pinned_ties_to_every_model():
    pinned_config = make_quick_config("markov", splitting={"ties": "file-order"})
    comparison = compare(DATA, {"popular": make_quick_config("popular"), "pinned": pinned_config}, baselines=False)
    assert list(comparison.finished_models) == ["popular", "pinned"]
    assert "Ties: file-order" in comparison.make_summary_table().to_text()


def test_compare_rejects_conflicting_ties():
    configs = {ties: make_quick_config("markov", splitting={"ties": ties}) for ties in ("basket", "file-order")}
    with pytest.raises(nx.UserError, match="basket pins 'basket' and file-order pins 'file-order'"):
        compare(DATA, configs)


def test_reproduction_pins_file_order(tmp_path):
    assert Reproduction(DATA, tmp_path).make_config("fmc", {}).splitting.ties == "file-order"


def test_comparison_coverage_is_fraction_of_items_in_any_top_10():
    sequences = [list("abx"), list("aby"), *([item] for item in "cdefghijklmn" * 2)]
    comparison = Comparison.from_runs([("popular", train(sequences, make_quick_config("popular")))])
    (row,) = comparison.make_summary_table().rows
    assert row["Coverage"] == f"{10 / 16:.1%}"


@pytest.mark.parametrize(
    ("data", "evaluation", "message"),
    [
        (make_random_sequences(seed=1), {}, "its data is"),
        (DATA, {"negatives": 5}, "its ranking is"),
        (DATA, {"exclude_seen": False}, "its exclude_seen is"),
    ],
)
def test_comparison_rejects_different_data_or_protocol(data, evaluation, message):
    first_run = train(DATA, make_quick_config("popular"))
    second_run = train(data, make_quick_config("popular", evaluation=evaluation))
    with pytest.raises(nx.UserError, match=message):
        Comparison.from_runs([("first", first_run), ("second", second_run)])


@pytest.mark.parametrize("file_name", REPORT_FILES)
def test_comparison_write_rejects_directory_with_conflicting_user_file(baseline_comparison, tmp_path, file_name):
    write_user_file(tmp_path / file_name)
    expected_files = read_files(tmp_path)
    with pytest.raises(nx.UserError, match=f"{file_name} is not a report"):
        baseline_comparison.write(tmp_path)
    assert read_files(tmp_path) == expected_files


def test_comparison_write_replaces_earlier_reports_and_keeps_other_files(baseline_comparison, tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    compare(DATA, {"earlier": make_quick_config("popular")}, baselines=False).write(tmp_path)
    earlier_files = read_files(tmp_path)
    baseline_comparison.write(tmp_path)
    replaced_names = [name for name, contents in read_files(tmp_path).items() if contents != earlier_files[name]]
    assert sorted(replaced_names) == REPORT_FILES


def test_comparison_write_replaces_v1_plot_beside_its_tables(baseline_comparison, tmp_path):
    baseline_comparison.write(tmp_path)
    expected_files = read_files(tmp_path)
    save_plain_plot(tmp_path / "curves.png")
    baseline_comparison.write(tmp_path)
    assert read_files(tmp_path) == expected_files


def test_write_report_replaces_earlier_case_study(tmp_path):
    for user in ("earlier", "later"):
        write_report([Table("Table VI: attention on the last four items", [{"User": user}])], tmp_path, "atm")
    assert "later" in (tmp_path / "atm.md").read_text()


@pytest.mark.parametrize(
    ("paper", "part", "file_name"),
    [
        ("atm", "methods", "cutoffs-16.png"),
        ("atm", "methods", "methods-16.csv"),
        ("atm", "orders", "orders.png"),
        ("atm", "attention", "attention.png"),
        ("hybrids", "ablations", "ablations-sampled.csv"),
    ],
)
def test_reproduction_rejects_conflicting_user_file_before_training(tmp_path, paper, part, file_name):
    write_user_file(tmp_path / file_name)
    expected_files = read_files(tmp_path)
    with pytest.raises(nx.UserError, match=f"{file_name} is not a report"):
        next(PAPERS[paper].run_experiments(Reproduction(DATA, tmp_path, quick=True), [part]))
    assert read_files(tmp_path) == expected_files
