"""The sections of a config, as frozen and validated dataclasses. Gin files set the same fields by class name."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
import optax

from nextitem_jax.data.splits import Split
from nextitem_jax.errors import UserError
from nextitem_jax.validation import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Seed,
    Size,
    Validated,
)

LossName = Literal["bpr", "bce", "gbce", "softmax", "sampled-softmax"]
OptimizerFactory = Callable[[float], optax.GradientTransformation]

_DEFAULT_NEGATIVE_COUNTS = {"gbce": 256, "sampled-softmax": 512}
_MAX_EVALUATION_NEGATIVES = 2000


@dataclasses.dataclass(frozen=True)
class Loss(Validated):
    """The loss function and its negative sampling. None defers to the model's `settings_for`, or else to the loss.

    Attributes:
        name: the loss function.
        negatives: the number of negatives per target; by default 256 for "gbce", 512 for "sampled-softmax", else 1.
        shared: whether the whole batch uses one set of negatives; by default only for "gbce" and "sampled-softmax".
        popularity: negatives are sampled in proportion to (1 + training count) ** popularity; 0 is uniform.
        avoid: the negative exclusion, besides the target. "history" excludes the user's training history or, for
            shared negatives, the items that the model has read. "auto" means "history" for per-target negatives if
            rankings exclude seen items, and else "target".
        temperature: the divisor of the scores in training.
        calibration: gBCE's t.
        lookahead: the weights of multi-step targets: the same loss, with the same negatives, for each of the events
            that follow the target.
    """

    name: LossName = "bce"
    negatives: Size | None = None
    shared: bool | None = None
    popularity: Fraction = 0.0
    avoid: Literal["auto", "history", "target"] | None = "auto"
    temperature: Positive | None = 1.0
    calibration: Fraction = 0.75
    lookahead: Annotated[tuple[Fraction, ...], msgspec.Meta(max_length=20)] | None = ()

    @property
    def num_negatives(self) -> int:
        """`negatives`, or else the default for this loss."""
        return self.negatives or _DEFAULT_NEGATIVE_COUNTS.get(self.name, 1)

    @property
    def uses_shared_negatives(self) -> bool:
        """`shared`, or else the default for this loss. The full softmax always uses shared negatives."""
        if self.name == "softmax":
            return True
        return self.name in ("gbce", "sampled-softmax") if self.shared is None else self.shared


@dataclasses.dataclass(frozen=True)
class Optimizer(Validated):
    """The optimizer and the L2 coefficients. Gradients are those of the mean loss per target.

    Attributes:
        name: an optimizer in optax, such as "adam", "sgd" or "adagrad".
        learning_rate: its learning rate.
        options: its other keyword arguments.
        sparse: whether a step updates only the table rows that it looks up.
        penalty: the L2 coefficient lambda in (lambda / 2) |row|^2, added for each lookup of a table row.
        table_penalties: lambda for the named tables, instead of `penalty`.
        weight_penalty: lambda for the weights outside the tables, added once per target.
    """

    name: str = "adam"
    learning_rate: Positive = 1e-3
    options: dict[str, bool | float] = dataclasses.field(default_factory=dict)
    sparse: bool = True
    penalty: NonNegative = 0.0
    table_penalties: dict[str, NonNegative] = dataclasses.field(default_factory=dict)
    weight_penalty: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(optax, self.name):
            raise UserError(f"`Optimizer.name` must name an optimizer in optax, such as 'adam', got {self.name!r}.")
        try:
            self.factory(self.learning_rate)
        except TypeError as error:
            raise UserError(
                f"optax rejects `Optimizer.name={self.name!r}` with `Optimizer.options={self.options!r}`: {error}."
            ) from None

    @property
    def factory(self) -> OptimizerFactory:
        """A function from a learning rate to the optimizer. Equal settings give the same object, so JAX caches hit."""
        return _make_optimizer_factory(self.name, **self.options)


@functools.cache
def _make_optimizer_factory(name: str, **options: bool | float) -> OptimizerFactory:
    return lambda learning_rate: getattr(optax, name)(learning_rate=learning_rate, **options)


@dataclasses.dataclass(frozen=True)
class Training(Validated):
    """The training schedule.

    Attributes:
        batch_size: the mean number of targets per step over all devices, rounded to whole rows.
        epochs: the maximum number of epochs.
        validate_every: the number of epochs between validation passes. The last epoch always has one.
        patience: the early-stopping window: training stops after this many epochs without a better selection metric.
            On sparse data, a model with few negatives can plateau for 40 epochs and then improve by half.
        seed: the seed of initialization, shuffling, dropout and negative sampling.
        average_epochs: the horizon, in epochs, of an exponential moving average of the weights, which is then what
            the run validates and saves. 0 disables averaging.
        carry_over: the shrink factor of the tables in a warm start. At full scale they adapt slowly to new events.
        compute: the compute dtype of the encoder in training. Parameters, scores, losses and ranking stay float32.
        event_weights: the weight in the loss of each named event type, such as `{"view": 1, "purchase": 5}`.
    """

    batch_size: Count = 1000
    epochs: Count = 200
    validate_every: Count = 5
    patience: Count = 50
    seed: Seed = 0
    average_epochs: NonNegative = 0.0
    carry_over: Fraction = 0.5
    compute: Literal["float32", "bfloat16"] = "float32"
    event_weights: dict[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 <= weight < math.inf for weight in self.event_weights.values()):
            raise UserError(f"`Training.event_weights` must be finite and not negative, got {self.event_weights}.")


@dataclasses.dataclass(frozen=True)
class Evaluation(Validated):
    """The evaluation protocol.

    Attributes:
        cutoffs: the k of the metrics, such as NDCG@k.
        negatives: the number of sampled items that each target is ranked against; 0 ranks the whole catalogue.
        exclude_seen: whether rankings exclude a user's earlier items; by default true unless repeats are common.
        validation_users: the maximum number of users in a validation pass, as a fixed sample. The test ranks all.
    """

    cutoffs: tuple[Count, ...] = (10, 50)
    negatives: int = 0
    exclude_seen: bool | None = None
    validation_users: Count = 50_000

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cutoffs:
            raise UserError("`Evaluation.cutoffs` is empty: give at least one cutoff, such as 10.")
        if not 0 <= self.negatives <= _MAX_EVALUATION_NEGATIVES:
            raise UserError(
                f"`Evaluation.negatives` must be 1 to {_MAX_EVALUATION_NEGATIVES}, or 0 for full ranking, "
                f"got {self.negatives}."
            )

    @property
    def selection_metric(self) -> str:
        """The metric that selects epochs and settings: NDCG at the largest cutoff, which has the least noise."""
        return f"ndcg@{max(self.cutoffs)}"

    def excludes_seen(self, split: Split) -> bool:
        """Returns `exclude_seen`, or else the default for the training events of `split`."""
        return not split.has_many_repeats if self.exclude_seen is None else self.exclude_seen
