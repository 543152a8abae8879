"""Ranks held-out targets, in the whole catalogue or against sampled negatives."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax import ranking, sampling
from nextitem_jax.data.held_out import HeldOut
from nextitem_jax.data.histories import make_pair_keys, merge_item_sets
from nextitem_jax.data.splits import Split
from nextitem_jax.devices import select_devices
from nextitem_jax.evaluation.list_metrics import LIST_LENGTH, MAX_USER_COUNT, compute_list_metrics
from nextitem_jax.evaluation.results import EvaluationResult
from nextitem_jax.inference.query_encoder import QueryEncoder, make_query_encoder
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.ragged import RaggedArray, argsort_by_keys, count_occurrences, count_prior_duplicates
from nextitem_jax.settings import Evaluation
from nextitem_jax.storage_format import EvaluationProtocol

# Each target is ranked with its own copy of its user's query and seen items, and these bound the copies in memory.
_TARGETS_PER_GROUP = 2**16
_SEEN_ITEMS_PER_GROUP = 2**25


class Evaluator:
    """Ranks held-out targets. It caches what does not depend on the model, so reuse it across epochs.

    Args:
        split: the split that the model was trained on.
        held_out: `split.validation` or `split.test`, or a subset of either.
        settings: the protocol.
        devices: the devices that divide the users; by default all.
    """

    def __init__(
        self, split: Split, held_out: HeldOut, settings: Evaluation, devices: Sequence[jax.Device] | None = None
    ) -> None:
        self.split = split
        self.held_out = held_out
        self.settings = settings
        self.devices = select_devices(devices)
        self.exclude_seen = settings.excludes_seen(split)
        self._group_offsets = _divide_into_groups(held_out)
        # Only the first group is cached, to bound memory. It usually holds every user.
        self.first_group = _UserGroup(held_out[: self._group_offsets[1]], split.num_items, settings.negatives)

    def __call__(self, model: Model, variables: Variables) -> EvaluationResult:
        """Returns the ranks of the targets under a sized `model` with `variables`."""
        encoder = make_query_encoder(model, variables, self.split.train, self.devices)
        ranks = np.concatenate([self._compute_ranks(encoder, group) for group in self._iterate_groups()])
        return EvaluationResult(
            users=self.held_out.users,
            ranks=ranks,
            cutoffs=self.settings.cutoffs,
            target_offsets=self.held_out.targets.offsets,
            is_repeat=self._is_repeat_target,
            is_cold=self._is_cold_target,
        )

    def compute_list_metrics(self, model: Model, variables: Variables) -> dict[str, float]:
        """Returns the coverage, novelty and intra-list diversity of the top 10 items of up to 50,000 users."""
        sample = self.held_out[:: len(self.held_out) // MAX_USER_COUNT + 1]
        encoder = make_query_encoder(model, variables, self.split.train, self.devices)
        excluded = sample.get_seen_items() if self.exclude_seen else None
        items, _ = encoder.compute_top_k(sample, LIST_LENGTH, excluded=excluded)
        return compute_list_metrics(items, self.split)

    def describe_protocol(self) -> EvaluationProtocol:
        """Returns the facts that decide whether these metrics are comparable with others."""
        return self.split.metadata | {
            "ranking": "sampled" if self.settings.negatives else "full",
            "negatives": self.settings.negatives or None,
            "exclude_seen": self.exclude_seen,
            "ties": "against the target",
            "items": self.split.num_items,
            "users": len(self.held_out),
            "targets": len(self.held_out.targets.values),
            "unseen_target_share": float(self._is_cold_target.mean()),
            "repeated_target_share": float(self._is_repeat_target.mean()),
        }

    @functools.cached_property
    def _is_repeat_target(self) -> np.ndarray:
        return np.concatenate([group.is_repeat_target for group in self._iterate_groups()])

    @functools.cached_property
    def _is_cold_target(self) -> np.ndarray:
        return self.split.item_counts[self.held_out.targets.values] == 0

    @functools.cached_property
    def _items_by_popularity(self) -> np.ndarray:
        return 1 + np.argsort(-self.split.item_counts[1:], stable=True)

    def _iterate_groups(self) -> Iterator[_UserGroup]:
        yield self.first_group
        for start, stop in zip(self._group_offsets[1:-1], self._group_offsets[2:], strict=True):
            yield dataclasses.replace(self.first_group, held_out=self.held_out[start:stop])

    def _compute_ranks(self, encoder: QueryEncoder, group: _UserGroup) -> np.ndarray:
        """Returns the rank `[targets]` of each target of the group, in a list that holds all its user's targets."""
        targets = group.held_out.targets
        is_ranked = targets.values > 0
        if self.exclude_seen:
            is_ranked &= ~group.is_repeat_target
        ranks = np.full(len(targets.values), np.inf)
        if is_ranked.any():
            rows = targets.row_indices[is_ranked]
            queries = jax.tree.map(lambda leaf: leaf[rows], encoder(group.held_out))
            rank_targets = self._rank_in_sample if self.settings.negatives else self._rank_in_catalogue
            ranks[is_ranked] = rank_targets(encoder, group, queries, rows, targets.values[is_ranked])
        return ranks

    def _rank_in_catalogue(
        self, encoder: QueryEncoder, group: _UserGroup, queries: Any, rows: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        max_cutoff = max(self.settings.cutoffs)
        other_target_counts = np.bincount(rows)[rows] - 1
        ranks = ranking.target_ranks(
            encoder.scorer,
            queries,
            targets,
            num_items=group.num_items,
            excluded=group.seen_items.take_rows(rows) if self.exclude_seen else None,
            max_rank=max_cutoff + other_target_counts,  # tied targets can move up by that many ranks
            order=None if encoder.model.prefers_item_order else self._items_by_popularity,
            devices=self.devices,
        )
        # Targets with equal scores all have the last of their ranks, so they are spread over the ranks before it.
        is_finite = np.isfinite(ranks)
        ranks[is_finite] -= count_prior_duplicates(rows[is_finite], ranks[is_finite].astype(np.int64))
        return np.where(ranks > max_cutoff, np.inf, ranks)

    def _rank_in_sample(
        self, encoder: QueryEncoder, group: _UserGroup, queries: Any, rows: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        ranks = ranking.sampled_ranks(encoder.scorer, queries, targets, group.negatives[rows], devices=self.devices)
        # Each rank counts only negatives, so the user's better targets are added.
        order = argsort_by_keys(rows, ranks.astype(np.int64))
        ranks[order] += count_prior_duplicates(rows[order])
        return ranks


@dataclasses.dataclass(frozen=True, eq=False)
class _UserGroup:
    """The held-out users that are ranked together, with their model-independent arrays."""

    held_out: HeldOut
    num_items: int
    num_negatives: int

    @functools.cached_property
    def seen_items(self) -> RaggedArray:
        return self.held_out.get_seen_items()

    @functools.cached_property
    def is_repeat_target(self) -> np.ndarray:
        targets = self.held_out.targets
        seen_keys = make_pair_keys(self.seen_items.row_indices, self.seen_items.values)  # sorted
        target_keys = make_pair_keys(targets.row_indices, targets.values)
        return count_occurrences(target_keys, seen_keys) > 0

    @functools.cached_property
    def negatives(self) -> np.ndarray:
        """`[users, negatives]`: distinct, neither seen nor targets, and independent of the model and the seed."""
        known_targets = self.held_out.targets.filter_values(self.held_out.targets.values > 0)
        sampler = sampling.make_sampler(self.num_items, excluded=merge_item_sets(self.seen_items, known_targets))
        return jax.device_get(_sample_candidates(sampler, jax.device_put(self.held_out.users), self.num_negatives))


def _divide_into_groups(held_out: HeldOut) -> list[int]:
    """Returns the offsets of consecutive groups of users, each near the limit of targets or of seen items."""
    target_counts = np.diff(held_out.targets.offsets)
    sizes = target_counts * np.maximum(1 / _TARGETS_PER_GROUP, held_out.lengths / _SEEN_ITEMS_PER_GROUP)
    group_indices = (np.cumsum(sizes) - sizes).astype(np.int64)
    return [0, *(np.flatnonzero(np.diff(group_indices)) + 1), len(held_out)]


@functools.partial(jax.jit, static_argnums=2)
def _sample_candidates(sampler: sampling.Sampler, users: jax.Array, count: int) -> jax.Array:
    """Returns `[users, count]`. The key depends only on the user, so grouping changes no sample."""

    def sample_for_user(index: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(0), users[index])
        return sampling.draw_distinct_unseen(key, sampler, index + 1, count)

    return jax.lax.map(sample_for_user, jnp.arange(len(users)), batch_size=1024)
