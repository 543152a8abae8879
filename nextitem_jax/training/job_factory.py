"""The one dispatch on the kind of model."""

from collections.abc import Sequence

import jax

from nextitem_jax.config import Config
from nextitem_jax.data.splits import Split
from nextitem_jax.errors import UserError
from nextitem_jax.training.gradient_job import GradientJob
from nextitem_jax.training.job import ClosedFormJob, Job


def create_job(split: Split, config: Config, devices: Sequence[jax.Device] | None = None) -> Job:
    """Returns the job that fits `config.model` to `split`. The arguments are those of `Job`."""
    if config.model.member_models:
        raise UserError("A blend cannot be trained: train its members, and blend the new runs.")
    job_class = GradientJob if config.model.is_gradient_trained else ClosedFormJob
    return job_class(split, config, devices)
