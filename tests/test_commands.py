"""Flags, error messages and resuming, through the commands."""

import json

import pytest
from command_runner import call_successfully, get_command_error
from helpers import ROOT, get_command_output, run_command

import nextitem_jax as nx
from experiments.__main__ import COMMANDS
from experiments.command import load_model_class

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SMALL_MODEL_FLAGS = ["--model=fmc", "--gin_bindings=Fmc.width=8"]


def test_evaluate_reproduces_metrics_of_train_in_new_process(tmp_path):
    (tmp_path / "mine.gin").write_text("Atm.order = 2\nAtm.width = 8\nTraining.epochs = 50\nTraining.seed = 3")
    result = run_command("train", "--model=atm", "--gin_file=mine.gin", "--gin_param=Atm.order=3", "--epochs=2")
    assert result.returncode == 0, result.stderr
    (workdir,) = (tmp_path / "runs").iterdir()
    assert f"runs/{workdir.name}" in result.stdout
    assert "synthetic" in result.stdout
    assert "\r" not in result.stderr
    config = nx.Run.load(workdir).config
    assert (config.model.width, config.model.order, config.training.epochs, config.training.seed) == (8, 3, 2, 3)

    stored = json.loads((workdir / "metrics.json").read_text())
    evaluated = json.loads(get_command_output("evaluate", f"--workdir={workdir}", "--json"))
    assert list(evaluated.pop("list_metrics")) == ["coverage@10", "novelty@10", "diversity@10"]
    assert evaluated == {key: stored[key] for key in ("test", "protocol", "slices", "baselines")}

    result = call_successfully("evaluate", f"--workdir={workdir}", "--json", "--negatives=100", "--k=5")
    sampled = json.loads(result.stdout)
    assert sampled["protocol"]["ranking"] == "sampled"
    assert list(sampled["test"]) == ["hr@5", "ndcg@5", "mrr@5", "recall@5", "precision@5", "map@5"]
    assert list(sampled["baselines"]["popular"]) == list(sampled["test"])


def test_train_error_in_new_process_is_one_line_with_flag_names():
    result = run_command("train", "--model=popular", "--workdir=run", "--max_minutes=-1")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "error: --max_minutes must be positive, got -1.0.\n"


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("train", ["--data=missing.csv"], "missing.csv is missing"),
        ("train", ["--model=mine.py:Mine"], "names no class"),
        ("train", ["--model=atmm"], "did you mean 'atm'"),
        ("train", ["--gin_bindings=Training.epoch=3"], "did you mean 'epochs'"),
        ("train", ["--epoch=3"], "Unknown command line flag"),
        ("train", ["events.csv"], "--data=events.csv"),
        ("train", ["--k=ten"], "--k must be positive integers"),
        ("train", ["--model=popular", f"--workdir={ROOT / 'README.md' / 'run'}"], "check the path"),
        ("evaluate", [], "--workdir is required"),
        ("evaluate", ["--workdir=."], "holds no run"),
        ("recommend", ["--workdir=."], "whom to recommend to"),
        ("recommend", ["--items=titles.csv"], "Unknown command line flag"),
        ("tune", ["--model=atm", "--search=Atm.order = 'a' to 'b'"], "Cannot read --search"),
    ],
)
def test_command_error_is_one_line_and_writes_nothing(tmp_path, name, arguments, expected):
    assert expected in get_command_error(name, *arguments)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("train", "set `Columns.time` or `Columns.time_format`", "set --time_column or --time_format"),
        ("train", "`Splitting.method='time'`", "--split=time"),
        ("train", "`Filters.event_types=('cart', 'buy')`", "--event_types=cart,buy"),
        ("train", "`Filters.k_core=False`", "--nok_core"),
        ("train", "`Controls.max_minutes`, `init_from`, `workdir`", "--max_minutes, --init_from, --workdir"),
        ("train", "`validation` needs `test`", "--validation_data needs --test_data"),
        ("train", "`Evaluation.cutoffs`", "--k"),
        ("train", "`Optimizer.learning_rate=0.1`", "Optimizer.learning_rate=0.1"),
        ("train", "`event_features` and `verbosity`", "`event_features` and `verbosity`"),
        ("evaluate", "`own_classes=Decay`", "--model=FILE.py:Decay"),
        ("evaluate", "`Training.epochs`", "Training.epochs"),
        ("compare", "`own_classes=Decay`", "--models=FILE.py:Decay"),
        ("blend", "`runs`", "--runs"),
        ("export", "`without_boosts=True`", "--without_boosts"),
    ],
)
def test_command_replaces_parameters_in_library_error_with_its_flags(monkeypatch, name, message, expected):
    def raise_error(*_):
        raise nx.UserError(message)

    monkeypatch.setattr("jax.config.update", raise_error)  # the first call that every command makes
    assert get_command_error(name) == f"error: {expected}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_only_own_flags(name):
    text = call_successfully(name, "--help").stdout
    assert f"experiments.{name}:" in text
    assert "--verbosity" not in text


def test_load_model_class_distinguishes_files_with_same_name(tmp_path):
    for width in (8, 16):
        (tmp_path / str(width)).mkdir()
        source = f"import nextitem_jax as nx\nclass Mine(nx.Fmc):\n    width: int = {width}\n"
        (tmp_path / str(width) / "mine.py").write_text(source)
    assert [load_model_class(f"{width}/mine.py:Mine")().width for width in (8, 16)] == [8, 16]


def test_train_resumes_with_stored_model_settings_and_data(tmp_path):
    rows = [f"u{user},i{(user + step) % 9},{1700000000 + step}" for user in range(20) for step in range(5)]
    (tmp_path / "events.csv").write_text("\n".join(["user,item,time", *rows]))
    call_successfully("train", *SMALL_MODEL_FLAGS, "--data=events.csv", "--seed=3", "--epochs=1", "--workdir=run")

    result = call_successfully("train", "--workdir=run", "--epochs=2")

    assert "Keeping the run's stored settings: Fmc.width = 8, Training.seed = 3.\n" in result.stderr
    assert result.stdout.startswith("fmc with bpr on events.csv\n")
    run = nx.Run.load("run")
    assert (run.config.model.width, run.config.training.seed, len(run.metrics["losses"])) == (8, 3, 2)
    assert "training.seed is 3, not 0" in get_command_error("train", "--workdir=run", "--seed=0")
    assert "its model is fmc, not markov" in get_command_error("train", "--workdir=run", "--model=markov")
