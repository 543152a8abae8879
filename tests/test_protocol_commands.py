"""The flags of the evaluation protocol, and what the commands print about it."""

import json
import pathlib
import re

import pytest
from command_runner import call_successfully, get_command_error

import nextitem_jax as nx
from experiments.metric_tables import format_held_out_metrics
from nextitem_jax.storage_format import upgrade_run_metrics

pytestmark = pytest.mark.usefixtures("basket_file")

USER_COUNT = 20
BOT_EVENT_COUNT = 300
START_TIME = 1700000000
SECONDS_PER_DAY = 86400


@pytest.fixture
def basket_file(in_tmp_path):
    """Writes five baskets of a view and a purchase per user, one duplicate row, and the events of a bot."""
    rows = [
        f"u{user},i{(user + 2 * day + offset) % 15},{START_TIME + day * SECONDS_PER_DAY},{event_type},{1 + offset}"
        for user in range(USER_COUNT)
        for day in range(5)
        for offset, event_type in enumerate(["view", "purchase"])
    ]
    bot_rows = [f"bot,i{step % 5},{START_TIME + step},view,1" for step in range(BOT_EVENT_COUNT)]
    lines = ["user,item,time,event_type,quantity", *rows, rows[0], *bot_rows]
    pathlib.Path("events.csv").write_text("\n".join(lines) + "\n")


def describe_events(*arguments):
    """Returns the rows of `describe`, by label."""
    output = call_successfully("describe", "--data=events.csv", *arguments).stdout
    return dict(re.split(r" {2,}", line, maxsplit=1) for line in output.splitlines())


def train_popular(*arguments):
    return call_successfully("train", "--model=popular", "--data=events.csv", "--workdir=run", *arguments)


def make_single_target_metrics():
    """Returns the metrics of a run of format 1."""
    values = {"hr@10": 0.5, "ndcg@10": 0.25, "mrr@10": 0.125}
    protocol = {"split": "leave-one-out", "negatives": None, "exclude_seen": True, "items": 50, "users": 1200}
    protocol |= {"unseen_target_share": 0.0, "repeated_target_share": 0.0}
    metrics = {"test": values, "validation": values, "protocol": protocol, "selected_by": "ndcg@10"}
    return upgrade_run_metrics(metrics | {"validated_on": {"users": 1200, "is_sample": False}})


def test_describe_shows_basket_protocol():
    rows = describe_events()
    assert rows["Dropped"] == "1 rows with an exact duplicate; 300 rows with an outlier user"
    assert rows["Outlier users"] == "'bot' (300 events, dropped); --nodrop_outliers keeps them"
    assert rows["Event types"] == "view 100, purchase 100"
    assert rows["Tied times"].endswith("as one basket")
    assert (rows["Ties"], rows["Test users"], rows["Test targets"]) == ("basket", "20", "40")
    assert describe_events("--target_events=Purchase")["Test targets"] == "20"
    assert describe_events("--nodrop_outliers")["Outlier users"] == "'bot' (300 events, kept)"


@pytest.mark.parametrize("flag", ["--ties=file-order", "--prepare=ml-1m"])
def test_describe_shows_file_order_protocol(flag):
    rows = describe_events(flag)
    assert rows["Tied times"].endswith("keep the file's order")
    assert (rows["Ties"], rows["Dropped"], rows["Test targets"]) == ("file-order", "nothing", "21")


def test_named_dataset_pins_file_order_unless_ties_is_given(monkeypatch):
    monkeypatch.setattr("nextitem_jax.data.datasets.download_dataset", lambda *_, **__: "events.csv")
    assert describe_events("--data=ml-1m")["Ties"] == "file-order"
    assert describe_events("--data=ml-1m", "--ties=basket")["Ties"] == "basket"


@pytest.mark.parametrize("name", ["describe", "train"])
@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--event_weights=view", "must be TYPE:NUMBER pairs"),
        ("--event_weights=view:high", "got 'view:high'"),
        ("--event_weights=view:1,View:2", "two weights for 'view'"),
        ("--event_weights=view:-1", "--event_weights must be finite and not negative"),
        ("--event_weights=purchse:5", "--event_weights has the unknown event type"),
        ("--target_events=purchse", "did you mean 'purchase'"),
        ("--ties=random", "--ties"),
    ],
)
def test_command_rejects_invalid_protocol_flag(name, flag, expected):
    assert expected in get_command_error(name, "--data=events.csv", flag)
    assert not pathlib.Path("runs").exists()


def test_train_stores_weight_and_target_flags():
    result = train_popular("--event_weights=view:1,purchase:5", "--weight_column=quantity", "--target_events=purchase")
    run = nx.Run.load("run")
    assert run.config.training.event_weights == {"view": 1, "purchase": 5}
    assert run.data.columns.weight == "quantity"
    assert "Target events: purchase." in result.stdout
    assert "RECALL" not in result.stdout


def test_train_and_evaluate_print_dropped_rows_slices_and_baselines():
    result = train_popular()
    assert "1 rows with an exact duplicate" in result.stderr
    assert "than the others: 'bot'. --nodrop_outliers keeps them." in result.stderr
    assert "Chosen from the data" not in result.stdout
    assert "The simple baseline markov beats this model" in result.stdout
    assert "recent-popular" not in result.stdout

    evaluated = call_successfully("evaluate", "--workdir=run")
    assert re.search(r"^recent-popular +\d", evaluated.stdout, re.MULTILINE)
    assert re.search(r"coverage@10 [\d.]+, novelty@10 [\d.]+, diversity@10 [\d.]+", evaluated.stdout)
    for output in (result.stdout, evaluated.stdout):
        assert "Ties: basket" in output
        assert all(name in output for name in ("RECALL@10", "PRECISION@50", "MAP@50"))
        assert re.findall(r"^test: (\w+) .* (\d+)$", output, re.MULTILINE)[:3] == [
            ("new", "20"),
            ("repeat", "0"),
            ("cold", "0"),
        ]
        assert max(map(len, output.splitlines())) <= 100

    assert "stored settings" not in train_popular().stderr
    recommended = call_successfully("recommend", "--workdir=run", "--data=events.csv")
    assert "dropped 1 rows with an exact duplicate)" in recommended.stderr
    assert '"bot"' in recommended.stdout


def test_train_warns_that_stored_baskets_lack_file_order():
    train_popular()
    result = call_successfully("train", "--refit=run", "--ties=file-order")
    assert "warning: this copy of the data was prepared with --ties=basket" in result.stderr


def test_blend_prints_protocol_slices_and_baseline():
    train_popular()
    call_successfully("train", "--model=markov", "--data=events.csv", "--workdir=markov")
    output = call_successfully("blend", "--runs=run,markov", "--workdir=blend").stdout
    assert all(text in output for text in ("Ties: basket", "test: new", "simple baseline"))
    assert json.loads(pathlib.Path("blend/metrics.json").read_text())["protocol"]["targets"] == 2 * USER_COUNT


def test_format_held_out_metrics_accepts_format_1_run():
    text = format_held_out_metrics(make_single_target_metrics())
    assert "Ties: file-order" in text
    assert re.search(r"^test +0.5000 +0.2500 +0.1250 +1,200$", text, re.MULTILINE)
    assert "baseline" not in text


@pytest.mark.parametrize(
    ("markov_ndcg", "expected"),
    [
        (0.2, "This model beats the best simple baseline, markov: test NDCG@10 0.2500 against 0.2000."),
        (0.25, "This model equals the best simple baseline, markov"),
        (0.3, "The simple baseline markov beats this model: test NDCG@10 0.3000 against 0.2500."),
    ],
)
def test_format_held_out_metrics_selects_baseline_by_selection_metric(markov_ndcg, expected):
    baselines = {"popular": {"hr@10": 0.9, "ndcg@10": 0.1}, "markov": {"hr@10": 0.4, "ndcg@10": markov_ndcg}}
    text = format_held_out_metrics(make_single_target_metrics() | {"baselines": baselines})
    assert expected in text
    assert "popular" not in text
