"""Ensembles of runs."""

import dataclasses
import json

import numpy as np
import pytest
from helpers import get_command_output, make_quick_config, make_small_model, train

import nextitem_jax as nx
from experiments.command import check_run_uses_models
from nextitem_jax.models.blend import Blend
from nextitem_jax.runs.blending import fit_mixing_parameters
from nextitem_jax.studies.comparison import Comparison

pytestmark = pytest.mark.xdist_group("blending")

# Each history is longer than any member reads, and each item ID is 1 to 3 above the previous one.
HISTORY_LENGTH = 18
_RNG = np.random.default_rng(0)
SEQUENCES = [(_RNG.integers(120) + _RNG.integers(1, 4, HISTORY_LENGTH).cumsum()).tolist() for _ in range(80)]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("members")


@pytest.fixture(scope="module")
def members(runs_directory):
    configs = {
        "markov": nx.Config.for_model("markov"),
        "transrec": make_quick_config(),
        "attention": nx.Config.for_model(make_small_model("attention-cnn", max_length=3), training={"epochs": 2}),
    }
    return [train(SEQUENCES, config, runs_directory / name) for name, config in configs.items()]


@pytest.fixture(scope="module")
def blended(members, runs_directory):
    return nx.blend(members, runs_directory / "blend")


def compute_item_scores(run, **request):
    """Returns the score of every recommendable item, sorted by item ID."""
    recommendations = nx.Recommender(run).recommend(k=1000, **request)
    return np.array(recommendations.scores)[np.argsort(recommendations.items)]


def get_mixing_parameters(run):
    return run.variables["params"]["mixing"]


def test_blend_scores_are_weighted_sum_of_member_scores(members, blended):
    # `markov` reads 10 items, so the blend must limit the other members to their own shorter windows.
    counts, *logits = (compute_item_scores(run, user="7") for run in members)
    mixing = get_mixing_parameters(blended)
    expected = mixing["weights"] @ np.array([np.log(counts + mixing["smoothing"][0]), *logits])
    np.testing.assert_allclose(compute_item_scores(blended, user="7"), expected, rtol=1e-4, atol=1e-4)


def test_fit_mixing_parameters_recovers_true_weights_at_any_score_scale():
    rng = np.random.default_rng(0)
    shape = (4000, 20)  # users, candidates
    score_scales = np.array([1, 100, 1])
    true_weights = np.array([2, 0.005, 0])
    scores = (rng.normal(size=(3, *shape)) * score_scales[:, None, None]).astype(np.float32)
    targets = (np.tensordot(true_weights, scores, 1) + rng.gumbel(size=shape)).argmax(1)
    is_target = targets[:, None] == np.arange(20)
    mixing = fit_mixing_parameters(Blend(members=(nx.Fmc(),) * 3), scores, np.ones(shape, bool), is_target)
    np.testing.assert_allclose(mixing["weights"] * score_scales, true_weights * score_scales, atol=0.1)


def test_blend_validates_nearly_as_well_as_best_member(members, blended):
    best_member_ndcg = max(run.metrics["validation"]["ndcg@50"] for run in members)
    assert blended.metrics["validation"]["ndcg@50"] > 0.95 * best_member_ndcg


def test_blend_weights_do_not_depend_on_test_events(members, blended):
    swapped_sequences = [[*items[:-1], other[-1]] for items, other in zip(SEQUENCES, SEQUENCES[::-1], strict=True)]
    data = nx.Interactions.from_sequences(swapped_sequences)
    swapped = nx.blend([dataclasses.replace(run, data=data) for run in members])
    np.testing.assert_array_equal(get_mixing_parameters(swapped)["weights"], get_mixing_parameters(blended)["weights"])
    assert swapped.metrics["test"] != blended.metrics["test"]


def test_saved_blend_supports_testing_recommending_and_comparing(members, blended, runs_directory):
    loaded = nx.Run.load(runs_directory / "blend")
    assert loaded.config == blended.config
    result, _ = loaded.test()
    assert result.means() == blended.metrics["test"]
    history = SEQUENCES[0][:5]  # without a user ID, so `transrec` needs a cold-start embedding
    np.testing.assert_array_equal(
        compute_item_scores(loaded, history=history), compute_item_scores(blended, history=history)
    )
    assert len(Comparison.from_runs([("blend", loaded), ("markov", members[0])]).make_summary_table().rows) == 2


@pytest.mark.usefixtures("blended")
def test_blend_command_accepts_blend_as_member_and_evaluate_agrees(runs_directory, in_tmp_path):
    runs_flag = f"--runs={runs_directory / 'blend'},{runs_directory / 'markov'}"
    assert "markov, weight" in get_command_output("blend", runs_flag, "--workdir=nested")
    evaluated = json.loads(get_command_output("evaluate", "--workdir=nested", "--json"))
    assert evaluated["test"] == json.loads((in_tmp_path / "nested" / "metrics.json").read_text())["test"]


@pytest.mark.parametrize(
    ("sequences", "changes", "message"),
    [
        (SEQUENCES[1:], {}, "in its data"),
        (SEQUENCES, {"evaluation": {"exclude_seen": False}}, "in its treatment of seen items"),
        (SEQUENCES, {"splitting": {"method": "none"}}, "no validation events"),
    ],
)
def test_blend_rejects_run_with_other_data_or_protocol(members, sequences, changes, message):
    other_run = train(sequences, nx.Config.for_model("popular", **changes))
    with pytest.raises(nx.UserError, match=message):
        nx.blend([members[0], other_run])


def test_blend_rejects_warm_start_that_trained_on_held_out_events(members):
    warm_start_lengths = np.zeros(len(SEQUENCES), np.int64)
    warm_start_lengths[0] = HISTORY_LENGTH - 1  # includes the first user's validation event
    with pytest.raises(nx.UserError, match="in its split"):
        nx.blend([members[0], dataclasses.replace(members[1], warm_start_lengths=warm_start_lengths)])


def test_train_rejects_refit_of_blend_before_writing(blended, tmp_path):
    with pytest.raises(nx.UserError, match="train its members"):
        nx.train(blended.data, blended.refit_config(), tmp_path / "refit")
    assert not (tmp_path / "refit").exists()


def test_model_flag_must_name_member_of_blend(blended):
    check_run_uses_models(blended, "markov", "transrec")
    with pytest.raises(nx.UserError, match="--model=atm"):
        check_run_uses_models(blended, "markov", "atm")
