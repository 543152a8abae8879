"""The dispatch on the kind of model, and the stopping rule."""

import jax
import pytest
from helpers import make_quick_config, make_random_sequences

import nextitem_jax as nx
from nextitem_jax.models.blend import Blend
from nextitem_jax.training.gradient_job import GradientJob
from nextitem_jax.training.job import ClosedFormJob
from nextitem_jax.training.job_factory import create_job

SPLIT = nx.leave_one_out(nx.Interactions.from_sequences(make_random_sequences()))


@pytest.mark.parametrize(
    ("name", "job_class"),
    [("atm", GradientJob), ("auto", GradientJob), ("popular", ClosedFormJob), ("markov", ClosedFormJob)],
)
def test_create_job_selects_class_by_model_kind(name, job_class):
    assert type(create_job(SPLIT, nx.Config.for_model(name))) is job_class


def test_create_job_rejects_blend():
    with pytest.raises(nx.UserError, match="train its members"):
        create_job(SPLIT, nx.Config.for_model(Blend(members=(nx.Fmc(), nx.Markov()))))


def test_closed_form_job_records_one_epoch_without_loss():
    variables, progress = create_job(SPLIT, nx.Config.for_model("popular"), jax.devices()[:1]).fit()
    assert variables["tables"]
    assert progress.losses == []
    assert [metrics["epoch"] for metrics in progress.validations] == [1]


@pytest.mark.parametrize(
    ("patience", "curve", "expected_epoch", "expected_reason"),
    [
        pytest.param(4, [0.1] * 6, 6, "patience", id="a tie is no improvement"),
        pytest.param(3, [0.1] * 6, 6, "patience", id="the window ends between validation passes"),
        pytest.param(4, [0.1, 0.1, 0.2, 0.1, 0.1, 0.9], 10, "patience", id="an improvement restarts the window"),
        pytest.param(6, [0.3, 0.1, 0.2, 0.25, 0.9, 0.9], 8, "patience", id="the window starts at the best epoch"),
        pytest.param(6, [0.1, 0.1, 0.1, 0.2, 0.2, 0.2], 12, "epochs", id="a shorter plateau does not stop training"),
    ],
)
def test_get_stop_reason_follows_validation_curve(patience, curve, expected_epoch, expected_reason):
    job = create_job(SPLIT, make_quick_config(training={"epochs": 12, "validate_every": 2, "patience": patience}))
    progress = job.create_progress()
    remaining_values = iter(curve)
    while job.get_stop_reason(progress) is None:
        progress.add_chunk(loss_sum=1.0, seconds=1.0, targets_per_epoch=1)
        if progress.epoch_count % 2 == 0:
            progress.scheduled_validations.append({"epoch": progress.epoch_count, "ndcg@50": next(remaining_values)})
    assert progress.epoch_count == expected_epoch
    assert job.get_stop_reason(progress) == expected_reason
