"""Runs and event stores of format version 1, and the upgrade functions. fixtures/README.md describes the inputs."""

import copy
import dataclasses
import json
import shutil
import tarfile

import jax
import pandas as pd
import pytest
from helpers import PUBLIC_DATA, ROOT, get_item_sequences, read_directory_contents, train

import nextitem_jax as nx
from nextitem_jax import storage_format
from nextitem_jax.models.variables import get_checkpoint_shapes
from nextitem_jax.runs.description import read_description, select_default_workdir
from nextitem_jax.storage_format import ADDED_SETTINGS, FORMAT_VERSION

pytestmark = pytest.mark.xdist_group("storage_format")

FINISHED_RUN_NAMES = ["atm", "auto", "markov", "blend", "warm-start"]
REFERENCE_ARCHIVE = PUBLIC_DATA.parent / "runs-v1.tar.gz"
requires_reference_runs = pytest.mark.skipif(
    not REFERENCE_ARCHIVE.exists(), reason="the larger version 1 reference runs are not available"
)


def extract_archive(path, directory):
    with tarfile.open(path) as archive:
        archive.extractall(directory, filter="data")
    return directory


def read_json(path):
    return json.loads(path.read_text())


def select_version_1_metrics(metrics):
    return {name: value for name, value in metrics.items() if name.startswith(("hr@", "ndcg@", "mrr@"))}


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    return extract_archive(ROOT / "tests" / "fixtures" / "format-v1.tar.xz", tmp_path_factory.mktemp("format-v1"))


@pytest.fixture(scope="module")
def expected(fixtures):
    return read_json(fixtures / "expected.json")


@pytest.fixture(scope="module")
def data(fixtures):
    return nx.read_interactions(fixtures / "events.csv")


@pytest.fixture(scope="module")
def reference_runs(tmp_path_factory):
    return extract_archive(REFERENCE_ARCHIVE, tmp_path_factory.mktemp("reference")) / "runs-v1"


@pytest.mark.parametrize("name", FINISHED_RUN_NAMES)
def test_version_1_run_gives_its_recommendations(fixtures, expected, name):
    recommender = nx.Recommender.load(fixtures / name)
    results = [recommender.recommend(user=user, k=5) for user in ("u0", "u7", "u31")]
    results.append(recommender.recommend(["i3", "i17"], k=5))
    for result, expected_result in zip(results, expected["recommendations"][name], strict=True):
        assert result.items == expected_result["items"]
        assert result.scores == pytest.approx(expected_result["scores"], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", FINISHED_RUN_NAMES)
def test_version_1_run_gives_its_metrics_and_fingerprint_without_being_modified(fixtures, expected, name):
    contents = read_directory_contents(fixtures / name)
    run = nx.Run.load(fixtures / name)
    result, protocol = run.test(devices=jax.devices()[:1])
    assert run.metrics["test"] == expected["test_metrics"][name]
    assert select_version_1_metrics(result.means()) == pytest.approx(expected["test_metrics"][name])
    assert run.config.splitting.ties == protocol["timestamp_ties"] == "file-order"
    assert protocol == run.metrics["protocol"]
    assert run.fingerprint == expected["run_fingerprints"][name]
    assert (run.warm_start_lengths is not None) == (name == "warm-start")
    assert read_directory_contents(fixtures / name) == contents


@pytest.mark.parametrize(
    ("name", "model_name", "schedule", "start_epoch"),
    [("unfinished", "attention-cnn", {}, 3), ("auto", "auto", {"epochs": 4}, 2)],
)
def test_version_1_run_resumes_with_its_stored_settings(
    fixtures, expected, data, tmp_path, name, model_name, schedule, start_epoch
):
    workdir = shutil.copytree(fixtures / name, tmp_path / name)
    epochs = []
    controls = nx.Controls(observe=lambda progress: epochs.append(progress.fractional_epoch))
    run = train(data, nx.Config.for_model(model_name, training=schedule), workdir, controls=controls)
    assert epochs[0] == start_epoch
    assert run.metrics["losses"] == pytest.approx(expected["resumed_losses"][name], rel=1e-4)
    assert nx.Run.load(workdir).fingerprint == run.fingerprint


def test_version_1_blend_is_recognized_from_its_members(fixtures, tmp_path):
    workdir = shutil.copytree(fixtures / "blend", tmp_path / "blend")
    contents = read_directory_contents(workdir)
    members = [nx.Run.load(fixtures / name) for name in ("atm", "markov")]
    expected_metrics = read_json(workdir / "metrics.json")
    expected_metrics["protocol"] |= {"timestamp_ties": "file-order", "targets": expected_metrics["protocol"]["users"]}
    assert nx.blend(members, workdir, devices=jax.devices()[:1]).metrics == expected_metrics
    assert read_directory_contents(workdir) == contents


def test_version_1_store_keeps_its_predefined_split(fixtures, data):
    stored = nx.read_interactions(fixtures / "presplit-store")
    split = nx.leave_one_out(stored)
    assert get_item_sequences(stored) == get_item_sequences(data)
    assert split.metadata["split"] == "ready-made"
    assert split.train.lengths.tolist() == (data.histories.lengths - 2).tolist()
    assert split.test.lengths.tolist() == (data.histories.lengths - 1).tolist()


def test_data_fingerprint_is_unchanged(expected, data):
    assert data.fingerprint == expected["data_fingerprint"]


@pytest.mark.usefixtures("in_tmp_path")
def test_default_workdir_names_are_unchanged_under_file_order(expected, data):
    for name, expected_workdir in expected["default_workdirs"].items():
        workdir, _ = select_default_workdir(data, nx.Config.for_model(name, splitting={"ties": "file-order"}))
        basket_workdir, _ = select_default_workdir(data, nx.Config.for_model(name))
        assert workdir == expected_workdir
        assert basket_workdir != expected_workdir


def test_every_setting_is_in_version_1_or_in_added_settings(expected):
    def get_setting_keys(config):
        sections = {section: settings for section, settings in config.items() if section != "name"}
        sections[config["name"]] = sections.pop("model")
        return {(section, setting) for section, settings in sections.items() for setting in settings}

    for name, version_1_config in expected["settings"].items():
        current_keys = get_setting_keys(nx.Config.for_model(name).to_dict())
        assert current_keys - ADDED_SETTINGS.keys() == get_setting_keys(version_1_config), name


def test_variable_paths_and_shapes_are_unchanged(expected):
    for name, expected_shapes in expected["variable_shapes"].items():
        model = nx.Auto(untied=True, prior=0.1, repeats=True) if name == "auto" else nx.MODELS[name]()
        variables = get_checkpoint_shapes(model.sized(num_items=7, num_users=5))
        shapes = {
            jax.tree_util.keystr(path, simple=True, separator=":"): list(leaf.shape)
            for path, leaf in jax.tree.leaves_with_path(variables)
        }
        assert shapes == expected_shapes, name


def test_upgrade_run_description_fills_added_settings_of_sections_and_blend_members(fixtures, monkeypatch):
    added_settings = {("training", "warmup"): 0, ("atm", "gated"): False, ("loss", "margin"): 1.0}
    monkeypatch.setattr(storage_format, "ADDED_SETTINGS", added_settings)
    stored = read_json(fixtures / "blend" / "run.json")
    original = copy.deepcopy(stored)
    expected_description = copy.deepcopy(stored) | {"format_version": FORMAT_VERSION}
    expected_description["data"]["feature_fingerprint"] = None
    expected_description["config"]["training"]["warmup"] = 0
    atm_member, _ = expected_description["config"]["model"]["members"]
    atm_member["model"]["gated"] = False
    assert storage_format.upgrade_run_description(stored) == expected_description
    assert stored == original


def test_upgrade_run_description_keeps_stored_value_of_added_setting(fixtures, monkeypatch):
    monkeypatch.setitem(ADDED_SETTINGS, ("training", "seed"), 0)
    upgraded = storage_format.upgrade_run_description(read_json(fixtures / "unfinished" / "run.json"))
    assert upgraded["config"]["training"]["seed"] == 7


def test_hash_run_identity_ignores_added_setting_of_blend_member(fixtures, monkeypatch):
    version_1_config = read_json(fixtures / "blend" / "run.json")["config"]
    version_1_description = dataclasses.replace(read_description(fixtures / "blend"), config=version_1_config)
    version_1_hash = storage_format.hash_run_identity(version_1_description)
    monkeypatch.setitem(ADDED_SETTINGS, ("atm", "gated"), False)
    assert storage_format.hash_run_identity(read_description(fixtures / "blend")) == version_1_hash


@pytest.mark.parametrize(("source", "is_positional"), [("lists in memory", True), ("events.csv", False)])
def test_upgrade_store_manifest_adds_version_2_keys(fixtures, source, is_positional):
    stored = read_json(fixtures / "presplit-store" / "store.json") | {"source": source}
    added = {"format_version": FORMAT_VERSION, "positional_user_ids": is_positional, "event_type_names": []}
    added |= dict.fromkeys(["columns", "filters", "feature_fingerprint", "ties"])
    assert storage_format.upgrade_store_manifest(stored, "store.json") == stored | added


def test_upgrade_store_manifest_keeps_current_version():
    manifest = {"format_version": FORMAT_VERSION, "source": "lists in memory", "positional_user_ids": False}
    assert storage_format.upgrade_store_manifest(manifest, "store.json") == manifest


def test_progress_keys_cover_every_field():
    assert storage_format.PROGRESS_KEYS.keys() == {field.name for field in dataclasses.fields(nx.TrainingProgress)}


@pytest.mark.parametrize("file_name", ["run.json", "events/store.json"])
@pytest.mark.parametrize(("version", "message"), [(FORMAT_VERSION + 1, "newer release"), (None, "no format_version")])
def test_run_load_rejects_unknown_format_version(fixtures, tmp_path, file_name, version, message):
    workdir = shutil.copytree(fixtures / "markov", tmp_path / "markov")
    path = workdir / file_name
    path.write_text(json.dumps(read_json(path) | {"format_version": version}))
    with pytest.raises(nx.UserError, match=f"{file_name} .*{message}"):
        nx.Run.load(workdir)


@requires_reference_runs
@pytest.mark.parametrize("name", ["atm", "attention-lstm", "auto", "blend", "markov", "refit"])
def test_reference_run_gives_its_recommendations(reference_runs, name):
    expected_rows = pd.read_csv(reference_runs / "expected" / f"{name}.csv", dtype={"item": str})
    batches = nx.Recommender.load(reference_runs / name).recommend_many(k=5)
    rows = pd.concat([batch.table.to_pandas() for batch in batches], ignore_index=True)
    pd.testing.assert_frame_equal(rows, expected_rows, check_dtype=False, rtol=1e-4, atol=1e-5)


@requires_reference_runs
def test_reference_run_resumes_to_its_expected_metrics(reference_runs, tmp_path):
    workdir = shutil.copytree(reference_runs / "atm", tmp_path / "atm")
    data = nx.read_interactions(reference_runs / "events.csv")
    metrics = train(data, nx.Config.for_model("atm", training={"epochs": 15}), workdir).metrics
    expected_metrics = read_json(reference_runs / "expected" / "atm-15-epochs.json")
    expected_metrics["protocol"] |= {"timestamp_ties": "file-order", "targets": expected_metrics["protocol"]["users"]}
    assert metrics.keys() == expected_metrics.keys() | {"slices"}
    assert metrics["losses"] == pytest.approx(expected_metrics["losses"], rel=1e-5)
    for key in ("test", "validation"):
        assert select_version_1_metrics(metrics[key]) == pytest.approx(expected_metrics[key], rel=1e-5), key
    for key in ("protocol", "best_epoch", "stopped_by"):
        assert metrics[key] == expected_metrics[key]
