"""`train --final_refit`, `train --init_from` and `evaluate --data`."""

import json
import pathlib
import shutil
import signal

import pytest
from command_runner import call_command, call_successfully, get_command_error

import nextitem_jax as nx
from nextitem_jax.training.progress import TrainingProgress

pytestmark = [pytest.mark.usefixtures("workspace"), pytest.mark.xdist_group("nightly_commands")]

USER_COUNT = 20
START_TIME = 1700000000
SECONDS_PER_DAY = 86400
TRAIN_FLAGS = ["--data=monday.csv", "--model=atm", "--gin_bindings=Atm.width=8", "--gin_bindings=Atm.squared=True"]
TRAIN_FLAGS += ["--epochs=2", "--final_refit"]


def write_events(path, day_count, start_time=START_TIME):
    """Writes one event per user and day. Item j is always followed by item j + 1."""
    rows = [
        f"u{user},i{(user + day) % 15},{start_time + day * SECONDS_PER_DAY}"
        for user in range(USER_COUNT)
        for day in range(day_count)
    ]
    pathlib.Path(path).write_text("\n".join(["user,item,time", *rows]) + "\n")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """Returns a directory with a refitted run in `monday`, and the result of its train command."""
    directory = tmp_path_factory.mktemp("template")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        write_events("monday.csv", 6)
        write_events("tuesday.csv", 7)
        return directory, call_successfully("train", *TRAIN_FLAGS, "--workdir=monday")


@pytest.fixture
def workspace(template, in_tmp_path):
    directory, _ = template
    shutil.copytree(directory, in_tmp_path, dirs_exist_ok=True)


def get_refit_directory(workdir="monday"):
    (directory,) = pathlib.Path(workdir).glob("refit-*")
    return directory


def recommend_for_history(workdir):
    return call_successfully("recommend", f"--workdir={workdir}", "--history=i1,i2")


def test_train_final_refit_reports_both_trainings(template):
    _, result = template
    _, _, refit_status = result.stderr.partition(f"Refitting on every event into {get_refit_directory()}\n")
    assert refit_status.startswith("Epoch 2: loss")
    assert result.stderr.count("Training into monday\n") == result.stderr.count("Refitting on every event") == 1
    assert "NDCG@10" in result.stdout
    assert result.stdout.endswith("for 2 epochs: recommendations now use the refit.\nSaved in monday\n")


@pytest.mark.parametrize("is_refit_interrupted", [False, True])
def test_train_final_refit_resumes_after_interruption(monkeypatch, is_refit_interrupted):
    add_chunk = TrainingProgress.add_chunk

    def add_chunk_and_signal(progress, *arguments, **options):
        add_chunk(progress, *arguments, **options)
        if pathlib.Path("run/metrics.json").exists() == is_refit_interrupted:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingProgress, "add_chunk", add_chunk_and_signal)
        result = call_command("train", *TRAIN_FLAGS, "--workdir=run")
    assert result.returncode == 128 + signal.SIGTERM
    assert ("NDCG@10" in result.stdout) == is_refit_interrupted
    if is_refit_interrupted:
        assert "warning: the refit is unfinished" in recommend_for_history("run").stderr

    result = call_successfully("train", *TRAIN_FLAGS, "--workdir=run")

    resumed_directory = get_refit_directory("run") if is_refit_interrupted else "run"
    assert f"into {resumed_directory}, from epoch 1\n" in result.stderr
    assert nx.Run.load("run").refit.fingerprint == nx.Run.load("monday").refit.fingerprint


def test_serving_commands_use_refit_and_say_so():
    result = recommend_for_history("monday")
    assert result.stdout == recommend_for_history(get_refit_directory()).stdout
    expected = "Using the refit, which trained on every event for 2 epochs.\n"
    assert result.stderr == expected
    assert expected in call_successfully("explain", "--workdir=monday", "--history=i1,i2").stderr
    assert expected in call_successfully("export", "--workdir=monday", "--output=index").stderr


def test_run_load_finds_refit_in_directory_with_pattern_characters():
    pathlib.Path("monday").rename("run[1]")
    assert nx.Run.load("run[1]").refit is not None


def test_recommend_warns_about_refit_of_earlier_variables():
    get_refit_directory().rename("monday/refit-00000000")
    assert "warning: the refit predates further training" in recommend_for_history("monday").stderr


def test_output_never_overlaps_refit():
    output = get_refit_directory() / "events" / "item_ids.parquet"
    arguments = ["recommend", "--workdir=monday", "--all_users", "--overwrite"]
    assert "overlaps the input" in get_command_error(*arguments, f"--output={output}")
    call_successfully(*arguments, "--output=monday/refit-recommendations.csv")


def test_train_counts_users_that_warm_start_excludes():
    rows = pathlib.Path("tuesday.csv").read_text().splitlines()
    del rows[2]
    pathlib.Path("tuesday.csv").write_text("\n".join(rows))
    result = call_successfully("train", "--init_from=monday", "--data=tuesday.csv", "--epochs=1", "--workdir=run")
    assert "1 users are excluded from validation and 1 from the test, because monday" in result.stdout
    assert nx.Run.load("run").metrics["protocol"]["users"] == USER_COUNT - 1


@pytest.mark.parametrize(
    ("uses_refit", "arguments", "expected"),
    [
        (False, ["--data=shifted.csv"], "a leak cannot be ruled out"),
        (True, ["--data=tuesday.csv"], "has --split=none, which a warm start inherits"),
        (True, ["--data=tuesday.csv", "--split=leave-one-out"], "may have trained on most validation or test targets"),
    ],
)
def test_train_says_why_warm_start_has_no_metrics(uses_refit, arguments, expected):
    write_events("shifted.csv", 7, START_TIME + 3600)
    source = get_refit_directory() if uses_refit else "monday"
    result = call_successfully("train", f"--init_from={source}", *arguments, "--epochs=1", "--final_refit")
    assert expected in " ".join(result.stdout.split())
    assert "no held-out metric.\nTies: basket." in result.stdout
    assert "--final_refit has no effect" in result.stdout


def test_evaluate_scores_refit_on_newer_events():
    result = call_successfully("evaluate", "--workdir=monday", "--data=tuesday.csv", "--json")
    assert "Using the refit" in result.stderr
    evaluated = json.loads(result.stdout)
    expected, protocol = nx.Run.load(get_refit_directory()).test(nx.read_interactions("tuesday.csv"))
    assert (evaluated["test"], evaluated["protocol"]) == (expected.means(), protocol)
    assert (protocol["split"], protocol["users"]) == ("newer", USER_COUNT)
    assert evaluated["baselines"]["markov"]["ndcg@10"] == 1


def test_evaluate_uses_ordinary_test_for_own_data():
    result = call_successfully("evaluate", "--workdir=monday", "--data=monday.csv", "--json")
    assert "monday.csv is the run's own data" in result.stderr
    assert "Scoring the tested model" in result.stderr
    assert json.loads(result.stdout)["test"] == nx.Run.load("monday").metrics["test"]


def test_evaluate_does_not_reuse_until():
    until_flag = f"--until={START_TIME + 6 * SECONDS_PER_DAY}"
    call_successfully("train", "--model=markov", "--data=tuesday.csv", until_flag, "--workdir=run")
    arguments = ["evaluate", "--workdir=run", "--data=tuesday.csv", "--nobaselines"]
    result = call_successfully(*arguments)
    assert f"The run's {until_flag} is not applied" in result.stderr
    assert "on newer events" in result.stdout
    assert "baseline" not in result.stdout
    assert "is the run's own data" in call_successfully(*arguments, until_flag).stderr
