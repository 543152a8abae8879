"""Prints a leave-one-out run's test metrics beside two controls: its refit, and each user's most frequent items."""

import dataclasses

import nextitem_jax as nx
from nextitem_jax.data.splits import Split
from nextitem_jax.evaluation.evaluator import Evaluator
from nextitem_jax.evaluation.results import EvaluationResult
from nextitem_jax.studies.results import make_baseline_config, train_in_subdirectory
from nextitem_jax.training.job_factory import create_job

from .. import command, metric_tables
from ..flags import run_flags


def merge_validation_into_training(split: Split) -> Split:
    """Returns a leave-one-out split that also trains on its validation events, as some papers do before testing."""
    method = split.metadata["split"]
    if method != "leave-one-out":
        raise nx.UserError(
            f"The controls require a leave-one-out split, got {method!r}: train without --split or --test_data."
        )
    train_lengths = split.train.lengths.copy()
    train_lengths[split.test.users - 1] = split.test.lengths
    return dataclasses.replace(split, train=split.train.truncate(train_lengths), validation=split.validation[:0])


def evaluate_refit(run: nx.Run) -> EvaluationResult:
    """Retrains `run` on its training and validation events, for its best number of epochs, and tests the result."""
    split = merge_validation_into_training(run.split)
    job = create_job(split, run.refit_config())
    variables, _ = job.fit()
    evaluator = Evaluator(split, split.test, job.config.evaluation)
    return evaluator(job.model, variables)


def evaluate_user_frequency(run: nx.Run) -> EvaluationResult:
    """Tests the model `user-frequency` on the split of `run`."""
    baseline = train_in_subdirectory(run.data, make_baseline_config("user-frequency", run.config), parent=None)
    result, _ = baseline.test()
    return result


def main() -> None:
    """Prints the table for the run that the flags name."""
    run = run_flags.open_run()
    rows = {"refitted": evaluate_refit(run).means(), "as saved": run.metrics["test"]}
    if not run.exclude_seen and not run.config.evaluation.negatives:
        rows["user-frequency"] = evaluate_user_frequency(run).means()
    # A run of format 1 has saved fewer metrics.
    rows = {label: {name: row[name] for name in run.metrics["test"]} for label, row in rows.items()}
    print(metric_tables.format_metrics_table(rows, run.metrics["protocol"]))


if __name__ == "__main__":
    command.run_command(main, __doc__)
