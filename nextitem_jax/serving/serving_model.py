"""Everything that recommending needs from a run, without its events, settings or directory."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from nextitem_jax.data.interactions import Ties
from nextitem_jax.data.vocabulary import Vocabulary
from nextitem_jax.inference.cold_start import ColdStartRegressor
from nextitem_jax.inference.query_encoder import QueryEncoder, find_trained_users
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.counts import Popular, make_popularity_variables
from nextitem_jax.runs.run import Run


@dataclasses.dataclass(frozen=True, eq=False)
class ServingModel:
    """A trained model with its vocabularies. It holds no event, so `Recommender` needs a history with each request.

    Attributes:
        model: a sized model.
        variables: its trained variables.
        user_vocabulary: the IDs of the rows of the user tables.
        item_vocabulary: the IDs of the rows of the item tables.
        event_type_names: the event types, in the order of the model's indices.
        ties: the protocol that the model was trained for, which orders the events of a dataset.
        item_counts: `[num_items + 1]`, training events per item. They rank items for a request with no known input.
        exclude_seen: whether recommendations exclude the items of a request's history.
        trained_user_mask: `[num_users + 1]`, true for the users whose embeddings were trained.
        cold_start_regressor: predicts the embeddings of all other users.
    """

    model: Model
    variables: Variables
    user_vocabulary: Vocabulary
    item_vocabulary: Vocabulary
    event_type_names: tuple[str, ...]
    ties: Ties | None
    item_counts: np.ndarray
    exclude_seen: bool
    trained_user_mask: np.ndarray
    cold_start_regressor: ColdStartRegressor

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Extracts the serving model of a run, or of its refit if it has one."""
        run = run.serving_run
        train = run.split.train
        trained_user_mask = find_trained_users(run.model, train)
        return cls(
            model=run.model,
            variables=run.variables,
            user_vocabulary=run.data.user_vocabulary,
            item_vocabulary=run.data.item_vocabulary,
            event_type_names=run.data.event_type_names,
            ties=run.config.splitting.ties,
            item_counts=run.split.item_counts,
            exclude_seen=run.exclude_seen,
            trained_user_mask=trained_user_mask,
            cold_start_regressor=ColdStartRegressor.fit(run.model, run.variables, train[trained_user_mask[1:]]),
        )

    def create_encoder(self, devices: Sequence[jax.Device]) -> QueryEncoder:
        """Returns the model's query encoder on `devices`."""
        return QueryEncoder(
            self.model, self.variables, self.trained_user_mask, lambda: self.cold_start_regressor, devices
        )

    def as_popularity_model(self) -> ServingModel:
        """Returns a serving model with the same vocabularies, which ranks items by `item_counts`."""
        return dataclasses.replace(
            self,
            model=Popular().sized(self.model.num_items, self.model.num_users),
            variables=make_popularity_variables(self.item_counts),
            cold_start_regressor=ColdStartRegressor({}, {}),
        )
