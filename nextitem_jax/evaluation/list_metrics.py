"""Properties of top-K recommendations other than their accuracy."""

import numpy as np
import scipy.sparse

from nextitem_jax.data.splits import Split

LIST_LENGTH = 10
MAX_USER_COUNT = 50_000

_MAX_DIVERSITY_LIST_COUNT = 1000


def compute_list_metrics(items: np.ndarray, split: Split) -> dict[str, float]:
    """Measures recommendations against the training events.

    Args:
        items: `[users, k]`, each user's recommended items, padded with 0.
        split: the split that the model was trained on.

    Returns:
        `coverage@10`, the fraction of the catalogue that some user is recommended. `novelty@10`, the mean
        self-information -log2 p_j in bits, where p_j is item j's add-one smoothed fraction of the training events.
        `diversity@10`, the mean cosine distance between the sets of training users of two items of one list.
    """
    recommended = items[items > 0]
    probabilities = (split.item_counts + 1) / (split.item_counts.sum() + split.num_items)
    return {
        f"coverage@{LIST_LENGTH}": len(np.unique(recommended)) / split.num_items,
        f"novelty@{LIST_LENGTH}": float(-np.log2(probabilities[recommended]).sum() / max(len(recommended), 1)),
        f"diversity@{LIST_LENGTH}": _compute_diversity(items[:: len(items) // _MAX_DIVERSITY_LIST_COUNT + 1], split),
    }


def _compute_diversity(items: np.ndarray, split: Split) -> float:
    """Returns the mean over lists with two or more items, or 0 if there is none."""
    offsets, seen_items = split.train[:: len(split.train) // MAX_USER_COUNT + 1].item_sets()
    user_counts = np.bincount(seen_items, minlength=split.num_items + 1)
    shape = (len(offsets) - 1, split.num_items + 1)
    unit_vectors = scipy.sparse.csr_array((user_counts[seen_items] ** -0.5, seen_items, offsets), shape).T.tocsr()
    diversities = []
    for padded_list in items:
        vectors = unit_vectors[padded_list[padded_list > 0]]
        cosines = (vectors @ vectors.T).toarray()
        if len(cosines) > 1:
            diversities.append(1 - cosines[np.triu_indices(len(cosines), 1)].mean())
    return float(np.mean(diversities)) if diversities else 0.0
