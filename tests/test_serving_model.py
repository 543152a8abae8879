"""A `Recommender` on a `ServingModel`, which holds no events."""

import pytest
from helpers import get_item_sequences, make_quick_config, make_random_sequences, train

import nextitem_jax as nx

pytestmark = pytest.mark.xdist_group("runs")  # test_runs.py compiles the same programs

SEQUENCES = make_random_sequences()


@pytest.fixture(scope="module")
def run():
    return train(SEQUENCES, make_quick_config())


@pytest.fixture(scope="module")
def recommender(run):
    return nx.Recommender(nx.ServingModel.from_run(run))


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({"history": [3, 17]}, id="cold user"),
        pytest.param({"history": [3, "unknown"], "user": 7, "deny": [5]}, id="known user"),
        pytest.param({"history": []}, id="popular items"),
    ],
)
def test_serving_model_recommends_like_its_run(run, recommender, arguments):
    actual = recommender.recommend(**arguments)
    expected = nx.Recommender(run).recommend(**arguments)
    assert len(actual.items) == 10
    assert actual.table == expected.table
    assert actual.ignored == expected.ignored


def test_serving_model_with_given_history_matches_run_with_stored_history(run, recommender):
    history = get_item_sequences(run.data)["7"]
    assert recommender.recommend(history, user="7").table == nx.Recommender(run).recommend(user="7").table


def test_serving_model_rejects_request_without_history(recommender):
    with pytest.raises(nx.UserError, match="stores no events: pass `history`"):
        recommender.recommend(user="7")
