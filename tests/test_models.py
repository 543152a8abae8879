"""The built-in models. Every model in `MODELS` is checked against its reference and against the model contract."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import references
from helpers import make_quick_config, make_random_sequences, make_small_model, train

import nextitem_jax as nx
from nextitem_jax import model_checks
from nextitem_jax.inference.query_encoder import make_query_encoder
from nextitem_jax.inference.scorers import ModelScorer
from nextitem_jax.models.leaks import NUM_ITEMS, score_all_items
from nextitem_jax.models.registry import get_model_label

ALL_ITEMS = np.arange(1, NUM_ITEMS + 1)
VARIANTS = [
    *(make_small_model("atm", aggregation=aggregation, order=3) for aggregation in ("max", "average", "attention")),
    make_small_model("auto", repeats=True, untied=True),
    make_small_model("auto", repeats=True, prior=0.0, max_length=4),
    make_small_model("atm", squared=True, order=7),
    make_small_model("atm", order=60),
    make_small_model("atm", full_windows_only=True),
    make_small_model("transrec", squared=False),
    make_small_model("bprmf", use_bias=False),
    make_small_model("neumf", hidden=(5,)),
    make_small_model("attention-cnn", kernel_size=3, pool_size=2, heads=2, blocks=1),
    make_small_model("attention-cnn", pre_norm=True, tied=False, blocks=3),
    make_small_model("attention-cnn", layers=("lstm", "cnn", "attention", "rnn"), blocks=1, peepholes=False),
    make_small_model("marank", depth=2),
    make_small_model("bilstm-attention-lstm", blocks=2),
    make_small_model("markov", order=2, backward=0.0),
    make_small_model("recent-popular", half_life=0.5),
]


def make_encoder(model, variables, histories):
    return make_query_encoder(model, variables, histories.as_prefixes(), jax.devices()[:1])


def assert_matches_reference(model):
    model, variables, histories = model_checks.make_example_inputs(model)
    sequences = np.split(histories.items, histories.offsets[1:-1])
    times = np.split(histories.times, histories.offsets[1:-1])
    queries = make_encoder(model, variables, histories)(histories.as_prefixes())
    scores = jax.jit(ModelScorer.__call__)(ModelScorer(model, variables), queries, ALL_ITEMS)
    expected = [
        references.compute_scores(model, variables, user, history, sequences, times)[ALL_ITEMS]
        for user, history in enumerate(sequences, 1)
    ]
    np.testing.assert_allclose(scores, expected, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in nx.MODELS])
class TestRegisteredModel:
    def test_matches_reference(self, name):
        assert_matches_reference(make_small_model(name))

    @pytest.mark.parametrize("check", model_checks.CHECKS)
    def test_satisfies_contract(self, name, check):
        check(make_small_model(name))

    def test_gives_finite_scores_for_unknown_user_with_empty_history(self, name):
        encoder = make_encoder(*model_checks.make_example_inputs(make_small_model(name)))
        empty_history = nx.Histories(np.zeros(1, np.int32), np.zeros(2, np.int64), np.zeros(0, np.int32))
        scores = jax.jit(ModelScorer.__call__)(encoder.scorer, encoder(empty_history.as_prefixes()), ALL_ITEMS)
        assert np.isfinite(scores).all()


@pytest.mark.parametrize("model", VARIANTS, ids=get_model_label)
def test_model_variant_matches_reference_and_satisfies_contract(model):
    assert_matches_reference(model)
    model_checks.check_causality(model)
    model_checks.check_packing_invariance(model)
    model_checks.check_training_matches_ranking(model)


@pytest.mark.parametrize(
    "check",
    [
        model_checks.check_causality,
        model_checks.check_packing_invariance,
        model_checks.check_training_matches_ranking,
        pytest.param(model_checks.check_model, marks=pytest.mark.slow),
    ],
)
def test_auto_with_event_features_satisfies_contract(check):
    check(make_small_model("auto", event_types=True, ratings=True, time_gaps=True))


@pytest.mark.parametrize("aggregation", ["max", "average", "attention", "position-attention"])
@pytest.mark.parametrize("squared", [True, False])
def test_atm_of_order_one_equals_transrec(aggregation, squared):
    atm = make_small_model("atm", order=1, aggregation=aggregation, squared=squared)
    atm, variables, histories = model_checks.make_example_inputs(atm)
    transrec = make_small_model("transrec", squared=squared).sized(atm.num_items, atm.num_users)
    row = nx.training_rows(histories, regime="window", max_history=1).batch(np.array(0))
    has_event = row.segments > 0
    atm_scores = score_all_items(atm, variables, row)[has_event]
    transrec_scores = score_all_items(transrec, variables, row)[has_event]
    np.testing.assert_allclose(atm_scores, transrec_scores, rtol=1e-5)


def test_transrec_projects_only_item_rows_onto_unit_ball():
    rows = jnp.array([[3.0, 4.0], [0.3, 0.4], [0.0, 0.0]])
    np.testing.assert_allclose(nx.TransRec().project("item", rows), [[0.6, 0.8], [0.3, 0.4], [0, 0]], rtol=1e-6)
    np.testing.assert_array_equal(nx.TransRec().project("user", rows), rows)
    np.testing.assert_array_equal(nx.TransRec(unit_ball=False).project("item", rows), rows)


def test_hybrid_with_bilstm_always_has_prefix_regime():
    assert nx.Hybrid(layers=("attention", "cnn", "bilstm")).regime == "prefix"
    with pytest.raises(nx.UserError, match="no setting 'regime'"):
        nx.Config.for_model("bilstm-attention-cnn", model={"regime": "shifted"})


def test_train_rejects_bilstm_with_shifted_regime():
    class ShiftedBilstm(nx.BilstmAttentionCnn):
        regime = "shifted"

    with pytest.raises(nx.UserError, match="would see its own targets"):
        train(make_random_sequences(), nx.Config.for_model(ShiftedBilstm(width=8, blocks=1)))


@pytest.mark.parametrize("name", ["popular", "recent-popular", "user-frequency", "markov"])
def test_counting_model_rejects_loss_settings(name):
    with pytest.raises(nx.UserError, match="has no loss"):
        make_quick_config(name, loss={"name": "bce"})


def test_markov_scores_do_not_depend_on_order_or_repetition_of_items():
    model, variables, histories = model_checks.make_example_inputs(nx.Markov())
    scorer = ModelScorer(model, variables)
    queries = make_encoder(model, variables, histories)(histories.as_prefixes())
    items = np.array([9, 20, 9, 7, 23, 7])
    np.testing.assert_array_equal(scorer(queries, items), scorer(queries, np.arange(NUM_ITEMS + 1))[:, items])


def test_neumf_scores_shared_items_in_bounded_memory():
    tile_size = 1024
    model = nx.NeuMf().sized(tile_size, 1)
    scorer = ModelScorer(model, nx.init_variables(model, jax.random.key(0)))
    queries = jnp.zeros((tile_size, model.width + model.hidden[0]))
    compiled = jax.jit(ModelScorer.__call__).lower(scorer, queries, jnp.arange(tile_size)).compile()
    # The first hidden layer of all pairs would take 32 times the size of the scores.
    score_bytes = 4 * tile_size**2
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * score_bytes
