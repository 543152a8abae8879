"""A synthetic dataset with planted high-order structure, so that the first command needs no download."""

import numpy as np

from nextitem_jax.data.interactions import Interactions
from nextitem_jax.ragged import concatenate_ranges

# The probability that the next item is noise (lag 0), or is determined by the item 1, 2 or 3 steps back.
_LAG_PROBABILITIES = (0.1, 0.4, 0.3, 0.2)
_MIN_HISTORY_LENGTH = 8
_MAX_HISTORY_LENGTH = 24


def demo_data(*, num_users: int = 1000, num_items: int = 500, seed: int = 0) -> Interactions:
    """Generates histories of 8 to 24 events, in which each lag has its own hidden table of successors.

    A model that reads only the newest item can explain 40% of the events; one that reads three items, 90%.

    Args:
        num_users: the number of histories.
        num_items: the number of items to sample from.
        seed: the random seed.

    Returns:
        The dataset, without timestamps.
    """
    rng = np.random.default_rng(seed)
    lengths = rng.integers(_MIN_HISTORY_LENGTH, _MAX_HISTORY_LENGTH + 1, num_users)
    max_length = lengths.max()
    successors = np.stack([rng.permutation(num_items) for _ in _LAG_PROBABILITIES])
    items = rng.integers(num_items, size=(num_users, max_length))
    users = np.arange(num_users)
    for step in range(1, max_length):
        lags = np.minimum(rng.choice(len(_LAG_PROBABILITIES), num_users, p=_LAG_PROBABILITIES), step)
        planted_items = successors[lags, items[users, step - lags]]
        items[:, step] = np.where(lags > 0, planted_items, items[:, step])
    event_items = items.ravel()[concatenate_ranges(users * max_length, lengths)]
    return Interactions.from_events(np.repeat(users, lengths), event_items, source="built-in synthetic demo")
