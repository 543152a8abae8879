"""Training from start to end, and the run directory that it writes."""

import json
import re
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import (
    assert_trees_close,
    assert_trees_equal,
    make_quick_config,
    make_random_sequences,
    read_directory_contents,
    train,
)

import nextitem_jax as nx

pytestmark = pytest.mark.xdist_group("runs")

SEQUENCES = make_random_sequences()


@pytest.fixture(scope="module")
def original_workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / "run"


@pytest.fixture(scope="module")
def saved_run(original_workdir):
    return train(SEQUENCES, make_quick_config(), original_workdir)


@pytest.fixture
def workdir(saved_run, original_workdir, tmp_path):
    """A copy of the directory of `saved_run`."""
    return shutil.copytree(original_workdir, tmp_path / "moved")


@pytest.fixture
def selected_item_path(saved_run, workdir):
    """The checkpoint item in `workdir` that `Run.load` reads the variables from."""
    (checkpoint_path,) = (workdir / "checkpoints").iterdir()
    is_latest_best = saved_run.metrics["best_epoch"] == saved_run.config.training.epochs
    return checkpoint_path / ("variables" if is_latest_best else "best")


def test_run_load_opens_moved_directory_with_same_metrics(saved_run, workdir):
    stored_metrics = json.loads((workdir / "metrics.json").read_text())
    result, _ = nx.Run.load(workdir).test()
    assert result.means() == stored_metrics["test"] == saved_run.metrics["test"]
    assert {"hr@10", "ndcg@10", "hr@50", "ndcg@50"} <= stored_metrics["validation"].keys()
    assert len(stored_metrics["epoch_seconds"]) == 2


@pytest.mark.parametrize("loss_name", ["bpr", "bce"])
def test_train_accepts_user_who_has_seen_every_item(loss_name):
    sequences = [[*range(6), 0, 1], [2, 3, 4, 5]]
    config = make_quick_config(loss={"name": loss_name, "avoid": "history"}, evaluation={"negatives": 3})
    assert np.isfinite(train(sequences, config).metrics["losses"]).all()


@pytest.mark.parametrize("loss", [{"name": "bpr"}, {"name": "sampled-softmax", "popularity": 0.5}])
def test_train_reads_no_test_event_for_training_or_selection(loss):
    vocabulary_sequences = [[item] for item in range(40)]  # these give both datasets the same item indices
    changed_sequences = [[*history[:-1], (history[-1] + 7) % 40] for history in SEQUENCES]
    config = make_quick_config("atm", loss=loss)
    original = train(SEQUENCES + vocabulary_sequences, config)
    changed = train(changed_sequences + vocabulary_sequences, config)
    assert_trees_equal(original.variables, changed.variables)
    assert original.metrics["validations"] == changed.metrics["validations"]
    assert original.metrics["test"] != changed.metrics["test"]


def test_train_is_determined_by_seed(saved_run):
    assert_trees_equal(train(SEQUENCES, make_quick_config()).variables, saved_run.variables)
    assert train(SEQUENCES, make_quick_config(training={"seed": 1})).metrics["losses"] != saved_run.metrics["losses"]


def test_weight_averaging_is_moving_average_of_raw_weights_across_resume(tmp_path):
    def train_variables(workdir=None, **schedule):
        return train(SEQUENCES, make_quick_config(training=schedule, splitting={"method": "none"}), workdir).variables

    decay = np.exp(-1 / 3)
    expected = jax.tree.map(
        lambda first, second: (decay * first + second) / (decay + 1),
        train_variables(epochs=1),
        train_variables(epochs=2),
    )
    train_variables(tmp_path, epochs=1, average_epochs=3)
    assert_trees_close(train_variables(tmp_path, epochs=2, average_epochs=3), expected)


def test_early_stopping_selects_best_epoch():
    run = train(SEQUENCES, make_quick_config(training={"epochs": 200, "patience": 3}))
    curve = [metrics["ndcg@50"] for metrics in run.metrics["validations"]]
    assert run.metrics["best_epoch"] == np.argmax(curve) + 1
    assert len(curve) == run.metrics["best_epoch"] + 3
    assert run.metrics["stopped_by"] == "patience"
    split = nx.leave_one_out(run.data)
    evaluator = nx.Evaluator(split, split.validation, run.config.evaluation)
    assert evaluator(run.model, run.variables).means() == run.metrics["validation"]


def test_train_stops_at_non_finite_loss_and_keeps_checkpoint(tmp_path):
    # The L2 term multiplies the rows by about -50 per step, so they overflow after a few epochs.
    optimizer = {"name": "sgd", "learning_rate": 100.0, "penalty": 5.0}
    config = make_quick_config("fmc", optimizer=optimizer, training={"epochs": 50, "patience": 50})
    with pytest.raises(nx.UserError, match=r"finite|loss became"):
        train(SEQUENCES, config, tmp_path)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(nx.Run.load(tmp_path).variables))


def test_run_from_four_devices_matches_run_from_one(saved_run, tmp_path):
    train(SEQUENCES, make_quick_config(), tmp_path, devices=4)
    loaded = nx.Run.load(tmp_path)
    assert_trees_close(loaded.variables, saved_run.variables, atol=1e-4)
    assert loaded.metrics["protocol"]["users"] == len(SEQUENCES)
    assert loaded.metrics["test"] == pytest.approx(saved_run.metrics["test"])


@pytest.mark.parametrize(
    ("sequences", "config", "difference"),
    [
        (SEQUENCES, make_quick_config("fmc"), "its model is transrec, not fmc"),
        (SEQUENCES, make_quick_config(optimizer={"penalty": 0.5}), r"optimizer\.penalty is .*, not 0\.5"),
        (SEQUENCES[1:], make_quick_config(), "its data differs"),
        (SEQUENCES, make_quick_config(training={"epochs": 1}), r"training\.epochs is 2, not 1"),
    ],
)
def test_train_rejects_directory_of_another_run_without_writing(workdir, sequences, config, difference):
    contents = read_directory_contents(workdir)
    with pytest.raises(nx.UserError, match=difference):
        train(sequences, config, workdir)
    assert read_directory_contents(workdir) == contents


def test_train_leaves_finished_run_unchanged(saved_run, workdir):
    contents = read_directory_contents(workdir)
    assert train(SEQUENCES, make_quick_config(), workdir).metrics == saved_run.metrics
    assert read_directory_contents(workdir) == contents


def test_train_rejects_directory_with_unrelated_files(tmp_path):
    (tmp_path / "notes.txt").write_text("unrelated")
    with pytest.raises(nx.UserError, match="not an empty"):
        train(SEQUENCES, make_quick_config(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("sequences", "cause"), [([[1, 2], [3]], "No user has the 3 events"), ([[1, 2, 3]], "No training target is left")]
)
def test_train_rejects_too_few_events_before_writing(tmp_path, sequences, cause):
    with pytest.raises(nx.UserError, match=cause):
        train(sequences, make_quick_config(), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("pattern", ["checkpoints/**/d/*", "events/items.npy", "events/*.parquet", "run.json"])
def test_run_load_rejects_truncated_file(workdir, pattern):
    for path in workdir.glob(pattern):
        path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(nx.UserError, match="corrupt"):
        nx.Run.load(workdir)


def test_run_load_names_checkpoint_with_flipped_bit_in_data_file(workdir, selected_item_path):
    data_path = max(selected_item_path.glob("ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)
    contents = bytearray(data_path.read_bytes())
    contents[len(contents) // 2] ^= 1
    data_path.write_bytes(contents)
    with pytest.raises(nx.UserError, match=re.escape(f"{selected_item_path} is corrupt")):
        nx.Run.load(workdir)


def test_run_load_names_array_with_flipped_bit(workdir, selected_item_path):
    # The item is rewritten as a valid Orbax checkpoint, so only the checksum can detect the change.
    checkpointer = ocp.PyTreeCheckpointer()
    arrays = jax.tree.map(np.array, checkpointer.restore(selected_item_path))
    arrays["tables:item"].view(np.uint32)[3, 5] ^= 1
    checkpointer.save(selected_item_path, arrays, force=True)
    with pytest.raises(nx.UserError, match=re.escape(f"{selected_item_path} is corrupt (tables:item does not match")):
        nx.Run.load(workdir)
