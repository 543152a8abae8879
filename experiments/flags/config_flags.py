"""The flags that change a model's settings."""

from absl import flags

import nextitem_jax as nx

from ..gin_files import apply_gin
from ..outputs import mark_input
from ..parameters import bind_flag, get_given_fields
from . import protocol_flags, split_flags, weight_flags

bind_flag(
    "Loss.name",
    flags.DEFINE_string("loss", None, "bpr, bce, gbce, softmax or sampled-softmax; by default the model's own."),
)
bind_flag(
    "Training.epochs", flags.DEFINE_integer("epochs", None, "The maximum number of epochs. Raising it resumes a run.")
)
bind_flag(
    "Training.seed",
    flags.DEFINE_integer("seed", None, "The seed of initialization, shuffling, dropout and training negatives."),
)
bind_flag(
    "Training.compute",
    flags.DEFINE_string("compute", None, "The encoder's compute dtype in training: float32 or bfloat16."),
)
GIN_FILES = mark_input(flags.DEFINE_multi_string("gin_file", [], "A gin file, or the name of a shipped one."))
GIN_BINDINGS = flags.DEFINE_multi_string("gin_bindings", [], "One setting, such as 'Atm.order = 3'.")
flags.DEFINE_alias("gin_param", "gin_bindings")


def apply_config_flags(config: nx.Config, *, skip_inapplicable: bool = False) -> nx.Config:
    """Applies the gin files, then the gin bindings, then the other flags.

    Args:
        config: the initial settings.
        skip_inapplicable: whether to ignore settings that this model lacks, as for one model among several.

    Returns:
        The changed settings.
    """
    config = apply_gin(config, GIN_FILES.value, GIN_BINDINGS.value, skip_inapplicable=skip_inapplicable)
    skips_loss = skip_inapplicable and not config.model.is_gradient_trained
    return config.change(
        loss={} if skips_loss else get_given_fields(nx.Loss),
        training=get_given_fields(nx.Training) | weight_flags.get_weight_settings(),
        evaluation=protocol_flags.get_evaluation_settings(),
        splitting=split_flags.get_split_settings(),
    )
