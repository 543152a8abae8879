"""The commands `tune`, `compare` and `reproduce`, each in its own process."""

import dataclasses
import re
import signal
import subprocess
import time

import pytest
from helpers import (
    get_command_output,
    make_command_environment,
    make_command_line,
    make_quick_config,
    make_random_sequences,
    run_command,
)

import nextitem_jax as nx
from experiments.gin_files import apply_gin, format_gin, read_model_name

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TIMEOUT_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class StudyCommand:
    """A short study, with a pattern for a file that it writes early, and one for the output of the complete study."""

    arguments: tuple[str, ...]
    early_file_pattern: str
    output_pattern: str


STUDY_FLAGS = ("--data=events", "--workdir=study")
STUDY_COMMANDS = {
    "tune": StudyCommand(
        ("tune", "--model=markov", "--trials=8", *STUDY_FLAGS), "trials.jsonl", "Trials: 8 complete, 0 pruned, 0 fail"
    ),
    "compare": StudyCommand(
        ("compare", "--models=fmc", "--epochs=2", "--seeds=2", *STUDY_FLAGS), "runs/*/run.json", r"\nfmc +2 +0\.\d+ ±"
    ),
    "reproduce": StudyCommand(
        ("reproduce", "hybrids", "--quick", "--models=fmc", "--parts=methods", *STUDY_FLAGS),
        "runs/*/run.json",
        r"(?s)by full ranking.*\nfmc +1 +0\.\d+ ±",
    ),
}


@pytest.fixture(params=STUDY_COMMANDS)
def study_command(request, tmp_path):
    nx.save_interactions(nx.Interactions.from_sequences(make_random_sequences(items=200)), tmp_path / "events")
    return STUDY_COMMANDS[request.param]


def assert_study_completes(study_command):
    output = get_command_output(*study_command.arguments)
    assert re.search(study_command.output_pattern, output)
    assert "failed" not in output


def wait_for_file(directory, pattern):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(directory.glob(pattern)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("name", nx.MODELS)
def test_config_round_trips_through_gin(tmp_path, name):
    config = make_quick_config(name)
    (tmp_path / "best.gin").write_text(format_gin(config, name))
    assert apply_gin(nx.Config.for_model(read_model_name("best.gin")), ["best.gin"], []) == config


def test_compare_command_accepts_tuned_gin_file_and_finished_runs(tmp_path):
    search_flag = "--search=Optimizer.penalty = 1e-3 to 0.1"
    get_command_output("tune", "--model=fmc", "--epochs=2", "--trials=2", search_flag, "--workdir=tuned")
    models_output = get_command_output("compare", "--models=tuned/best.gin", "--seeds=2", "--workdir=trained")
    run_paths = ",".join(map(str, (tmp_path / "trained" / "runs").glob("fmc-*")))
    runs_output = get_command_output("compare", f"--runs={run_paths},{run_paths}", "--workdir=loaded")
    (expected_cell,) = re.findall(r"tuned/best.gin +2 +(\S+ ± \S+)", models_output)
    assert re.findall(r"fmc +2 +(\S+ ± \S+)", runs_output) == [expected_cell]
    assert "markov" in runs_output


def test_compare_command_applies_ties_of_shipped_gin_file_to_all_rows():
    output = get_command_output("compare", "--models=atm.gin,atm", "--epochs=1", "--seeds=1", "--nobaselines")
    assert "Ties: file-order" in output
    assert re.findall(r"(?m)^(\S+) +1 +0\.\d+ ±", output) == ["atm.gin", "atm"]


def test_tune_command_resumes_default_study_under_file_order():
    get_command_output("tune", "--model=markov", "--trials=2", "--ties=file-order")
    output = get_command_output("tune", "--model=markov", "--trials=1")
    assert "2 complete, 0 pruned, 0 fail. Ties: file-order." in output


@pytest.mark.parametrize(
    ("paper", "flags", "row_names", "published_cell"),
    [
        ("atm", ["--models=atm", "--parts=methods,attention"], ["atm", "markov", "mean of 100"], "0.0965 / 0.0320"),
        ("hybrids", ["--models=fmc", "--parts=methods"], ["fmc", "popular"], "0.3770 / 0.2470"),
        pytest.param("atm", [], ["neumf", "marank", "PAT", "L = 5"], "0.0965 / 0.0320", marks=pytest.mark.slow),
        pytest.param(
            "hybrids", [], ["bilstm-attention-lstm", "three blocks"], "0.4980 / 0.3340", marks=pytest.mark.slow
        ),
    ],
)
def test_reproduce_command_prints_published_metrics(paper, flags, row_names, published_cell):
    output = get_command_output("reproduce", paper, "--quick", *flags)
    assert [name for name in row_names if f"\n{name} " not in output] == []
    assert published_cell in output
    assert "This data differs" in output
    assert "Ties: file-order" in output
    assert "user-frequency" not in output
    assert "failed" not in output


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_study_command_completes_when_repeated_after_signal(study_command, tmp_path, signal_number):
    command_line = make_command_line(*study_command.arguments)
    with subprocess.Popen(command_line, env=make_command_environment(), stderr=subprocess.DEVNULL) as process:
        try:
            wait_for_file(tmp_path / "study", study_command.early_file_pattern)
        finally:
            process.send_signal(signal_number)
    assert process.returncode != 0
    assert_study_completes(study_command)


def test_study_command_completes_when_repeated_after_failed_writes(study_command):
    # A limit on the size of files makes writes fail partway, as a full disk does. Caches are kept out of its reach.
    command_line = make_command_line(*study_command.arguments, "--nocompilation_cache")
    result = subprocess.run(
        ["bash", "-c", 'ulimit -f 3 && exec "$@"', "bash", *command_line],
        env=make_command_environment() | {"PYTHONDONTWRITEBYTECODE": "1", "MPLCONFIGDIR": "matplotlib"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert re.search(r"(?m)^error: .*check .*the free space", result.stderr)
    assert result.stdout == ""
    assert_study_completes(study_command)


def test_tune_command_replaces_its_own_gin_file_only(tmp_path):
    arguments = ("tune", "--model=markov", "--workdir=.")
    get_command_output(*arguments, "--trials=1")
    get_command_output(*arguments, "--trials=2")
    assert "2 complete" in (tmp_path / "best.gin").read_text()

    (tmp_path / "best.gin").write_text("Markov.order = 3")
    assert "best.gin is not a report" in run_command(*arguments, "--trials=3").stderr
    assert (tmp_path / "best.gin").read_text() == "Markov.order = 3"
