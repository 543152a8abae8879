"""Ranking metrics.

`hit_rate`, `ndcg` and `mrr` are for one target per user. Each maps 1-based `ranks` `[...]` and a cutoff `k` to one
value per user `[...]`, in NumPy or under `jax.jit`. `per_user` also takes several targets per user. A target that
cannot be recommended has rank infinity.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


def hit_rate[Ranks: (np.ndarray, jax.Array)](ranks: Ranks, k: int) -> Ranks:
    """Returns HR@k `[...]`: 1 where `ranks` `[...]` is at most `k`, and else 0.

    >>> hit_rate(np.array([1, 10, 11]), 10).tolist()
    [1.0, 1.0, 0.0]
    """
    return (ranks <= k) * 1.0


def ndcg[Ranks: (np.ndarray, jax.Array)](ranks: Ranks, k: int) -> Ranks:
    """Returns NDCG@k `[...]`: 1 / log2(rank + 1) where `ranks` `[...]` is at most `k`, and else 0.

    >>> ndcg(np.array([1, 3, 11]), 10).tolist()
    [1.0, 0.5, 0.0]
    """
    array_namespace = ranks.__array_namespace__()
    return hit_rate(ranks, k) / array_namespace.log2(ranks + 1)


def mrr[Ranks: (np.ndarray, jax.Array)](ranks: Ranks, k: int) -> Ranks:
    """Returns MRR@k `[...]`: 1 / rank where `ranks` `[...]` is at most `k`, and else 0.

    >>> mrr(np.array([1, 4, np.inf]), 10).tolist()
    [1.0, 0.25, 0.0]
    """
    return hit_rate(ranks, k) / ranks


def per_user[Ranks: (np.ndarray, jax.Array)](
    ranks: Ranks, cutoffs: Iterable[int], target_offsets: np.ndarray | None = None
) -> dict[str, Ranks]:
    """Computes every metric at every cutoff.

    For a user whose n targets have the ranks r_1 < ... < r_n, with sums over the i for which r_i <= k:

        hr = [r_1 <= k]
        mrr = hr / r_1
        ndcg = sum 1 / log2(r_i + 1), divided by its value for r_i = i
        recall = sum 1 / n
        precision = sum 1 / k
        map = sum (i / r_i) / n

    Args:
        ranks: the 1-based rank of each target: `[...]` for one target per user, and else a NumPy array `[targets]`.
        cutoffs: the values of k.
        target_offsets: `[users + 1]`, where each user's one or more targets start in `ranks`.

    Returns:
        One value per user, under names such as "ndcg@10".

    Examples:
        >>> values = per_user(np.array([4.0, 1.0, 12.0]), [10], target_offsets=np.array([0, 3]))
        >>> values["precision@10"].tolist(), values["map@10"].tolist()  # (1/1 + 2/4) / 3
        ([0.2], [0.5])
    """
    values: dict[str, Ranks] = {}
    for k in cutoffs:
        if target_offsets is None:
            values_at_k = _compute_for_one_target(ranks, k)
        else:
            values_at_k = _compute_for_many_targets(np.asarray(ranks), k, target_offsets)
        values |= {f"{name}@{k}": value for name, value in values_at_k.items()}
    return values


def _compute_for_one_target(ranks: Any, k: int) -> dict[str, Any]:
    hits = hit_rate(ranks, k)
    reciprocal_ranks = mrr(ranks, k)
    return {
        "hr": hits,
        "ndcg": ndcg(ranks, k),
        "mrr": reciprocal_ranks,
        "recall": hits,
        "precision": hits / k,
        "map": reciprocal_ranks,
    }


def _compute_for_many_targets(ranks: np.ndarray, k: int, target_offsets: np.ndarray) -> dict[str, Any]:
    """Combines the single-target values of each user's targets."""
    starts = target_offsets[:-1]
    target_counts = np.diff(target_offsets)
    user_indices = np.repeat(np.arange(len(starts)), target_counts)
    sorted_ranks = ranks[np.lexsort((ranks, user_indices))]
    ideal_ranks = np.arange(1, len(ranks) + 1) - starts[user_indices]
    values = _compute_for_one_target(sorted_ranks, k)
    return {
        "hr": values["hr"][starts],
        "ndcg": np.add.reduceat(values["ndcg"], starts) / np.add.reduceat(ndcg(ideal_ranks, k), starts),
        "mrr": values["mrr"][starts],
        "recall": np.add.reduceat(values["recall"], starts) / target_counts,
        "precision": np.add.reduceat(values["hr"], starts) / k,
        "map": np.add.reduceat(ideal_ranks * values["map"], starts) / target_counts,
    }
