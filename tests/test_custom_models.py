"""User-defined models: the defects that `check_model` and `train` must detect."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_random_sequences, train

import nextitem_jax as nx
from nextitem_jax.models.leaks import check_no_leakage
from nextitem_jax.models.windows import causal_mask


class LastItemModel(nx.Model):
    max_history = 8

    def setup(self):
        self.item = self.item_table("item", 8)

    def encode(self, row, *, train=False):
        return self.item[row.items]

    def keys(self, items):
        return self.item[items]


class CrossSegmentModel(LastItemModel):
    def encode(self, row, *, train=False):
        return jnp.cumsum(self.item[row.items], 0)


class RowOffsetModel(LastItemModel):
    def encode(self, row, *, train=False):
        return self.item[row.items] * jnp.arange(len(row.items))[:, None]


class UnderstatedMaxHistoryModel(LastItemModel):
    regime = "window"
    max_history = 1

    def encode(self, row, *, train=False):
        return causal_mask(row).astype(float) @ self.item[row.items]


class ZeroQueryModel(LastItemModel):
    def encode(self, row, *, train=False):
        return 0 * self.item[row.items]


class EventFeatureModel(LastItemModel):
    required_features = ("weight",)

    def encode(self, row, *, train=False):
        return self.item[row.items] * (1 + row.event_features["weight"][:, None])


class NextEventFeatureModel(EventFeatureModel):
    def encode(self, row, *, train=False):
        next_weights = jnp.roll(row.event_features["weight"], -1) * (row.positions > 0)
        return self.item[row.items] * (1 + next_weights[:, None])


@pytest.mark.parametrize(
    ("model_class", "expected_message"),
    [
        (CrossSegmentModel, "other users' events"),
        (RowOffsetModel, "offset of a segment"),
        (UnderstatedMaxHistoryModel, "training and ranking scores differ"),
        (ZeroQueryModel, "did not learn"),
        (NextEventFeatureModel, "reads later events"),
    ],
)
def test_check_model_detects_defect(model_class, expected_message):
    with pytest.raises(nx.UserError, match=expected_message):
        nx.check_model(model_class())


def test_check_model_supplies_required_features():
    nx.check_model(EventFeatureModel())


def test_train_rejects_access_to_whole_table():
    class WholeTableModel(LastItemModel):
        def encode(self, row, *, train=False):
            return self.item[row.items] + self.item.mean(0)

    with pytest.raises(nx.UserError, match=r"table\[ids\]"):
        check_no_leakage(WholeTableModel())
    with pytest.raises(nx.UserError, match=r"table\[ids\]"):
        train(make_random_sequences(), nx.Config.for_model(WholeTableModel()))


class CallableFieldModel(LastItemModel):
    activation: object = nn.relu


def test_run_load_restores_default_callable_field_and_requires_model_class(tmp_path):
    train(make_random_sequences(), nx.Config.for_model(CallableFieldModel(), training={"epochs": 1}), tmp_path)
    assert nx.Run.load(tmp_path, CallableFieldModel).model.activation is nn.relu
    with pytest.raises(nx.UserError, match="own_classes=CallableFieldModel"):
        nx.Run.load(tmp_path)


def test_train_rejects_non_default_callable_field_before_writing(tmp_path):
    workdir = tmp_path / "run"
    with pytest.raises(nx.UserError, match="cannot be saved"):
        train(make_random_sequences(), nx.Config.for_model(CallableFieldModel(activation=nn.gelu)), workdir)
    assert not workdir.exists()


class CountReadingModel(LastItemModel):
    """Its query vectors read its counts. Those of `Auto` do not, so JAX would prune its counts from any export."""

    @nn.nowrap
    def counted(self, train):
        return {"events": train.to_histories().count_items(self.num_items).astype(np.float32)}

    def encode(self, row, *, train=False):
        queries = self.item[row.items]
        return queries + self.counts["events"][row.items, None] if self.counts else queries


def test_export_omits_counts_from_query_program(tmp_path):
    run = train(make_random_sequences(), nx.Config.for_model(CountReadingModel(), training={"epochs": 1}))
    nx.export(nx.Recommender(run), tmp_path / "index", min_users=1)  # so that the arrays keep every row
    program = (tmp_path / "index" / "query.jax").read_bytes()
    # The first assertion shows that the search finds an array that the program does contain.
    assert np.asarray(run.variables["tables"]["item"]).tobytes() in program
    assert np.asarray(run.variables["counts"]["events"]).tobytes() not in program
