"""Runs with random variables, which exercise every path of a model and leave no tied scores."""

import dataclasses
import functools

from helpers import make_random_sequences, make_small_model

import nextitem_jax as nx
from nextitem_jax.models.leaks import make_random_variables

SEQUENCES = [[f"i{item}" for item in sequence] for sequence in make_random_sequences(users=40, items=60, longest=20)]
DATA = dataclasses.replace(nx.Interactions.from_sequences(SEQUENCES), has_positional_user_ids=False)


@functools.cache
def make_untrained_run(name="atm", data=DATA, **settings):
    """Returns a run of a small registered model. A closed-form model has its real variables."""
    config = nx.Config.for_model(make_small_model(name, **settings))
    model = config.model.sized(data.num_items, data.num_users)
    if model.is_gradient_trained:
        variables = make_random_variables(model)
    else:
        variables = model.compute_variables(nx.leave_one_out(data).train.to_histories())
    return nx.Run(config, data, variables, {})


@functools.cache
def make_recommender(name="atm", **settings):
    """Returns the recommender of `make_untrained_run`."""
    return nx.Recommender(make_untrained_run(name, **settings))
