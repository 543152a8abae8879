"""Two baselines that count recent demand, and a user's own events."""

from typing import ClassVar, override

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from nextitem_jax.data.histories import Histories
from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import Variables
from nextitem_jax.models.counts import Popular, make_popularity_variables
from nextitem_jax.models.scoring import Boosted, Queries
from nextitem_jax.models.transition_counts import compute_event_ages
from nextitem_jax.models.windows import in_window, window
from nextitem_jax.validation import Positive, Size

_MAX_TIE_BREAKER = 0.5  # under the score of one event


class RecentPopular(Popular):
    """The same ranking for all users, by recent demand.

        s_j = sum of 2^(-a / half_life) over the training events of item j

    The age a of an event is the fraction of all training events that are later. Without timestamps, it is that
    fraction within the event's own history.

    Attributes:
        half_life: the age at which an event counts half.
    """

    half_life: Positive = 0.05

    @nn.nowrap
    @override
    def compute_variables(self, histories: Histories) -> Variables:
        weights = 0.5 ** (compute_event_ages(histories) / self.half_life)
        if histories.target_weights is not None:
            weights *= histories.target_weights
        return make_popularity_variables(np.bincount(histories.items, weights, self.num_items + 1))


class UserFrequency(Popular):
    """Each user's own most frequent items: s_j is the number of events of item j in the user's history.

    Popularity, scaled to at most 0.5, breaks ties. It is the table `count`. If rankings exclude seen items, this model
    ranks like `Popular`.

    Attributes:
        max_length: the maximum number of recent events that are counted.
    """

    max_length: Size = 1000

    reads_order: ClassVar[bool] = False

    @property
    @override
    def max_history(self) -> int:
        return self.max_length

    @property
    @override
    def boosts(self) -> bool:
        return True

    @nn.nowrap
    @override
    def compute_variables(self, histories: Histories) -> Variables:
        popularity = histories.sum_target_weights(self.num_items)
        return make_popularity_variables(_MAX_TIE_BREAKER * popularity / popularity.max())

    @override
    def encode(self, row: Batch, *, train: bool = False) -> Queries:
        window_size = min(self.max_length, len(row.items))
        is_counted = in_window(row, window_size)
        return Boosted(jnp.ones((len(row.items), 1)), window(row.items, window_size), is_counted.astype(jnp.float32))
