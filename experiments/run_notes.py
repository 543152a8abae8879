"""The notes on a run that its metrics do not show: the state of its refit, and the effects of a warm start."""

import nextitem_jax as nx
from nextitem_jax.data.overlap import compute_known_lengths
from nextitem_jax.data.splits import split_interactions
from nextitem_jax.runs.description import read_metrics
from nextitem_jax.runs.run import list_refit_directories

_REFIT_FIX = "Repeat the train command with --final_refit."


def describe_refit(run: nx.Run, workdir: str) -> str | None:
    """Says which model of the run in `workdir` makes recommendations. Returns None if no refit was ever started."""
    if not list_refit_directories(workdir):
        return None
    directory = run.get_refit_directory(workdir)
    if not directory.exists():
        return f"warning: the refit predates further training, so the tested model is used. {_REFIT_FIX}"
    metrics = read_metrics(directory)
    if metrics is None:
        return f"warning: the refit is unfinished, so the tested model is used. {_REFIT_FIX}"
    epochs = f"{metrics['best_epoch']:.4g} epochs"
    if metrics["stopped_by"] == "max_minutes":
        return f"warning: using the refit, which --max_minutes stopped after {epochs}. {_REFIT_FIX}"
    return f"Using the refit, which trained on every event for {epochs}."


def describe_warm_start(run: nx.Run, requested: nx.Splitting, source: nx.Run, source_workdir: str) -> str | None:
    """Says why a warm start left a run without metrics, or with fewer held-out users.

    Args:
        run: the finished run.
        requested: the split that `run` was to have.
        source: the run that supplied the initial weights.
        source_workdir: its directory.

    Returns:
        The explanation, or None if the warm start had no such effect.
    """
    if requested.method == "none":
        if source.config.splitting.method != "none":
            return None
        return f"{source_workdir} has --split=none, which a warm start inherits: for metrics, start from a tested run."
    if run.warm_start_lengths is None:  # a closed-form model ignores `source`
        return None
    if "test" in run.metrics:
        return _describe_excluded_users(run, source_workdir)
    if compute_known_lengths(run.data, source.data, source.split.train) is None:
        return (
            f"Most events of {source_workdir} are changed in this data, as after a change of time zone, IDs or "
            "filters, so a leak cannot be ruled out and nothing is held out."
        )
    return f"{source_workdir} may have trained on most validation or test targets, so nothing is held out."


def _describe_excluded_users(run: nx.Run, source_workdir: str) -> str | None:
    full_split = split_interactions(run.data, run.config.splitting)
    validation_count = len(full_split.validation) - len(run.split.validation)
    test_count = len(full_split.test) - len(run.split.test)
    if validation_count == test_count == 0:
        return None
    return (
        f"{validation_count:,} users are excluded from validation and {test_count:,} from the test, "
        f"because {source_workdir} may have trained on their targets."
    )
