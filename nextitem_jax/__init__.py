"""Next-item recommendation in JAX.

`read_interactions` loads a dataset, `train` fits and tests a model, and `Recommender` returns its top-K items. The
pure array functions under them are in the modules `losses`, `metrics`, `ranking` and `sampling`.

An ID is the text that names a user or an item in the dataset. Arrays hold indices instead, which start at 1: index 0
is padding, or an unknown user or item. Shapes are written in brackets, such as `[length, width]`, where `length` is
the number of positions in a packed sequence and `...` stands for any leading axes.
"""

from nextitem_jax import losses, metrics, ranking, sampling
from nextitem_jax.config import Config
from nextitem_jax.data.datasets import load_data_set
from nextitem_jax.data.demo import demo_data
from nextitem_jax.data.histories import Histories
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.packing import Batch, training_rows
from nextitem_jax.data.protocol import Splitting, apply_protocol
from nextitem_jax.data.read_options import Columns, Filters
from nextitem_jax.data.readers.loading import read_interactions
from nextitem_jax.data.splits import leave_one_out, split_interactions
from nextitem_jax.data.statistics import describe
from nextitem_jax.data.store import save_interactions
from nextitem_jax.errors import UserError
from nextitem_jax.evaluation.evaluator import Evaluator
from nextitem_jax.evaluation.results import EvaluationResult
from nextitem_jax.model_checks import check_model
from nextitem_jax.models.base import Model, WindowModel
from nextitem_jax.models.hybrids import (
    AttentionCnn,
    AttentionLstm,
    BilstmAttentionCnn,
    BilstmAttentionLstm,
    Hybrid,
    RnnAttentionCnn,
)
from nextitem_jax.models.registry import (
    MODELS,
    Atm,
    Auto,
    Bprmf,
    Caser,
    Fmc,
    Fossil,
    Fpmc,
    Gru4Rec,
    MaRank,
    Markov,
    Narm,
    NeuMf,
    Popular,
    Prme,
    RecentPopular,
    TransRec,
    UserFrequency,
)
from nextitem_jax.models.variables import init_variables
from nextitem_jax.reporting.writers import write_tables
from nextitem_jax.runs.blending import blend
from nextitem_jax.runs.run import Run
from nextitem_jax.runs.train import train
from nextitem_jax.serving.explain import attention_weights, plot_attention
from nextitem_jax.serving.export import export, item_vectors, query_vector
from nextitem_jax.serving.recommender import Recommendations, Recommender
from nextitem_jax.serving.serving_model import ServingModel
from nextitem_jax.settings import Evaluation, Loss, Optimizer, Training
from nextitem_jax.training.controls import Controls, TrainingInterruptedError
from nextitem_jax.training.progress import TrainingProgress

__all__ = [
    "MODELS",
    "Atm",
    "AttentionCnn",
    "AttentionLstm",
    "Auto",
    "Batch",
    "BilstmAttentionCnn",
    "BilstmAttentionLstm",
    "Bprmf",
    "Caser",
    "Columns",
    "Config",
    "Controls",
    "Evaluation",
    "EvaluationResult",
    "Evaluator",
    "Filters",
    "Fmc",
    "Fossil",
    "Fpmc",
    "Gru4Rec",
    "Histories",
    "Hybrid",
    "Interactions",
    "Loss",
    "MaRank",
    "Markov",
    "Model",
    "Narm",
    "NeuMf",
    "Optimizer",
    "Popular",
    "Prme",
    "RecentPopular",
    "Recommendations",
    "Recommender",
    "RnnAttentionCnn",
    "Run",
    "ServingModel",
    "Splitting",
    "Training",
    "TrainingInterruptedError",
    "TrainingProgress",
    "TransRec",
    "UserError",
    "UserFrequency",
    "WindowModel",
    "apply_protocol",
    "attention_weights",
    "blend",
    "check_model",
    "demo_data",
    "describe",
    "export",
    "init_variables",
    "item_vectors",
    "leave_one_out",
    "load_data_set",
    "losses",
    "metrics",
    "plot_attention",
    "query_vector",
    "ranking",
    "read_interactions",
    "sampling",
    "save_interactions",
    "split_interactions",
    "train",
    "training_rows",
    "write_tables",
]
