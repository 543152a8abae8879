"""The simple baselines that give a model's metrics their context."""

from nextitem_jax.data.histories import Prefixes
from nextitem_jax.evaluation.evaluator import Evaluator
from nextitem_jax.models.registry import find_model

BASELINE_NAMES = ("popular", "recent-popular", "user-frequency", "markov")

_MAX_MARKOV_EVENT_COUNT = 20_000_000  # its matrix can have 20 entries per event


def evaluate_baselines(evaluator: Evaluator, train: Prefixes) -> dict[str, dict[str, float]]:
    """Fits each baseline with its default settings, and ranks the evaluator's targets.

    Args:
        evaluator: the targets and the protocol.
        train: the training events, with their target weights.

    Returns:
        The metrics by baseline name. `markov` is omitted past 20 million training events.
    """
    histories = train.to_histories()
    results = {}
    for name in BASELINE_NAMES:
        if name == "markov" and len(histories.items) > _MAX_MARKOV_EVENT_COUNT:
            continue
        model = find_model(name)().sized(evaluator.split.num_items, len(train))
        results[name] = evaluator(model, model.compute_variables(histories)).means()
    return results
