"""Small datasets in which several events of a user have one timestamp."""

import itertools

import numpy as np

import nextitem_jax as nx

START_TIME = 1_700_000_000
DAY = 86_400


def make_basket_rows(user_count=60, item_count=40, max_basket_size=4, seed=0):
    """Returns (user, item, time) rows in which each user has 1 to 7 baskets of distinct random items."""
    rng = np.random.default_rng(seed)
    return [
        (f"u{user}", f"i{item}", START_TIME + day * DAY + user)
        for user in range(user_count)
        for day in range(rng.integers(1, 8))
        for item in rng.permutation(item_count)[: rng.integers(1, max_basket_size + 1)]
    ]


def to_dataset(rows):
    return nx.Interactions.from_events(*map(list, zip(*rows, strict=True)))


def group_baskets(rows):
    """Returns each user's baskets as sets of item IDs, oldest first."""
    baskets = {}
    for (user, _), basket_rows in itertools.groupby(sorted(rows, key=get_basket_key), get_basket_key):
        baskets.setdefault(user, []).append({item for _, item, _ in basket_rows})
    return baskets


def get_basket_key(row):
    return row[0], row[2]
