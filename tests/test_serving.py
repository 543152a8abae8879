"""Top-K recommendations and attention weights."""

import jax
import numpy as np
import pytest
import references
from helpers import get_item_sequences, make_quick_config, record_compilations, train
from untrained_runs import DATA, SEQUENCES, make_recommender, make_untrained_run

import nextitem_jax as nx

pytestmark = pytest.mark.xdist_group("serving")


def collect_items_by_user(batches):
    items_by_user = {}
    for batch in batches:
        for row in batch.table.to_pylist():
            items_by_user.setdefault(row["user"], []).append(row["item"])
    return items_by_user


@pytest.mark.parametrize("name", ["atm", "attention-cnn", "neumf"])
def test_recommend_many_reproduces_hit_rate_of_evaluation(name):
    sequences = get_item_sequences(DATA)
    events = [(user, item) for user, sequence in sequences.items() for item in sequence[:-1]]
    histories = nx.Interactions.from_events(*zip(*events, strict=True))
    recommended = collect_items_by_user(make_recommender(name).recommend_many(histories, 10))

    result, _ = make_untrained_run(name).test(devices=jax.devices()[:1])
    hits = result.per_user()["hr@10"]
    assert [sequence[-1] in recommended[user] for user, sequence in sequences.items()] == hits.astype(bool).tolist()
    assert 0 < hits.mean() < 1


def test_recommend_is_consistent_across_batching_devices_and_reload(tmp_path):
    run = train(DATA, make_quick_config("atm"), tmp_path)
    expected = collect_items_by_user(nx.Recommender(run).recommend_many(k=10))

    on_all_devices = nx.Recommender(nx.Run.load(tmp_path), devices=jax.devices())
    assert collect_items_by_user(on_all_devices.recommend_many(k=10)) == expected

    loaded = nx.Recommender.load(tmp_path)
    for user, history in get_item_sequences(DATA).items():
        assert loaded.recommend(user=user).items == expected[user]
        assert loaded.recommend(history, user=user).items == expected[user]
        assert set(history).isdisjoint(expected[user])
    anonymous_batches = loaded.recommend_many(nx.read_interactions(SEQUENCES[:3]))
    assert collect_items_by_user(anonymous_batches) == {
        str(index): loaded.recommend(history).items for index, history in enumerate(SEQUENCES[:3])
    }


def test_recommend_many_covers_every_user_once(monkeypatch):
    recommender = make_recommender()
    expected = collect_items_by_user(recommender.recommend_many(DATA))
    monkeypatch.setattr("nextitem_jax.serving.recommender._MAX_USERS_PER_BATCH", 20)
    assert collect_items_by_user(recommender.recommend_many(DATA)) == expected
    assert collect_items_by_user(recommender.recommend_many()) == expected


def test_recommend_many_bounds_title_bytes_per_batch():
    title_bytes = 2**18
    titles = {"item": DATA.item_ids.to_pylist(), "title": ["t" * title_bytes] * DATA.num_items}
    recommender = nx.Recommender(make_untrained_run("markov"), titles)
    row_counts = [len(batch.table) for batch in recommender.recommend_many(k=10)]
    assert sum(row_counts) == DATA.num_users * 10
    assert max(row_counts) * title_bytes <= 2**25


@pytest.mark.parametrize("name", ["atm", "attention-cnn", "bprmf", "markov"])
def test_recommend_depends_on_newest_event(name):
    recommender = make_recommender(name)
    after_i2 = recommender.recommend(["i1", "i2"], deny=["i2", "i3"])
    after_i3 = recommender.recommend(["i1", "i3"], deny=["i2", "i3"])
    assert after_i2.items != after_i3.items


def test_recommend_ignores_and_counts_unknown_ids():
    result = make_recommender().recommend(["i1", "new", "i2", "newer"], user="unknown", deny=["old"])
    assert result.items == make_recommender().recommend(["i1", "i2"]).items
    assert result.ignored == {"history items": 2, "users": 1, "denied items": 1}


@pytest.mark.parametrize("arguments", [{"history": []}, {"history": ["new"]}, {"user": "unknown"}])
def test_recommend_returns_popular_items_without_known_input(arguments):
    item_counts = make_untrained_run().split.item_counts[1:]
    expected = DATA.item_ids.take(np.argsort(-item_counts, stable=True)[:10]).to_pylist()
    assert make_recommender().recommend(**arguments).items == expected


def test_recommend_excludes_all_items_of_very_long_history():
    history = [f"i{index % 55}" for index in range(100_000)]
    assert set(make_recommender("attention-cnn").recommend(history).items) == {f"i{index}" for index in range(55, 60)}


def test_recommend_returns_fewer_than_k_items_when_few_remain():
    result = make_recommender().recommend(["i1"], 10**9, allow=["i1", "i2", "i3", "i4"], deny=["i4"])
    assert sorted(result.items) == ["i2", "i3"]
    first_score, second_score = result.scores
    assert second_score < first_score < 0
    assert make_recommender().recommend(["i1"], allow=[]).items == []


def test_recommend_includes_seen_items_if_evaluation_did():
    run = train([list("abcabcabca")] * 5 + [list("defdefdefd")] * 5, make_quick_config("markov"))
    assert set(nx.Recommender(run).recommend(list("abc"), 3).items) == set("abc")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"history": "i1"}, "one string"), ({"history": ["i1"], "k": 0}, "`k` must be a positive"), ({}, "both None")],
)
def test_recommend_rejects_invalid_request(arguments, expected):
    with pytest.raises(nx.UserError, match=expected):
        make_recommender().recommend(**arguments)


def test_recommend_compiles_nothing_for_new_history_length():
    recommender = make_recommender("attention-cnn")
    recommender.recommend(["i1"])
    with record_compilations() as compiled_names:
        for length in (2, 7, 13, 40):
            recommender.recommend([f"i{index}" for index in range(length)])
    assert compiled_names == []


def test_recommend_infers_cold_user_embedding_from_history():
    rng = np.random.default_rng(0)
    sequences = [(20 * (user % 3) + rng.permutation(20)[:8]).tolist() for user in range(150)]
    recommender = nx.Recommender(train(sequences, make_quick_config("bprmf", training={"epochs": 20})))
    for group in range(3):
        items = recommender.recommend([20 * group, 20 * group + 1]).items
        assert {int(item) // 20 for item in items} == {group}


def test_attention_weights_of_atm_match_its_equations():
    columns = nx.attention_weights(make_recommender(), ["i5", "i1", "i2", "i3", "i4"], user="7").to_pydict()
    variables = make_untrained_run().variables
    tables, _ = references.split_variables(variables)
    params = variables["params"]
    item_rows = tables["item"][[DATA.item_ids.to_pylist().index(item) + 1 for item in columns["item"]]]
    user_row = tables["user"][DATA.user_ids.to_pylist().index("7") + 1]
    hidden = item_rows @ params["item_projection"]["kernel"] + params["item_projection"]["bias"]
    hidden += params["lag"] @ params["lag_projection"]["kernel"]
    exponentials = np.exp(np.tanh(hidden) @ user_row)
    assert columns["item"] == ["i4", "i3", "i2", "i1"]
    np.testing.assert_allclose(columns["weight"], exponentials / exponentials.sum(), rtol=1e-5)


def test_attention_weights_have_column_per_layer_and_head(tmp_path):
    run = make_untrained_run("attention-cnn", blocks=2, heads=2)
    recommender = nx.Recommender(run, {"item": ["i1"], "title": ["$5 & $6_"]})
    table = nx.attention_weights(recommender, ["i1", "i2", "i3"])
    assert table.column_names[3:] == [f"weight_layer_{layer}_head_{head}" for layer in (1, 2) for head in (1, 2)]
    np.testing.assert_allclose(np.sum(table.columns[3:], axis=1), 1, rtol=1e-5)
    nx.plot_attention(table, tmp_path / "why.svg")
    assert "$5 &amp; $6_" in (tmp_path / "why.svg").read_text()


def test_attention_weights_rejects_model_without_attention():
    with pytest.raises(nx.UserError, match="no attention weights"):
        nx.attention_weights(make_recommender("bprmf"), ["i1"])
