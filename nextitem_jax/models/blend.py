"""An ensemble of trained models, as one model."""

from collections.abc import Sequence
from typing import Any, Self, override

import flax.linen as nn
import jax
import jax.numpy as jnp

from nextitem_jax.data.histories import Prefixes
from nextitem_jax.data.packing import Batch, Regime
from nextitem_jax.models.base import INDEX_SPACES_COLLECTION, ClosedFormModel, Model, Variables
from nextitem_jax.models.variables import get_index_spaces, init_variables


class Blend(ClosedFormModel):
    """A weighted sum of the scores of its members. `nextitem_jax.blend` builds one from runs.

        s_j = sum_m w_m f_m(s_mj),  where f_m(s) = log(s + c_m) if member m scores by counts, and else s

    A network's scores are logits, and the logarithm puts counts on that scale. w and c are the mixing parameters
    `weights` and `smoothing`. The table `item` of member m is the table `m/item`.

    Attributes:
        members: the models.
        sources: the fingerprints of their runs.
    """

    members: tuple[Any, ...] = ()
    sources: tuple[str, ...] = ()

    @property
    @override
    def regime(self) -> Regime:
        return "prefix"

    @property
    @override
    def max_history(self) -> int:
        return max(member.max_history for member in self.members)

    @property
    @override
    def min_history(self) -> int:
        return max(member.min_history for member in self.members)

    @property
    @override
    def required_features(self) -> tuple[str, ...]:
        return tuple(sorted({name for member in self.members for name in member.required_features}))

    @property
    @override
    def requires_timestamps(self) -> bool:
        return any(member.requires_timestamps for member in self.members)

    @property
    @override
    def member_models(self) -> tuple[Model, ...]:
        return tuple(member.sized(self.num_items, self.num_users) for member in self.members)

    @nn.nowrap
    @override
    def sized(self, num_items: int, num_users: int) -> Self:
        # Linen binds the members of a nested blend, which makes that blend unhashable. These copies are unbound.
        members = tuple(member.sized(member.num_items, member.num_users) for member in self.members)
        return self.clone(num_items=num_items, num_users=num_users, members=members)

    @nn.nowrap
    @override
    def counted(self, train: Prefixes) -> dict[str, Any]:
        member_counts = [member.counted(train) for member in self.member_models]
        return {str(index): counts for index, counts in enumerate(member_counts) if counts}

    @override
    def setup(self) -> None:
        if not self.is_initializing():
            return
        member_variables = [init_variables(member, self.make_rng("params")) for member in self.member_models]
        ones = jnp.ones(len(self.members))
        collections = merge_member_variables(member_variables, {"weights": ones, "smoothing": ones})
        collections[INDEX_SPACES_COLLECTION] = _prefix_table_names(list(map(get_index_spaces, self.member_models)))
        for collection, values in collections.items():
            for name, value in values.items():
                self.put_variable(collection, name, value)

    def encode(self, row: Batch, *, train: bool = False) -> Any:
        """Returns the members' queries as a tuple. Only those at the last position of a segment are valid."""
        return tuple(
            self._apply_member(index, "encode", _mask_old_positions(row, member.max_history))
            for index, member in enumerate(self.members)
        )

    def score_members(self, queries: Any, items: jax.Array) -> list[jax.Array]:
        """Returns each member's scores `[..., k]`, for the arguments of `score`."""
        return [self._apply_member(index, "score", query, items) for index, query in enumerate(queries)]

    @override
    def score(self, queries: Any, items: jax.Array) -> jax.Array:
        return self.mix_scores(self.get_variable("params", "mixing"), self.score_members(queries, items))

    @nn.nowrap
    def mix_scores(self, mixing: dict[str, jax.Array], member_scores: Sequence[jax.Array]) -> jax.Array:
        """Returns the blended scores `[..., k]`, for the `weights` and `smoothing` `[members]` in `mixing`."""
        total = jnp.zeros_like(member_scores[0])
        for index, scores in enumerate(member_scores):
            if self.members[index].scores_are_counts:
                scores = jnp.log(scores + mixing["smoothing"][index])
            total += mixing["weights"][index] * scores
        return total

    @nn.nowrap
    def _apply_member(self, index: int, method: str, *arguments: Any) -> Any:
        prefix = f"{index}/"
        tables = self.variables.get("tables", {})
        variables = {
            "tables": {name.removeprefix(prefix): table for name, table in tables.items() if name.startswith(prefix)},
            "params": self.get_variable("params", str(index), {}),
            "counts": self.get_variable("counts", str(index), {}),
        }
        member = self.members[index].sized(self.num_items, self.num_users)
        return member.apply(variables, *arguments, method=method)


def merge_member_variables(members: Sequence[Variables], mixing: dict[str, Any]) -> Variables:
    """Returns a blend's variables, from those of its `members` and its `mixing` parameters."""
    params = {str(index): member["params"] for index, member in enumerate(members) if member["params"]}
    counts = {str(index): member["counts"] for index, member in enumerate(members) if "counts" in member}
    variables = {
        "tables": _prefix_table_names([member["tables"] for member in members]),
        "params": params | {"mixing": mixing},
    }
    return variables | {"counts": counts} if counts else variables


def _prefix_table_names(members: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merges one dictionary per member, with each table name prefixed by its member's index."""
    return {f"{index}/{name}": value for index, member in enumerate(members) for name, value in member.items()}


def _mask_old_positions(row: Batch, max_history: int) -> Batch:
    """Returns `row` with padding in all but the last `max_history` positions of each segment."""
    is_recent = row.positions < max(max_history, 1)
    return jax.tree.map(lambda field: field * is_recent, row)
