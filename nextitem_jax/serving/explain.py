"""The attention weights that a model gives to the items of a history, as a table and as a plot."""

import re
from collections.abc import Iterable
from typing import Any

import flax.traverse_util
import jax
import numpy as np
import pyarrow as pa

from nextitem_jax.data.packing import Batch, pack_query_rows
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike
from nextitem_jax.inference.query_encoder import ColdUserEmbeddings
from nextitem_jax.inference.scorers import ModelScorer
from nextitem_jax.models.registry import get_model_name
from nextitem_jax.models.variables import check_required_features, wrap_tables
from nextitem_jax.reporting.plots import open_figure, truncate_label
from nextitem_jax.serving.recommender import Recommender

_MAX_PLOTTED_ITEMS = 30
_BAR_GROUP_HEIGHT = 0.8


def attention_weights(recommender: Recommender, history: Iterable[Any] | None = None, *, user: Any = None) -> pa.Table:
    """Returns the attention weights of one request. They form the query, so they apply to all its recommendations.

    Args:
        recommender: the recommender of a model with attention.
        history: as in `Recommender.recommend`.
        user: as in `Recommender.recommend`.

    Returns:
        One row per item that the model reads, newest first. The columns are `steps_back`, `item`, any `title`, and
        one column of weights for each layer and head.
    """
    encoder = recommender.encoder
    histories, _ = recommender.resolve_history(history, user)
    if histories.lengths[0] == 0:
        raise UserError("The model knows no item of this history, so it has nothing to attend to: check the IDs.")
    check_required_features(encoder.model, histories.store)
    row = pack_query_rows(histories, max_history=encoder.model.max_history).batch(np.array(0))
    row, cold_user_embeddings = encoder.assign_cold_user_indices(row, histories, max_cold_user_count=1)
    weights_by_layer = flax.traverse_util.flatten_dict(_record_attention(encoder.scorer, cold_user_embeddings, row))
    if not weights_by_layer:
        raise UserError(f"This {get_model_name(encoder.model)} has no attention weights: use atm, narm or a hybrid.")

    length = int(np.sum(row.segments > 0))
    items = row.items[:length][::-1]
    columns = {"steps_back": np.arange(1, length + 1), "item": recommender.serving_model.item_vocabulary.decode(items)}
    if recommender.titles is not None:
        columns["title"] = recommender.titles.take(items - 1)
    for layer, path in enumerate(sorted(weights_by_layer, key=_parse_layer_indices), 1):
        heads = weights_by_layer[path]
        for head, weights in enumerate(heads, 1):
            layer_suffix = f"_layer_{layer}" if len(weights_by_layer) > 1 else ""
            head_suffix = f"_head_{head}" if len(heads) > 1 else ""
            columns[f"weight{layer_suffix}{head_suffix}"] = np.asarray(weights)[length - 1, :length]
    return pa.table(columns)


def plot_attention(weights: pa.Table, path: PathLike, heading: str = "") -> None:
    """Draws a bar chart of the newest 30 items.

    Args:
        weights: the result of `attention_weights`.
        path: the output file. Its suffix, `.png`, `.svg` or `.pdf`, selects the format.
        heading: the title of the plot.
    """
    rows = weights.slice(0, _MAX_PLOTTED_ITEMS).to_pylist()
    weight_columns = [name for name in weights.column_names if name.startswith("weight")]
    bar_height = _BAR_GROUP_HEIGHT / len(weight_columns)
    figure_height = 1.4 + len(rows) * (0.2 + 0.1 * len(weight_columns))
    with open_figure(path, (8, figure_height)) as axes:
        for index, name in enumerate(weight_columns):
            bar_centers = np.arange(len(rows)) + (index + 0.5) * bar_height - _BAR_GROUP_HEIGHT / 2
            label = name.removeprefix("weight_").replace("_", " ")
            axes.barh(bar_centers, [row[name] for row in rows], bar_height, label=label)
        axes.set_yticks(range(len(rows)), [truncate_label(row.get("title") or row["item"]) for row in rows])
        axes.set(xlabel="Attention weight", ylabel="Newest first", ylim=(len(rows) - 0.5, -0.5))
        axes.set_title(truncate_label(heading, 60))
        if len(weight_columns) > 1:
            axes.legend(frameon=False)


@jax.jit
def _record_attention(scorer: ModelScorer, cold_user_embeddings: ColdUserEmbeddings, row: Batch) -> dict[str, Any]:
    """Returns what the model passes to `note_attention`, nested by module."""
    variables = wrap_tables(scorer.model, scorer.variables, extra_rows=cold_user_embeddings)
    _, collections = scorer.model.apply(variables, row, method="encode", mutable="attention")
    return collections.get("attention", {})


def _parse_layer_indices(path: tuple[str, ...]) -> list[int]:
    """Returns the integers in a module path, so that layer 10 sorts after layer 2."""
    return [int(digits) for digits in re.findall(r"\d+", "".join(path))]
