"""A resumed run keeps its stored value for each setting that the caller did not give."""

import json
import shutil

import pytest
from helpers import assert_trees_equal, make_random_sequences, read_directory_contents, train

import nextitem_jax as nx
from nextitem_jax import storage_format
from nextitem_jax.runs.description import describe_run, select_default_workdir

pytestmark = pytest.mark.xdist_group("runs")  # test_runs.py compiles the same programs

DATA = nx.Interactions.from_sequences(make_random_sequences())


def make_config(epochs, **changes):
    """Returns a config that leaves all but four settings at their defaults."""
    schedule = {"epochs": epochs, "validate_every": 1, "batch_size": 100}
    return nx.Config.for_model("transrec", model={"width": 16}, training=schedule).change(**changes)


def delete_stored_setting(workdir, section, setting):
    path = workdir / "run.json"
    description = json.loads(path.read_text())
    del description["config"][section][setting]
    path.write_text(json.dumps(description))


def change_default_seed(monkeypatch, seed):
    monkeypatch.setattr("nextitem_jax.config.Training", lambda: nx.Training(seed=seed))
    assert make_config(epochs=2).training.seed == seed


def assert_resumes_to(expected_run, config, workdir):
    epochs = []
    run = train(
        DATA, config, workdir, controls=nx.Controls(observe=lambda progress: epochs.append(progress.epoch_count))
    )
    assert epochs == [1, 2]
    assert run.config == nx.Run.load(workdir).config == expected_run.config
    assert run.metrics["losses"] == expected_run.metrics["losses"]
    assert_trees_equal(run.variables, expected_run.variables)


@pytest.fixture(scope="module")
def uninterrupted_run():
    return train(DATA, make_config(epochs=2))


@pytest.fixture(scope="module")
def original_workdir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("one-epoch")
    train(DATA, make_config(epochs=1), directory)
    return directory


@pytest.fixture
def workdir(original_workdir, tmp_path):
    """The directory of a run of one epoch."""
    return shutil.copytree(original_workdir, tmp_path / "run")


def test_resume_keeps_stored_values_of_omitted_settings(uninterrupted_run, workdir):
    assert_resumes_to(uninterrupted_run, nx.Config.for_model("transrec", training={"epochs": 2}), workdir)


def test_resume_ignores_changed_default(uninterrupted_run, workdir, monkeypatch):
    change_default_seed(monkeypatch, 5)
    assert_resumes_to(uninterrupted_run, make_config(epochs=2), workdir)


def test_resume_ignores_changed_recipe(uninterrupted_run, workdir, monkeypatch):
    recipe = {"loss": {"name": "bce"}, "optimizer": {"name": "sgd", "options": {"momentum": 0.9}}}
    monkeypatch.setattr(nx.TransRec, "recipe", recipe)
    config = make_config(epochs=2)
    assert config.optimizer.name == "sgd"
    assert_resumes_to(uninterrupted_run, config, workdir)


def test_resume_ignores_changed_data_dependent_default(tmp_path, monkeypatch):
    def set_data_dependent_default(negatives):
        monkeypatch.setattr(nx.TransRec, "settings_for", lambda *_, **__: {"loss": {"negatives": negatives}})

    set_data_dependent_default(1)
    expected_run = train(DATA, make_config(epochs=2))
    train(DATA, make_config(epochs=1), tmp_path)
    set_data_dependent_default(3)
    assert expected_run.config.loss.negatives == 1
    assert_resumes_to(expected_run, make_config(epochs=2), tmp_path)


def test_resume_ignores_new_data_dependent_default_of_setting_stored_as_none(uninterrupted_run, workdir, monkeypatch):
    monkeypatch.setattr(nx.TransRec, "settings_for", lambda *_, **__: {"loss": {"negatives": 3}})
    assert_resumes_to(uninterrupted_run, make_config(epochs=2), workdir)


def test_resume_uses_default_for_setting_missing_from_description(uninterrupted_run, workdir):
    delete_stored_setting(workdir, "training", "seed")
    assert_resumes_to(uninterrupted_run, make_config(epochs=2), workdir)


def test_resume_uses_version_1_value_of_added_setting(uninterrupted_run, workdir, monkeypatch):
    delete_stored_setting(workdir, "training", "seed")
    monkeypatch.setitem(storage_format.ADDED_SETTINGS, ("training", "seed"), 0)
    change_default_seed(monkeypatch, 5)
    assert_resumes_to(uninterrupted_run, make_config(epochs=2), workdir)


@pytest.mark.parametrize(
    ("owner", "section", "setting", "other_value"),
    [("training", "training", "seed", 5), ("transrec", "model", "width", 8)],
)
def test_added_setting_keeps_default_workdir_while_it_has_version_1_value(
    tmp_path, monkeypatch, owner, section, setting, other_value
):
    config = make_config(epochs=2, splitting={"ties": "file-order"})
    version_1_description = describe_run(DATA, config, None)
    version_1_value = version_1_description.config[section].pop(setting)
    version_1_hash = storage_format.hash_run_identity(version_1_description)
    monkeypatch.setitem(storage_format.ADDED_SETTINGS, (owner, setting), version_1_value)
    workdir, _ = select_default_workdir(DATA, config, parent=tmp_path)
    other_workdir, _ = select_default_workdir(DATA, config.change(**{section: {setting: other_value}}), parent=tmp_path)
    assert workdir == f"{tmp_path}/transrec-{version_1_hash}"
    assert other_workdir != workdir


@pytest.mark.parametrize(
    ("config", "difference"),
    [
        (
            nx.Config.for_model("transrec", training={"batch_size": nx.Training.batch_size}),
            "training.batch_size is 100,",
        ),
        (nx.Config.for_model("transrec", model={"width": nx.TransRec.width}), "model.width is 16,"),
        (nx.Config.for_model(nx.TransRec()), "model.width is 16,"),
    ],
)
def test_resume_rejects_explicit_conflicting_value_that_equals_default(workdir, config, difference):
    contents = read_directory_contents(workdir)
    with pytest.raises(nx.UserError, match=rf"holds another run \(its {difference}"):
        train(DATA, config, workdir)
    assert read_directory_contents(workdir) == contents
