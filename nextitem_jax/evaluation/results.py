"""The result of an evaluation, and the description of its protocol."""

import dataclasses

import numpy as np

from nextitem_jax import metrics
from nextitem_jax.ragged import count_per_segment, lengths_to_offsets
from nextitem_jax.storage_format import EvaluationProtocol

_SPLIT_DESCRIPTIONS = {
    "leave-one-out": "leave-one-out",
    "time": "temporal split",
    "ready-made": "pre-split data",
    "newer": "on newer events",
}
_TIES_DESCRIPTIONS = {
    "basket": "Ties: basket (a user's events at one timestamp are predicted together).",
    "file-order": "Ties: file-order (every row is one step, as in the papers).",
}


@dataclasses.dataclass(frozen=True, eq=False)
class EvaluationResult:
    """The rank of each target, from which the metrics follow.

    Attributes:
        users: `[users]`, user indices. The user with index u has the ID `Interactions.user_ids[u - 1]`.
        ranks: `[targets]`, from 1, grouped by user. Infinity means that the target is excluded as seen, that the model
            lacks its item or, in full ranking, that its rank exceeds every cutoff.
        cutoffs: the k of the metrics.
        target_offsets: `[users + 1]`, where each user's targets start.
        is_repeat: `[targets]`, whether the user has already seen the target's item.
        is_cold: `[targets]`, whether the target's item has no training event.
    """

    users: np.ndarray
    ranks: np.ndarray
    cutoffs: tuple[int, ...]
    target_offsets: np.ndarray
    is_repeat: np.ndarray
    is_cold: np.ndarray

    def per_user(self) -> dict[str, np.ndarray]:
        """Returns the values `[users]` of each metric, under names such as `hr@10`."""
        return metrics.per_user(self.ranks, self.cutoffs, self.target_offsets)

    def means(self) -> dict[str, float]:
        """Returns the mean of each metric over the users."""
        return {name: float(values.mean()) for name, values in self.per_user().items()}

    def compute_slices(self) -> dict[str, dict[str, float]]:
        """Returns the metrics and the `user_count` of the "new", "repeat" and "cold" targets.

        A target is either new to its user or a repeat, and may also be cold. It keeps its rank in the whole list. A
        slice without targets has only its `user_count`.
        """
        masks = {"new": ~self.is_repeat, "repeat": self.is_repeat, "cold": self.is_cold}
        slices = {}
        for name, mask in masks.items():
            result = self.select_targets(mask)
            slices[name] = (result.means() if mask.any() else {}) | {"user_count": len(result.users)}
        return slices

    def select_targets(self, mask: np.ndarray) -> EvaluationResult:
        """Returns the result for the targets of `mask` `[targets]`, which keep their ranks, and for their users."""
        target_counts = count_per_segment(mask, self.target_offsets)
        has_target = target_counts > 0
        return EvaluationResult(
            users=self.users[has_target],
            ranks=self.ranks[mask],
            cutoffs=self.cutoffs,
            target_offsets=lengths_to_offsets(target_counts[has_target]),
            is_repeat=self.is_repeat[mask],
            is_cold=self.is_cold[mask],
        )


def format_protocol(protocol: EvaluationProtocol) -> str:
    """Returns the sentences that state an evaluation protocol."""
    method = f"Sampled ranking against {protocol['negatives']}" if protocol["negatives"] else "Full ranking"
    seen_items = "excluded" if protocol["exclude_seen"] else "ranked"
    sentences = [
        f"{method} of {protocol['items']:,} items for {protocol['users']:,} users, "
        f"{_SPLIT_DESCRIPTIONS[protocol['split']]}; seen items are {seen_items}.",
        _TIES_DESCRIPTIONS[protocol["timestamp_ties"]],
    ]
    if "target_events" in protocol:
        sentences.append(f"Target events: {', '.join(protocol['target_events'])}.")
    return " ".join(sentences)
