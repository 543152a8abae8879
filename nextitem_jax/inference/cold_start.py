"""User embeddings for cold users, whom a model has not trained on.

A ridge regression, fitted on trained users, predicts a user's embeddings from the mean embedding of their recent
items. It shrinks to the mean user where items are uninformative, and it stores nothing about an individual user.
"""

import dataclasses
from typing import Self

import jax
import numpy as np
import scipy.sparse

from nextitem_jax.data.histories import Prefixes
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.variables import list_tables

RECENT_ITEM_COUNT = 50

_MAX_SAMPLE_SIZE = 20_000
_RIDGE_COEFFICIENT = 0.1  # per sample, on standardized features


@dataclasses.dataclass(frozen=True, eq=False)
class ColdStartRegressor:
    """Predicts a row of each user table as its intercept plus the mean coefficient of the user's recent items.

    Attributes:
        item_coefficients: for each user table, `[num_items + 1, row size]`.
        intercepts: for each user table, the mean row.
    """

    item_coefficients: dict[str, np.ndarray]
    intercepts: dict[str, np.ndarray]

    @classmethod
    def fit(cls, model: Model, variables: Variables, trained_histories: Prefixes) -> Self:
        """Fits the regression.

        Args:
            model: a sized model.
            variables: its trained variables.
            trained_histories: the training events of the users who had a target.

        Returns:
            The regressor, which is empty for a model without user tables.
        """
        user_table_names = list_tables(model, "users")
        if not user_table_names:
            return cls({}, {})
        tables = jax.device_get(variables["tables"])
        item_tables = [tables[name].reshape(model.num_items + 1, -1) for name in list_tables(model, "items")]
        sample = trained_histories[:: len(trained_histories) // _MAX_SAMPLE_SIZE + 1]
        pooling_matrix = _make_pooling_matrix(sample, model.num_items)
        no_features = np.zeros((len(sample), 0))  # for a model without item tables
        features = np.hstack([no_features, *(pooling_matrix @ table for table in item_tables)])
        feature_mean = features.mean(0)
        feature_std = features.std(0) + 1e-9
        standardized = (features - feature_mean) / feature_std
        gram = standardized.T @ standardized + _RIDGE_COEFFICIENT * len(sample) * np.eye(len(feature_mean))
        table_boundaries = np.cumsum([table.shape[1] for table in item_tables])

        item_coefficients = {}
        intercepts = {}
        for name in user_table_names:
            targets = tables[name][sample.users].reshape(len(sample), -1)
            weights = (np.linalg.solve(gram, standardized.T @ targets) / feature_std[:, None]).astype(np.float32)
            # The model is linear, so the weights can be applied to each item before pooling.
            coefficients = np.zeros((model.num_items + 1, targets.shape[1]), np.float32)
            coefficients -= np.float32(feature_mean @ weights)
            for table, table_weights in zip(item_tables, np.split(weights, table_boundaries), strict=False):
                coefficients += table @ table_weights
            item_coefficients[name] = coefficients
            intercepts[name] = targets.mean(0).reshape(tables[name].shape[1:])
        return cls(item_coefficients, intercepts)

    def predict_rows(self, histories: Prefixes) -> dict[str, np.ndarray]:
        """Returns `[histories, ...]` for each user table. An empty history gets the mean user."""
        rows = {}
        for name, coefficients in self.item_coefficients.items():
            pooled = _make_pooling_matrix(histories, len(coefficients) - 1) @ coefficients
            rows[name] = self.intercepts[name] + pooled.reshape(-1, *self.intercepts[name].shape)
        return rows


def _make_pooling_matrix(histories: Prefixes, num_items: int) -> scipy.sparse.csr_array:
    """Returns `[histories, num_items + 1]`, whose product with a table averages each history's recent items."""
    offsets, items = histories.get_recent_items(RECENT_ITEM_COUNT)
    lengths = np.diff(offsets)
    weights = 1 / np.repeat(lengths, lengths).astype(np.float32)
    return scipy.sparse.csr_array((weights, items, offsets), (len(histories), num_items + 1))
