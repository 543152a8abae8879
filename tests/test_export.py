"""Embeddings and exports for a vector index."""

import copy
import dataclasses
import pathlib

import faiss
import flax.linen as nn
import jax
import numpy as np
import pyarrow.parquet
import pytest
from helpers import ROOT, get_item_sequences
from untrained_runs import DATA, SEQUENCES, make_recommender, make_untrained_run

import nextitem_jax as nx

pytestmark = pytest.mark.xdist_group("serving")

# One user has these items, many times each.
PRIVATE_ITEMS = ["private-a", "private-b"]
PRIVATE_DATA = nx.Interactions.from_sequences([PRIVATE_ITEMS * 10, *SEQUENCES])


class PerItemParams(nx.Fmc):
    @nn.compact
    def encode(self, row, *, train=False):
        scales = self.param("scales", nn.initializers.ones, (self.num_items + 1,))
        return super().encode(row, train=train) * scales[row.items, None]


def read_export(directory):
    items = pyarrow.parquet.read_table(directory / "items.parquet").to_pydict()
    query_function = jax.export.deserialize(bytearray((directory / "query.jax").read_bytes()))
    return items, query_function


@pytest.mark.parametrize(
    ("name", "min_users"), [("transrec", 1), ("transrec", 7), ("attention-cnn", 1), ("attention-cnn", 7), ("bprmf", 1)]
)
def test_export_gives_recommendations_through_exact_faiss_index(tmp_path, name, min_users):
    recommender = make_recommender(name)
    sequences = get_item_sequences(DATA)
    expected_ids = [item for item in DATA.item_ids.to_pylist() if sum(item in ids for ids in SEQUENCES) >= min_users]

    excluded_count = nx.export(recommender, tmp_path, min_users=min_users)

    items, query_function = read_export(tmp_path)
    assert items["item"] == expected_ids
    assert excluded_count == DATA.num_items - len(expected_ids)
    indices_by_id = dict(zip(items["item"], items["number"], strict=True))
    vectors = np.array(items["vector"], np.float32)
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)

    def search_index(query, seen_ids):
        _, (rows,) = index.search(np.array(query)[None], 30)
        ranked_ids = [items["item"][row] for row in rows]
        return [item for item in ranked_ids if item not in seen_ids][:10]

    for user, sequence in list(sequences.items())[:8]:
        history = [item for item in sequence if item in indices_by_id]
        padded_history = np.zeros(query_function.in_avals[0].shape, np.int32)
        padded_history[-len(history) :] = [indices_by_id[item] for item in history]
        query = query_function.call(padded_history, np.zeros_like(padded_history))
        assert search_index(query, history) == recommender.recommend(history, allow=expected_ids).items
        user_query = nx.query_vector(recommender, user=user)
        assert search_index(user_query, sequence) == recommender.recommend(user=user, allow=expected_ids).items


def test_export_holds_no_user_embedding_and_no_source_path(tmp_path):
    nx.export(make_recommender("transrec"), tmp_path)
    content = (tmp_path / "query.jax").read_bytes()
    assert not any(row.tobytes() in content for row in make_untrained_run("transrec").variables["tables"]["user"][1:])
    for text in (str(ROOT), str(pathlib.Path(jax.__file__).parents[1]), ".py"):
        assert text.encode() not in content


def test_export_is_independent_of_excluded_items(tmp_path):
    run = make_untrained_run("attention-cnn", PRIVATE_DATA)
    changed_variables = copy.deepcopy(jax.device_get(run.variables))
    for table in changed_variables["tables"].values():
        table[PRIVATE_DATA.item_vocabulary.encode(PRIVATE_ITEMS)] += 1
    changed_run = dataclasses.replace(run, variables=changed_variables)

    nx.export(nx.Recommender(run), tmp_path / "original")
    nx.export(nx.Recommender(changed_run), tmp_path / "changed")

    for name in ("items.parquet", "query.jax"):
        assert (tmp_path / "original" / name).read_bytes() == (tmp_path / "changed" / name).read_bytes()
    items, _ = read_export(tmp_path / "original")
    assert set(items["item"]).isdisjoint(PRIVATE_ITEMS)
    assert items["number"] == list(range(1, len(items["item"]) + 1))


def test_export_omits_cold_start_coefficients_of_excluded_items(tmp_path):
    recommender = nx.Recommender(make_untrained_run("bprmf", PRIVATE_DATA))
    coefficients = recommender.serving_model.cold_start_regressor.item_coefficients["user"]
    private_rows = coefficients[PRIVATE_DATA.item_vocabulary.encode(PRIVATE_ITEMS)]
    for min_users, expected in ((1, True), (2, False)):
        nx.export(recommender, tmp_path, min_users=min_users)
        content = (tmp_path / "query.jax").read_bytes()
        assert [row.tobytes() in content for row in private_rows] == [expected, expected]


def test_export_rejects_excluding_items_from_dense_params(tmp_path):
    config = nx.Config.for_model(PerItemParams(width=8))
    variables = nx.init_variables(config.model.sized(PRIVATE_DATA.num_items, PRIVATE_DATA.num_users), jax.random.key(0))
    with pytest.raises(nx.UserError, match="per-item weights outside"):
        nx.export(nx.Recommender(nx.Run(config, PRIVATE_DATA, variables, {})), tmp_path)


@pytest.mark.parametrize(("min_users", "expected"), [(0, "positive integer"), (1000, "excludes every item")])
def test_export_rejects_invalid_min_users(tmp_path, min_users, expected):
    with pytest.raises(nx.UserError, match=expected):
        nx.export(make_recommender("bprmf"), tmp_path, min_users=min_users)


def test_export_of_serving_model_requires_exporting_every_item(tmp_path):
    recommender = nx.Recommender(make_recommender("bprmf").serving_model)
    with pytest.raises(nx.UserError, match="`min_users=1`"):
        nx.export(recommender, tmp_path)
    assert nx.export(recommender, tmp_path, min_users=1) == 0


@pytest.mark.parametrize(
    ("name", "expected"), [("neumf", "no inner"), ("markov", "no inner"), ("atm", "squared = True")]
)
def test_vector_functions_reject_score_that_is_no_inner_product(tmp_path, name, expected):
    recommender = make_recommender(name)
    with pytest.raises(nx.UserError, match=expected):
        nx.item_vectors(recommender)
    with pytest.raises(nx.UserError, match=expected):
        nx.query_vector(recommender, ["i1"])
    with pytest.raises(nx.UserError, match=expected):
        nx.export(recommender, tmp_path / "out")
    assert not (tmp_path / "out").exists()
