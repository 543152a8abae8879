"""The experiments of the paper on attention hybrids."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nextitem_jax.config import Config
from nextitem_jax.reporting.tables import Table
from nextitem_jax.settings import Evaluation
from nextitem_jax.studies import published
from nextitem_jax.studies.reproduction import BASELINES, Reproduction
from nextitem_jax.studies.results import add_baselines

PARTS = ("methods", "ablations")
METHODS = (
    *("bprmf", "fmc", "fpmc", "transrec", "caser", "marank"),
    *("attention-cnn", "attention-lstm", "rnn-attention-cnn", "bilstm-attention-cnn", "bilstm-attention-lstm"),
)

_DEFAULT_DATASET = "amazon-beauty"
_CUTOFFS = (10,)
_SAMPLED_EVALUATION = {"cutoffs": _CUTOFFS, "negatives": 100}
_ABLATED_MODEL = "attention-cnn"
_ABLATIONS: dict[str, dict[str, Any]] = {
    "no dropout": {"dropout": 0.0},
    "two heads": {"heads": 2},
    "one block": {"blocks": 1},
    "three blocks": {"blocks": 3},
    "a kernel of 3": {"kernel_size": 3},  # not in the paper, whose kernel of size 1 mixes no positions
}


def run_experiments(reproduction: Reproduction, parts: Sequence[str]) -> Iterator[Table]:
    """Runs the experiments that `parts` names among `PARTS`, and yields each table as soon as it is complete."""
    get_config = functools.cache(lambda name: reproduction.make_config(name, _SAMPLED_EVALUATION))
    if "methods" in parts:
        configs = {name: get_config(name) for name in reproduction.select_methods(METHODS)}
        yield from _compare_under_both_protocols(reproduction, "methods", add_baselines(configs, BASELINES))
    if "ablations" in parts:
        base_config = get_config(_ABLATED_MODEL)
        ablated = {label: base_config.change(model=settings) for label, settings in _ABLATIONS.items()}
        yield from _compare_under_both_protocols(reproduction, "ablations", {_ABLATED_MODEL: base_config} | ablated)


def _compare_under_both_protocols(
    reproduction: Reproduction, name: str, configs: Mapping[str, Config]
) -> Iterator[Table]:
    """Yields the table for sampled ranking, as in the paper, and then that of the same runs for full ranking."""
    dataset_name = reproduction.like or _DEFAULT_DATASET
    sampled = reproduction.run_comparison(f"{name}-sampled", configs)
    yield reproduction.add_published_metrics(
        sampled.make_summary_table(f"{name.title()}, sampled as in the paper"),
        published.HYBRID_TABLES[dataset_name],
        dataset_name,
        published.HYBRID_SIZES.get(dataset_name, ()),
    )
    full = reproduction.run_comparison(f"{name}-full", configs, Evaluation(_CUTOFFS))
    yield full.make_summary_table(f"{name.title()}: the same runs, by full ranking")
