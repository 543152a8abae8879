"""Builds an ensemble of finished runs, with mixing parameters that are fitted on validation targets."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.config import Config
from nextitem_jax.data.histories import make_pair_keys
from nextitem_jax.devices import map_blocks
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike
from nextitem_jax.inference.query_encoder import make_query_encoder
from nextitem_jax.inference.scorers import ModelScorer
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.blend import Blend, merge_member_variables
from nextitem_jax.ranking.tiles import iterate_blocks
from nextitem_jax.runs.description import apply_stored_settings
from nextitem_jax.runs.run import Run
from nextitem_jax.runs.train import run_job
from nextitem_jax.training.job import ClosedFormJob

MAX_MEMBER_COUNT = 32

_CANDIDATES_PER_MEMBER = 50
_MAX_SCORE_COUNT = 2**26  # over all members, users and candidates; users are subsampled to stay under it
_SCORES_PER_BLOCK = 2**16
_LOG_PARAMETER_BOUNDS = (-12, 6)


def blend(runs: Sequence[Run], workdir: PathLike | None = None, *, devices: Sequence[jax.Device] | None = None) -> Run:
    """Builds an ensemble, and tests it once.

    Args:
        runs: 2 to 32 tested runs with the same data, split and treatment of seen items.
        workdir: the run directory; by default nothing is saved.
        devices: the devices to use; by default all.

    Returns:
        A run that scores with a weighted sum of all of `runs`, and holds a copy of their variables.
    """
    config = apply_stored_settings(make_blend_config(runs), workdir)
    job = _BlendJob(runs, config, devices)
    return run_job(job, runs[0].data, workdir, warm_start_lengths=runs[0].warm_start_lengths)


def make_blend_config(runs: Sequence[Run]) -> Config:
    """Returns the settings of the blend of `runs`, under the first run's protocol. Raises if they cannot be blended."""
    if not 2 <= len(runs) <= MAX_MEMBER_COUNT:
        raise UserError(f"`runs` must hold 2 to {MAX_MEMBER_COUNT} runs, got {len(runs)}.")
    first_run = runs[0]
    for ordinal, run in enumerate(runs, 1):
        if "validation" not in run.metrics:
            raise UserError(f"Run {ordinal} of `runs` is unfinished or has no validation events: blend tested runs.")
        difference = _find_protocol_difference(run, first_run)
        if difference is not None:
            raise UserError(
                f"Run {ordinal} of `runs` differs from run 1 in its {difference}: "
                "blend runs of one dataset and protocol."
            )
    model = Blend(members=tuple(run.config.model for run in runs), sources=tuple(run.fingerprint for run in runs))
    return Config.for_model(
        model,
        evaluation=dataclasses.asdict(first_run.config.evaluation),
        splitting=dataclasses.asdict(first_run.config.splitting),
    )


def fit_mixing_parameters(
    model: Model, scores: np.ndarray, is_valid: np.ndarray, is_target: np.ndarray
) -> dict[str, np.ndarray]:
    """Minimizes the cross-entropy of the targets among their candidates.

    Args:
        model: a `Blend`.
        scores: `[members, users, candidates]`.
        is_valid: `[users, candidates]`, false for padding.
        is_target: `[users, candidates]`, true at least once per user.

    Returns:
        The positive mixing parameters `weights` and `smoothing`, both `[members]`.
    """
    from scipy.optimize import minimize  # the import takes 0.2 s, and only blending needs it

    member_count = len(scores)
    score_stds = np.sqrt(scores.var(-1, where=is_valid).mean(-1)) + 1e-12
    weight_scales = np.where([member.scores_are_counts for member in model.member_models], 1, score_stds)

    def decode_parameters(log_parameters: jax.Array) -> dict[str, jax.Array]:
        # Parameters are relative to each member's standard deviation, so one start and one range suit any scale.
        weights, smoothing = jnp.exp(log_parameters).reshape(2, member_count)
        return {"weights": weights / weight_scales / member_count, "smoothing": smoothing * score_stds}

    @jax.jit
    @jax.value_and_grad
    def compute_loss(
        log_parameters: jax.Array, scores: jax.Array, is_valid: jax.Array, is_target: jax.Array
    ) -> jax.Array:
        blended = model.mix_scores(decode_parameters(log_parameters), list(scores))
        return (jax.nn.logsumexp(blended, -1, where=is_valid) - blended.mean(-1, where=is_target)).mean()

    device_arrays = jax.device_put((scores, is_valid, is_target))
    solution = minimize(
        lambda log_parameters: jax.device_get(compute_loss(log_parameters, *device_arrays)),
        np.zeros(2 * member_count),
        jac=True,
        bounds=[_LOG_PARAMETER_BOUNDS] * (2 * member_count),
    )
    return jax.device_get(decode_parameters(jnp.asarray(solution.x)))


class _BlendJob(ClosedFormJob):
    """Fits the mixing parameters of a blend of `runs`."""

    def __init__(self, runs: Sequence[Run], config: Config, devices: Sequence[jax.Device] | None) -> None:
        super().__init__(runs[0].split, config, devices)
        self._runs = runs
        self.prior_seconds = sum(sum(run.metrics["epoch_seconds"]) for run in runs)

    def compute_variables(self) -> Variables:
        """Maximizes the likelihood of the validation targets among the items that some member recommends.

        Only the top of a ranking affects the metrics, so users whose target no member recommends are excluded.
        """
        held_out = self.evaluator.held_out
        candidates = self._collect_candidates()
        candidate_keys = make_pair_keys(np.arange(len(held_out))[:, None], candidates)
        is_target = np.isin(candidate_keys, make_pair_keys(held_out.targets.row_indices, held_out.targets.values))
        users = np.flatnonzero(is_target.any(1))
        if len(users) == 0:
            raise UserError(
                "No run of `runs` recommends any validation target, so nothing can be fitted: train longer."
            )
        score_count = len(users) * candidates.shape[1] * len(self._runs)
        users = users[:: score_count // _MAX_SCORE_COUNT + 1]

        member_variables = [run.variables for run in self._runs]
        ones = np.ones(len(self._runs), np.float32)
        unfitted_variables = merge_member_variables(member_variables, {"weights": ones, "smoothing": ones})
        encoder = make_query_encoder(self.model, unfitted_variables, self.split.train, self.devices)
        block_size = max(_SCORES_PER_BLOCK // candidates.shape[1], 1)
        blocks = iterate_blocks((encoder(held_out[users]), candidates[users]), block_size)
        padded_scores = np.concatenate(list(map_blocks(_score_members, encoder.scorer, blocks, self.devices)), 1)
        scores = padded_scores[:, : len(users)]
        mixing = fit_mixing_parameters(self.model, scores, candidates[users] > 0, is_target[users])
        return merge_member_variables(member_variables, mixing)

    def _collect_candidates(self) -> np.ndarray:
        """Returns `[users, candidates]`: the union of the members' recommendations, with 0 for each duplicate."""
        held_out = self.evaluator.held_out
        excluded = held_out.get_seen_items() if self.evaluator.exclude_seen else None
        recommendations = []
        for run in self._runs:
            encoder = make_query_encoder(run.model, run.variables, self.split.train, self.devices)
            items, _ = encoder.compute_top_k(held_out, _CANDIDATES_PER_MEMBER, excluded=excluded)
            recommendations.append(items)
        sorted_items = np.sort(np.hstack(recommendations))
        return np.where(np.diff(sorted_items, prepend=0) > 0, sorted_items, 0)


def _find_protocol_difference(run: Run, other: Run) -> str | None:
    """Names what makes two runs unsafe to blend. Under different splits, one could have trained on the test events."""
    if (run.data.fingerprint, run.data.event_type_names) != (other.data.fingerprint, other.data.event_type_names):
        return "data"
    if run.config.splitting != other.config.splitting:
        return "split"
    if not np.array_equal(run.split.train.lengths, other.split.train.lengths):
        return "split"
    if run.exclude_seen != other.exclude_seen:
        return "treatment of seen items"
    return None


def _score_members(scorer: ModelScorer, block: tuple[Any, jax.Array]) -> jax.Array:
    """Returns `[members, users, candidates]` for a block of queries and candidates."""
    member_scores: Any = scorer.model.apply(scorer.variables, *block, method="score_members")
    return jnp.stack(member_scores)
