"""The jitted ranking kernel. It depends on no model, only on a function that scores queries against items.

It processes tiles of users x items, so its memory does not grow with either. A scorer is a pytree that can be called
as `score(queries [n, ...], items) -> [n, k]`, where `items` is either shared `[k]` or per query `[n, k]`.
`jax.tree_util.Partial(function, parameters)` is one.

>>> import jax
>>> import numpy as np
>>> keys = np.array([[0.0], [1.0], [3.0], [2.0]])  # row 0 is padding
>>> score = jax.tree_util.Partial(lambda keys, queries, items: queries @ keys[items].T, keys)
>>> queries = np.array([[1.0], [-1.0]])
>>> items, scores = top_k(score, queries, 2, num_items=3)
>>> items.tolist()
[[2, 3], [1, 3]]
>>> target_ranks(score, queries, np.array([1, 1]), num_items=3).tolist()
[3.0, 1.0]
"""

from nextitem_jax.ranking.ranks import contains, sampled_ranks, target_ranks
from nextitem_jax.ranking.top_items import top_k

__all__ = ["contains", "sampled_ranks", "target_ranks", "top_k"]
