"""The registry of built-in models, by name."""

from nextitem_jax.errors import UserError, suggest_choices
from nextitem_jax.models import hybrids
from nextitem_jax.models.atm import Atm
from nextitem_jax.models.auto import Auto
from nextitem_jax.models.base import Model
from nextitem_jax.models.blend import Blend
from nextitem_jax.models.caser import Caser
from nextitem_jax.models.counts import Markov, Popular
from nextitem_jax.models.factorization import Bprmf, Fmc, Fpmc
from nextitem_jax.models.fossil import Fossil
from nextitem_jax.models.frequency import RecentPopular, UserFrequency
from nextitem_jax.models.gru4rec import Gru4Rec
from nextitem_jax.models.marank import MaRank
from nextitem_jax.models.narm import Narm
from nextitem_jax.models.neumf import NeuMf
from nextitem_jax.models.prme import Prme
from nextitem_jax.models.transrec import TransRec

MODELS: dict[str, type[Model]] = {
    "auto": Auto,
    "atm": Atm,
    "attention-cnn": hybrids.AttentionCnn,
    "attention-lstm": hybrids.AttentionLstm,
    "rnn-attention-cnn": hybrids.RnnAttentionCnn,
    "bilstm-attention-cnn": hybrids.BilstmAttentionCnn,
    "bilstm-attention-lstm": hybrids.BilstmAttentionLstm,
    "bprmf": Bprmf,
    "neumf": NeuMf,
    "fmc": Fmc,
    "fpmc": Fpmc,
    "prme": Prme,
    "fossil": Fossil,
    "transrec": TransRec,
    "marank": MaRank,
    "narm": Narm,
    "caser": Caser,
    "gru4rec": Gru4Rec,
    "popular": Popular,
    "recent-popular": RecentPopular,
    "user-frequency": UserFrequency,
    "markov": Markov,
}
SAVED_MODELS: dict[str, type[Model]] = {**MODELS, "blend": Blend}  # a blend is built from runs and cannot be trained
ALIASES = {"sasrec": "attention-cnn"}


def find_model(name: str) -> type[Model]:
    """Returns the model class with this name or alias, ignoring case and treating "_" as "-".

    >>> find_model("SASRec").__name__
    'AttentionCnn'
    """
    normalized_name = name.lower().replace("_", "-")
    normalized_name = ALIASES.get(normalized_name, normalized_name)
    if normalized_name not in MODELS:
        raise UserError(f"There is no model {name!r}: {suggest_choices(normalized_name, [*MODELS, *ALIASES])}")
    return MODELS[normalized_name]


def is_registered(model: Model) -> bool:
    """Returns whether the exact class of `model` is in `MODELS`."""
    return type(model) in MODELS.values()


def get_model_name(model: Model | type[Model]) -> str:
    """Returns the registered name of a model or model class, or else its class name."""
    model_class = model if isinstance(model, type) else type(model)
    registered_names = {registered_class: name for name, registered_class in SAVED_MODELS.items()}
    return registered_names.get(model_class, model_class.__name__)


def get_model_label(model: Model) -> str:
    """Returns the label of `model` in reports: its name, or its actual `layers` if it is a built-in hybrid."""
    if is_registered(model) and isinstance(model, hybrids.Hybrid):
        return "-".join(model.layers)
    return get_model_name(model)
