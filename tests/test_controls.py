"""The control experiments that are reported beside a run's metrics."""

import re

import numpy as np
import pytest
from helpers import get_command_output, make_quick_config, make_random_sequences, train

import nextitem_jax as nx
from experiments.benchmarks import controls
from nextitem_jax.data.splits import split_interactions

DATA = nx.read_interactions([list("abacb"), list("cccda"), list("dc")])


def test_merge_validation_into_training_keeps_only_test_events_held_out():
    split = nx.leave_one_out(DATA)
    merged = controls.merge_validation_into_training(split)
    assert merged.train.lengths.tolist() == [4, 4, 2]
    assert len(merged.validation) == 0
    assert merged.test is split.test


def test_merge_validation_into_training_requires_leave_one_out():
    with pytest.raises(nx.UserError, match="leave-one-out"):
        controls.merge_validation_into_training(split_interactions(DATA, nx.Splitting("none")))


def test_user_frequency_ranks_by_user_count_then_popularity():
    # Training has c four times, a twice, and b and d once. The rankings are a c b d, and c d a b.
    run = train(DATA, make_quick_config("popular", splitting={"ties": "file-order"}))
    np.testing.assert_array_equal(controls.evaluate_user_frequency(run).ranks, [3, 3])


def test_controls_command_prints_both_controls_and_saved_metrics(tmp_path):
    run = train(make_random_sequences(), make_quick_config("markov", evaluation={"exclude_seen": False}), tmp_path)
    output = get_command_output("benchmarks.controls", f"--workdir={tmp_path}")
    rows = {
        name: cells.split() for name, cells in re.findall(r"(?m)^(refitted|as saved|user-frequency) +(.*)$", output)
    }
    assert rows["as saved"][0] == f"{run.metrics['test']['hr@10']:.4f}"
    assert rows["refitted"] != rows["as saved"]
    assert rows["user-frequency"] != rows["as saved"]
