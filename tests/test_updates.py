"""Refits and warm starts."""

import numpy as np
import pytest
from helpers import assert_trees_equal, make_quick_config, make_random_sequences, train

import nextitem_jax as nx
from nextitem_jax.data.overlap import compute_known_lengths

pytestmark = pytest.mark.xdist_group("updates")

SEQUENCES = make_random_sequences(shortest=5)
# Each user gains an event with one of three new items, and one user is new.
NEWER_SEQUENCES = [*([*history, 40 + user % 3] for user, history in enumerate(SEQUENCES)), [1, 2, 3, 4]]


@pytest.fixture(scope="module")
def source_run():
    return train(SEQUENCES, make_quick_config(training={"epochs": 3}))


@pytest.fixture(scope="module")
def refit_run(source_run, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("refit")
    train(source_run.data, source_run.refit_config(), workdir)
    return nx.Run.load(workdir)


def test_refit_trains_on_every_event_and_reports_no_metric(source_run, refit_run):
    assert refit_run.split.train.lengths.sum() == source_run.data.num_events
    assert len(refit_run.metrics["losses"]) == source_run.metrics["best_epoch"]
    assert not {"test", "validation"} & refit_run.metrics.keys()
    with pytest.raises(nx.UserError, match="trained on all its events"):
        refit_run.test()


def test_warm_start_transfers_table_rows_by_id(source_run, tmp_path):
    frozen_config = source_run.update_config().change(optimizer={"learning_rate": 1e-30}, training={"epochs": 1})
    train(NEWER_SEQUENCES, frozen_config, tmp_path, init_from=source_run)
    run = nx.Run.load(tmp_path)
    for table_name, ids, source_ids in [
        ("item", run.data.item_ids, source_run.data.item_ids),
        ("user", run.data.user_ids, source_run.data.user_ids),
    ]:
        indices = [ids.to_pylist().index(source_id) + 1 for source_id in source_ids.to_pylist()]
        assert indices != list(range(1, len(indices) + 1))
        expected_rows = 0.5 * source_run.variables["tables"][table_name][1:]
        np.testing.assert_allclose(run.variables["tables"][table_name][indices], expected_rows, rtol=1e-6)
    assert_trees_equal(run.variables["params"], source_run.variables["params"])
    assert run.metrics["protocol"]["users"] == len(NEWER_SEQUENCES)
    with pytest.raises(nx.UserError, match="started from other weights"):
        train(NEWER_SEQUENCES, frozen_config, tmp_path)


def test_warm_start_reports_no_metric_if_source_trained_on_held_out_events(source_run, refit_run):
    config = source_run.update_config().change(training={"epochs": 1})
    truncated_sequences = [history[:-1] for history in SEQUENCES]
    for init_from, sequences in [(refit_run, NEWER_SEQUENCES), (source_run, truncated_sequences)]:
        run = train(sequences, config, init_from=init_from)
        assert not {"test", "validation"} & run.metrics.keys()
        assert not run.metrics["validations"]


def test_warm_start_does_not_validate_on_single_user_whose_target_source_trained_on(source_run):
    config = source_run.update_config().change(training={"epochs": 1})
    run = train([SEQUENCES[0][:-1], *SEQUENCES[1:]], config, init_from=source_run)
    validated_user_ids = run.data.user_vocabulary.decode(run.split.validation.users).to_pylist()
    assert sorted(map(int, validated_user_ids)) == list(range(1, len(SEQUENCES)))
    assert run.metrics["protocol"]["users"] == len(SEQUENCES)


def test_warm_start_without_metrics_resumes_with_same_arguments(source_run, refit_run, tmp_path):
    config = source_run.update_config().change(training={"epochs": 1})
    first_run = train(NEWER_SEQUENCES, config, tmp_path, init_from=refit_run)
    assert train(NEWER_SEQUENCES, config, tmp_path, init_from=refit_run).metrics == first_run.metrics


def test_warm_start_never_holds_out_trained_events_of_short_history(tmp_path):
    config = make_quick_config(training={"epochs": 1})
    source_run = train([*SEQUENCES, [1, 2]], config)
    train([*SEQUENCES, [1, 2, 3]], config, tmp_path, init_from=source_run)
    run = nx.Run.load(tmp_path)
    user = run.data.user_ids.to_pylist().index(str(len(SEQUENCES))) + 1
    assert user not in run.split.validation.users
    assert user in run.split.test.users
    result, _ = run.test()
    assert result.means() == run.metrics["test"]


def test_compute_known_lengths_matches_by_timestamp_after_old_events_expire():
    source_data = nx.Interactions.from_events(list("uuuvv"), list("cbaab"), [1, 2, 3, 1, 1])
    data = nx.Interactions.from_events(list("uuuuvw"), list("baabaa"), [2, 3, 3, 4, 5, 2])
    assert compute_known_lengths(data, source_data, source_data.histories.as_prefixes()).tolist() == [2, 0, 0]


def test_warm_start_rejects_other_weight_shapes(source_run):
    with pytest.raises(nx.UserError, match="other weight shapes"):
        train(NEWER_SEQUENCES, source_run.config.change(model={"width": 8}), init_from=source_run)
