"""Tuning: the search, the budgets, and resuming a study."""

import dataclasses
import pathlib

import pytest
from helpers import ROOT, make_quick_config, make_random_sequences, record_compilations, train
from optuna import distributions

import nextitem_jax as nx
from nextitem_jax import storage_format
from nextitem_jax.studies.search_space import make_default_space, make_distributions
from nextitem_jax.studies.study_storage import encode_identity
from nextitem_jax.studies.tuning import SearchRange, tune

pytestmark = pytest.mark.usefixtures("in_tmp_path")

DATA = nx.Interactions.from_sequences(make_random_sequences())
OPTIMIZER_SPACE = {"optimizer.learning_rate": SearchRange(1e-3, 1e-1), "optimizer.penalty": [0.0, 0.05]}

# Release 0.1.0 wrote this journal of three trials, for the data, the config and the space below.
V1_JOURNAL = (ROOT / "tests" / "fixtures" / "study-v1.jsonl").read_bytes()
V1_DATA = nx.Interactions.from_sequences(
    [[(user * 3 + step * (1 + user % 2)) % 17 for step in range(6)] for user in range(20)]
)
V1_CONFIG = nx.Config.for_model("markov")
V1_SPACE = {"model.decay": SearchRange(0.3, 0.9), "model.damping": (0.0, 0.5), "model.order": [1, 2, 3]}


def resume_study(journal, workdir="study", trials=3, **options):
    """Writes `journal` into `workdir`, and tunes there with the settings of `V1_JOURNAL`."""
    directory = pathlib.Path(workdir)
    directory.mkdir(exist_ok=True)
    (directory / "trials.jsonl").write_bytes(journal)
    return tune(V1_DATA, V1_CONFIG, directory, space=V1_SPACE, trials=trials, **options)


def test_tune_starts_from_config_and_resumes_without_recompiling():
    config = make_quick_config()
    first = tune(DATA, config, "study", space=OPTIMIZER_SPACE, trials=1)
    assert first.config == config.change(splitting={"ties": "basket"})

    lines = []
    with record_compilations() as compiled_names:
        resumed = tune(DATA, config, "study", space=OPTIMIZER_SPACE, trials=4, report=lines.append)
    assert compiled_names == []
    assert len(lines) == 3
    assert sum(resumed.trials.values()) == 4
    assert resumed.score >= first.score
    assert resumed.score == pytest.approx(train(DATA, resumed.config).metrics["validation"]["ndcg@50"], abs=1e-3)


def test_tune_ignores_test_events():
    catalog_sequences = [[item] for item in range(40)]  # they keep the vocabulary fixed
    sequences = make_random_sequences()
    changed_sequences = [[*items[:-1], (items[-1] + 7) % 40] for items in sequences]
    first, second = (
        tune(nx.read_interactions(variant + catalog_sequences), make_quick_config(), space=OPTIMIZER_SPACE, trials=3)
        for variant in (sequences, changed_sequences)
    )
    assert first == second


def test_tune_prunes_trials():
    result = tune(DATA, make_quick_config(training={"epochs": 8}), space=OPTIMIZER_SPACE, trials=15)
    assert result.trials["pruned"] > 0


def test_tune_stops_at_time_budget():
    result = tune(DATA, make_quick_config(training={"epochs": 8}), space=OPTIMIZER_SPACE, minutes=1e-6)
    assert sum(result.trials.values()) == 1


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({}, "search space of this model is empty"),
        ({"evaluation.negatives": [1]}, "cannot be tuned"),
        ({"training.seed": [1]}, "cannot be tuned"),
        ({"model.widht": [1]}, "'width'"),
        ({"model.width": []}, "choices for model.width"),
        ({"model.width": SearchRange(8, 4)}, "got 8 to 4"),
    ],
)
def test_tune_rejects_invalid_search_space(space, message):
    with pytest.raises(nx.UserError, match=message):
        tune(DATA, make_quick_config(), space=space)


@pytest.mark.parametrize("name", nx.MODELS)
def test_default_space_is_empty_only_for_counting_baselines(name):
    assert bool(make_default_space(make_quick_config(name))) == (
        name not in ("popular", "recent-popular", "user-frequency")
    )


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (SearchRange(2, 8), distributions.IntDistribution(2, 8)),
        (SearchRange(2, 20), distributions.IntDistribution(2, 20, log=True)),
        (SearchRange(0, 0.5), distributions.FloatDistribution(0, 0.5)),
        (SearchRange(1e-4, 0.1), distributions.FloatDistribution(1e-4, 0.1, log=True)),
        ([None, ("cnn",)], distributions.CategoricalDistribution(["None", "('cnn',)"])),
    ],
)
def test_make_distributions_selects_type_and_scale(domain, expected):
    assert make_distributions({"model.setting": domain}) == {"model.setting": expected}


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"data": DATA}, "data"),
        ({"config": V1_CONFIG.change(training={"epochs": 3})}, "settings"),
        ({"config": V1_CONFIG.change(splitting={"ties": "basket"})}, "settings"),
        ({"space": V1_SPACE | {"model.decay": SearchRange(0.3, 0.8)}}, "space"),
    ],
)
def test_tune_rejects_directory_of_another_study(changes, key):
    resume_study(V1_JOURNAL)
    arguments = {"data": V1_DATA, "config": V1_CONFIG, "space": V1_SPACE} | changes
    with pytest.raises(nx.UserError, match=f"another study, with different {key}:"):
        tune(workdir="study", **arguments)


def test_tune_resumes_v1_study_as_its_release_would():
    lines = []
    result = resume_study(V1_JOURNAL, trials=6, report=lines.append)
    assert result.trials == {"complete": 6, "pruned": 0, "fail": 0}
    assert lines == [
        "Trial 3 (model.decay 0.63, model.damping 0, model.order 3): validation ndcg@50 0.8543",
        "Trial 4 (model.decay 0.375, model.damping 0, model.order 3): validation ndcg@50 0.8393",
        "Trial 5 (model.decay 0.843, model.damping 0.5, model.order 2): validation ndcg@50 0.8577",
    ]


@pytest.mark.parametrize("ties", [None, "file-order"])
def test_tune_keeps_file_order_for_v1_study(tmp_path, ties):
    (tmp_path / "trials.jsonl").write_bytes(V1_JOURNAL)
    result = tune(V1_DATA, V1_CONFIG.change(splitting={"ties": ties}), tmp_path, space=V1_SPACE, trials=3)
    assert result.config.splitting.ties == "file-order"


def test_tune_drops_exact_duplicates():
    events = [
        (user, item, time) for user, items in enumerate(make_random_sequences()) for time, item in enumerate(items)
    ]
    clean_data, doubled_data = (nx.Interactions.from_events(*zip(*rows, strict=True)) for rows in (events, events * 2))
    expected = tune(clean_data, V1_CONFIG, "study", space=V1_SPACE, trials=1)
    assert tune(doubled_data, V1_CONFIG, "study", space=V1_SPACE, trials=1) == expected


def test_study_identity_ignores_python_class_names():
    @dataclasses.dataclass(frozen=True)
    class RenamedRange(SearchRange):
        pass

    renamed_space = V1_SPACE | {"model.decay": RenamedRange(0.3, 0.9)}
    assert encode_identity(V1_DATA, V1_CONFIG, renamed_space) == encode_identity(V1_DATA, V1_CONFIG, V1_SPACE)


def test_tune_resumes_study_that_predates_a_setting(monkeypatch):
    journal = V1_JOURNAL.replace(b'"carry_over":0.5,', b"")
    assert journal != V1_JOURNAL
    monkeypatch.setitem(storage_format.ADDED_SETTINGS, ("training", "carry_over"), 0.5)
    assert resume_study(journal).trials["complete"] == 3


@pytest.mark.parametrize("written_fraction", [0, 0.02, 0.5])
def test_tune_completes_after_journal_ends_at_any_record(written_fraction):
    """A kill ends the journal between two records, and a full disk inside one. Either can leave a trial running."""
    records = V1_JOURNAL.splitlines(keepends=True)
    for index, record in enumerate(records):
        journal = b"".join(records[:index]) + record[: int(written_fraction * len(record))]
        result = resume_study(journal, f"study-{index}")
        assert result.trials == {"complete": 3, "pruned": 0, "fail": 0}
        assert tune(V1_DATA, V1_CONFIG, f"study-{index}", space=V1_SPACE, trials=3) == result


def test_tune_repeats_first_trial_if_it_was_interrupted(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("nextitem_jax.training.job.ClosedFormJob.fit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            resume_study(b"")
    assert tune(V1_DATA, V1_CONFIG, "study", space=V1_SPACE, trials=1).config.model.decay == V1_CONFIG.model.decay


def test_tune_recovers_when_another_worker_leaves_incomplete_record():
    def append_incomplete_record(line):
        with open("study/trials.jsonl", "ab") as file:
            file.write(b'{"op_code":4,"wor')

    assert resume_study(V1_JOURNAL, trials=5, report=append_incomplete_record).trials["complete"] == 5


def test_tune_repairs_journal_with_record_appended_to_incomplete_one():
    create_study_record = V1_JOURNAL.splitlines(keepends=True)[0]
    journal = V1_JOURNAL + b'{"op_code":4,"wor' + create_study_record * 2
    assert resume_study(journal, trials=4).trials["complete"] == 4


def test_tune_ignores_stale_lock_files(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / ".trials.lock").touch()
    optuna_lock = tmp_path / "study" / "trials.jsonl.lock"
    optuna_lock.symlink_to(tmp_path / "study" / "trials.jsonl")
    assert resume_study(V1_JOURNAL, trials=4).trials["complete"] == 4
    assert optuna_lock.is_symlink()  # Optuna's own lock would have waited for 30 seconds, and then removed it


def test_tune_rejects_corrupt_journal():
    records = V1_JOURNAL.splitlines(keepends=True)
    records[5] = b"\xff\x00\n"
    with pytest.raises(nx.UserError, match=r"trials\.jsonl is corrupt"):
        resume_study(b"".join(records))


@pytest.mark.parametrize("file_name", ["trials.jsonl", "best.gin"])
def test_tune_preserves_user_file(tmp_path, file_name):
    (tmp_path / file_name).write_text("Markov.order = 3")
    with pytest.raises(nx.UserError, match=f"{file_name} is not"):
        tune(V1_DATA, V1_CONFIG, tmp_path, space=V1_SPACE, trials=1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {file_name: "Markov.order = 3"}
