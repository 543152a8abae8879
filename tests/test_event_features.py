"""Per-event features, from `Interactions.from_events` to a model's input."""

import dataclasses

import numpy as np
import pytest
from helpers import train

import nextitem_jax as nx

pytestmark = pytest.mark.xdist_group("event_features")


class HintModel(nx.WindowModel):
    """Predicts the next item from the newest event's `hint` feature alone."""

    @property
    def max_history(self):
        return 1

    @property
    def required_features(self):
        return ("hint",)

    def setup(self):
        self.hint = self.item_table("hint", 8)
        self.item = self.item_table("item", 8)

    def encode(self, row, *, train=False):
        return self.hint[row.event_features["hint"]]

    def keys(self, items):
        return self.item[items]


HINT_CONFIG = nx.Config.for_model(
    HintModel(),
    loss={"name": "softmax"},
    optimizer={"learning_rate": 0.1},
    training={"epochs": 5, "batch_size": 50},
    evaluation={"cutoffs": [1], "exclude_seen": False},
)


def make_unsorted_data(**event_features):
    """Returns two histories, a b c and b d, whose events are out of order."""
    event_features = event_features or {"kind": [3, 20, 1, 40, 2], "weight": [0.75, 2.5, 0.25, 4.5, 0.5]}
    return nx.Interactions.from_events(list("uvuvu"), list("cbadb"), [3, 1, 1, 2, 2], event_features=event_features)


@pytest.fixture(scope="module")
def hinted_data():
    """Random histories in which each event's `hint` identifies the next item."""
    items = np.random.default_rng(0).integers(1, 9, size=(40, 10))
    users = np.repeat(np.arange(40), 10)
    return nx.Interactions.from_events(users, items.ravel(), event_features={"hint": np.roll(items, -1, 1).ravel()})


@pytest.fixture(scope="module")
def hinted_run(hinted_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("hinted")
    train(hinted_data, HINT_CONFIG, workdir)
    return nx.Run.load(workdir, HintModel)


def test_from_events_sorts_features_with_their_events():
    features = make_unsorted_data().histories.event_features
    np.testing.assert_array_equal(features["kind"], np.int32([1, 2, 3, 20, 40]), strict=True)
    np.testing.assert_array_equal(features["weight"], np.float32([0.25, 0.5, 0.75, 2.5, 4.5]), strict=True)


@pytest.mark.parametrize(
    ("event_features", "message"),
    [
        ({"kind": [1, 2]}, "one length"),
        ({"kind": list("abcde")}, "one number per event"),
        ({"kind": [1, 2, 3, 4, np.nan]}, "not finite in float32"),
        ({"kind": [1, 2, 3, 4, 2**40]}, "int32"),
        ({"event kind": [1, 2, 3, 4, 5]}, "must be identifiers"),
    ],
)
def test_from_events_rejects_invalid_feature(event_features, message):
    with pytest.raises(nx.UserError, match=message):
        make_unsorted_data(**event_features)


def test_filter_events_drops_features_with_their_events():
    filtered = make_unsorted_data().filter_events(np.array([True, False, True, False, True]), "a test filter")
    assert filtered.histories.event_features["kind"].tolist() == [1, 3, 40]


def test_feature_fingerprint_depends_on_feature_names_and_values():
    variants = [{"kind": [1, 2, 3, 4, 5]}, {"kind": [1, 2, 3, 4, 6]}, {"step": [1, 2, 3, 4, 5]}]
    datasets = [make_unsorted_data(**features) for features in variants]
    assert len({data.feature_fingerprint for data in datasets}) == len(variants)
    assert len({data.fingerprint for data in datasets}) == 1


def test_event_store_preserves_features(tmp_path):
    data = make_unsorted_data()
    nx.save_interactions(data, tmp_path)
    loaded_features = nx.read_interactions(tmp_path).histories.event_features
    assert loaded_features.keys() == {"kind", "weight"}
    for name, values in data.histories.event_features.items():
        np.testing.assert_array_equal(loaded_features[name], values, strict=True)


def test_training_rows_align_features_with_input_items():
    rows = nx.training_rows(make_unsorted_data().histories, regime="shifted", max_history=6, min_history=0)
    batch = rows.batch()
    # Each segment starts with a position that has no input, and the row ends with padding.
    assert batch.items.tolist() == [[0, 1, 2, 0, 2, 0]]
    assert batch.event_features["kind"].tolist() == [[0, 1, 2, 0, 20, 0]]
    assert batch.event_features["weight"].tolist() == [[0, 0.25, 0.5, 0, 2.5, 0]]


def test_model_reads_required_feature_in_training_and_evaluation(hinted_run):
    result, _ = hinted_run.test()
    assert hinted_run.metrics["test"]["hr@1"] == result.means()["hr@1"] == 1


def test_recommend_many_reads_features_of_new_histories(hinted_run):
    histories = nx.Interactions.from_events(list("uuv"), [1, "unknown", 1], event_features={"hint": [7, 5, 3]})
    (recommendations,) = nx.Recommender(hinted_run).recommend_many(histories, k=1)
    assert recommendations.items == ["7", "3"]


def test_train_rejects_data_without_required_feature_before_writing(hinted_data, tmp_path):
    data = dataclasses.replace(hinted_data, histories=dataclasses.replace(hinted_data.histories, event_features={}))
    with pytest.raises(nx.UserError, match=r"HintModel requires the event features \['hint'\]"):
        train(data, HINT_CONFIG, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_recommend_rejects_history_without_required_feature(hinted_run):
    with pytest.raises(nx.UserError, match=r"HintModel requires the event features \['hint'\]"):
        nx.Recommender(hinted_run).recommend([1, 2])
