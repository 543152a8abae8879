"""The experiments of the ATM paper."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from nextitem_jax.config import Config
from nextitem_jax.reporting.tables import Table
from nextitem_jax.runs.run import Run
from nextitem_jax.serving.explain import attention_weights, plot_attention
from nextitem_jax.serving.recommender import Recommender
from nextitem_jax.studies import plots, published
from nextitem_jax.studies.reports import resolve_report_path
from nextitem_jax.studies.reproduction import BASELINES, QUICK_WIDTH, Reproduction
from nextitem_jax.studies.results import add_baselines, train_in_subdirectory

PARTS = ("methods", "aggregations", "orders", "attention")

_DEFAULT_DATASET = "amazon-cellphone"
_CUTOFFS = (10, 20, 30, 40, 50)
_METRICS = ("hr@50", "ndcg@50")
_WIDTHS = (16, 64)
_ORDERS = (1, 2, 3, 4, 5)
_AGGREGATIONS = {"MAX": "max", "AVG": "average", "ATT": "attention", "PAT": "position-attention"}
_AGGREGATION_WIDTH = 16
_CASE_STUDY_ORDER = 4
# The paper shows two random users. Two are too few for a conclusion, so the table also has a mean over more.
_DISPLAYED_USER_COUNT = 2
_AVERAGED_USER_COUNT = 100

_ConfigGetter = Callable[[str], Config]


def run_experiments(reproduction: Reproduction, parts: Sequence[str]) -> Iterator[Table]:
    """Runs the experiments that `parts` names among `PARTS`, and yields each table as soon as it is complete."""
    get_config = functools.cache(lambda name: reproduction.make_config(name, {"cutoffs": _CUTOFFS}))
    if "methods" in parts:
        widths = (QUICK_WIDTH,) if reproduction.quick else _WIDTHS
        for width in widths:
            yield _compare_methods(reproduction, get_config, width)
    if "aggregations" in parts:
        yield _compare_aggregations(reproduction, get_config)
    if "orders" in parts:
        yield _compare_orders(reproduction, get_config("atm"))
    if "attention" in parts:
        yield _run_case_study(reproduction, get_config("atm"))


def _compare_methods(reproduction: Reproduction, get_config: _ConfigGetter, width: int) -> Table:
    plot_path = resolve_report_path(reproduction.workdir, f"cutoffs-{width}.png")
    names = reproduction.select_methods(published.ATM_METHODS)
    configs = {name: get_config(name).change(model={"width": width}) for name in names}
    comparison = reproduction.run_comparison(f"methods-{width}", add_baselines(configs, BASELINES))
    plots.plot_metrics_by_cutoff(comparison.finished_models, _CUTOFFS, plot_path)
    table = comparison.make_summary_table(f"Table IV: methods at width {width}", _METRICS)
    percentages = np.transpose(published.ATM_TABLE_IV[_get_dataset_name(reproduction), width])
    return _add_published_percentages(reproduction, table, dict(zip(published.ATM_METHODS, percentages, strict=True)))


def _compare_aggregations(reproduction: Reproduction, get_config: _ConfigGetter) -> Table:
    configs = {"TransRec": get_config("transrec")}
    for label, aggregation in _AGGREGATIONS.items():
        configs[label] = get_config("atm").change(model={"aggregation": aggregation})
    published_values = published.ATM_TABLE_V[_get_dataset_name(reproduction)]
    percentages = {label: [value] for label, value in zip(configs, published_values, strict=True)}
    # This control is TransRec with ATM's distance and settings, so it differs from ATM only in the aggregation.
    configs["L = 1"] = get_config("atm").change(model={"order": 1})
    configs = {label: config.change(model={"width": _AGGREGATION_WIDTH}) for label, config in configs.items()}
    comparison = reproduction.run_comparison("aggregations", configs)
    table = comparison.make_summary_table(f"Table V: aggregations at width {_AGGREGATION_WIDTH}", ["ndcg@50"])
    return _add_published_percentages(reproduction, table, percentages)


def _compare_orders(reproduction: Reproduction, config: Config) -> Table:
    plot_path = resolve_report_path(reproduction.workdir, "orders.png")
    configs = {f"L = {order}": config.change(model={"order": order}) for order in _ORDERS}
    comparison = reproduction.run_comparison("orders", configs)
    plots.plot_metrics_by_model(comparison.finished_models, _METRICS, plot_path)
    return comparison.make_summary_table("Figure 5: ATM's order", _METRICS)


def _run_case_study(reproduction: Reproduction, config: Config) -> Table:
    title = "Table VI: attention on the last four items"
    plot_path = resolve_report_path(reproduction.workdir, "attention.png")
    config = config.change(model={"order": _CASE_STUDY_ORDER})
    run = train_in_subdirectory(reproduction.sampled_data, config, reproduction.runs_directory)
    weights_by_user = _sample_attention_weights(run)
    if not weights_by_user:
        return Table(title, [{"User": f"no test user has {_CASE_STUDY_ORDER} earlier events"}])

    rows = []
    for user_id, weights in list(weights_by_user.items())[:_DISPLAYED_USER_COUNT]:
        events = reversed(weights.to_pylist())
        cells = {f"t-{event['steps_back']}": f"{event['item']}: {event['weight']:.2f}" for event in events}
        rows.append({"User": user_id} | cells)
    means = np.mean([weights["weight"] for weights in weights_by_user.values()], axis=0)
    mean_cells = {f"t-{steps_back}": f"{mean:.2f}" for steps_back, mean in enumerate(means, start=1)}
    rows.append({"User": f"mean of {len(weights_by_user)}"} | mean_cells)

    first_user_id, first_weights = next(iter(weights_by_user.items()))
    plot_attention(first_weights, plot_path, f"User {first_user_id}")
    return Table(title, rows)


def _sample_attention_weights(run: Run) -> dict[str, pa.Table]:
    """Returns `attention_weights` by user ID, for a fixed sample of the test users whose history fills the window."""
    eligible = run.split.test[run.split.test.lengths >= _CASE_STUDY_ORDER]
    sample_indices = np.random.default_rng(0).permutation(len(eligible))[:_AVERAGED_USER_COUNT]
    histories = eligible[sample_indices].to_histories()
    user_ids = run.data.user_ids.take(histories.users - 1).to_pylist()
    item_ids = run.data.item_ids.take(histories.items - 1).to_pylist()
    recommender = Recommender(run)
    return {
        user_id: attention_weights(recommender, item_ids[start:end], user=user_id)
        for user_id, start, end in zip(user_ids, histories.offsets[:-1], histories.offsets[1:], strict=True)
    }


def _get_dataset_name(reproduction: Reproduction) -> str:
    return reproduction.like or _DEFAULT_DATASET


def _add_published_percentages(
    reproduction: Reproduction, table: Table, percentages: Mapping[str, Sequence[float]]
) -> Table:
    dataset_name = _get_dataset_name(reproduction)
    fractions = {name: [value / 100 for value in values] for name, values in percentages.items()}
    return reproduction.add_published_metrics(table, fractions, dataset_name, published.ATM_SIZES[dataset_name])
