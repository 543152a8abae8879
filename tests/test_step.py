"""The objective and the row-sparse train step, against slow or dense implementations."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import references
from helpers import assert_trees_close, make_quick_config, make_random_sequences, make_small_model

import nextitem_jax as nx
from nextitem_jax.data.chunks import Chunks
from nextitem_jax.data.packing import PackedRows
from nextitem_jax.devices import replicate
from nextitem_jax.models.base import Variables
from nextitem_jax.models.leaks import make_random_variables
from nextitem_jax.prng import make_hash_key
from nextitem_jax.sampling import Sampler
from nextitem_jax.training import objective
from nextitem_jax.training.job_factory import create_job
from nextitem_jax.training.step import Trainer, make_chunk_runner

LOSS_NAMES = ["bpr", "bce", "gbce", "softmax", "sampled-softmax"]
GRADIENT_MODEL_NAMES = [name for name, model_class in nx.MODELS.items() if model_class.is_gradient_trained]
FAST_MODEL_LOSS_PAIRS = [
    ("atm", "bpr"),
    ("auto", "sampled-softmax"),
    ("attention-cnn", "sampled-softmax"),
    ("neumf", "gbce"),
    ("gru4rec", "softmax"),
    ("caser", "bce"),
]
MODEL_LOSS_PAIRS = [
    pytest.param(*pair, marks=() if pair in FAST_MODEL_LOSS_PAIRS else pytest.mark.slow)
    for pair in itertools.product(GRADIENT_MODEL_NAMES, LOSS_NAMES)
]

SEQUENCES = make_random_sequences(users=7, items=60, shortest=6, longest=30)
SPLIT = nx.leave_one_out(nx.Interactions.from_sequences(SEQUENCES))
TRAIN = SPLIT.train.to_histories()

compute_total_loss = jax.jit(objective.compute_total_loss, static_argnums=(0, 1))
draw_step_samples = jax.jit(objective.draw_step_samples, static_argnums=1)


@dataclasses.dataclass(frozen=True)
class StepInputs:
    """The inputs of one train step over all rows of `SPLIT`."""

    model: nx.Model
    loss: nx.Loss
    variables: Variables
    rows: PackedRows
    sampler: Sampler

    def make_chunk(self, device_count=1):
        """Returns a chunk of one step."""
        return Chunks(self.rows, batch_size=10**6, seed=0, num_devices=device_count)[0]

    def get_batch_and_samples(self):
        """Returns the batch of the step on one device, and the samples that the step draws."""
        batch = jax.tree.map(lambda field: field[0, 0], self.make_chunk())
        first_step_key = jax.random.fold_in(make_hash_key(0), 0)
        return batch, objective.draw_step_samples(first_step_key, self.loss, self.sampler, batch)


def make_step_inputs(model, loss):
    model = model.sized(SPLIT.num_items, len(SPLIT.train))
    rows = nx.training_rows(
        SPLIT.train, regime=model.regime, max_history=model.max_history, min_history=model.min_history
    )
    sampler = objective.make_training_sampler(SPLIT, loss, exclude_seen=True)
    return StepInputs(model, loss, make_random_variables(model), rows, sampler)


def compute_batch_loss(inputs, batch, samples):
    return compute_total_loss(inputs.model, inputs.loss, inputs.variables, inputs.sampler, batch, samples)


def split_history(user, target):
    """Returns the training items of `user` before `target`, and those from `target` on."""
    history = TRAIN.items[TRAIN.offsets[user - 1] : TRAIN.offsets[user]].tolist()
    target_index = history.index(target)
    return history[:target_index], history[target_index:]


def run_step(inputs, optimizer_factory, learning_rate, device_count=1, **trainer_options):
    """Returns the variables after one step."""
    devices = tuple(jax.devices()[:device_count])
    trainer = Trainer(inputs.model, inputs.loss, optimizer_factory, learning_rate, **trainer_options)
    state = dataclasses.replace(trainer.init(0), variables=inputs.variables)
    arguments = replicate((trainer, state, inputs.sampler), devices)
    state, _ = make_chunk_runner(devices)(*arguments, inputs.make_chunk(device_count))
    return jax.device_get(state.variables)


def compute_step_gradients(inputs, device_count, **trainer_options):
    # Adam would hide a wrong scale, so the step is plain SGD with learning rate 1.
    updated_variables = run_step(inputs, optax.sgd, 1.0, device_count, **trainer_options)
    return jax.tree.map(np.subtract, inputs.variables, updated_variables)


def compute_dense_gradients(inputs):
    batch, samples = inputs.get_batch_and_samples()

    def compute_mean_loss(variables):
        total = objective.compute_total_loss(inputs.model, inputs.loss, variables, inputs.sampler, batch, samples)
        return total / inputs.rows.num_targets

    return jax.jit(jax.grad(compute_mean_loss))(inputs.variables)


def apply_dense_update(optimizer, variables, gradients):
    updates, _ = optimizer.update(gradients, optimizer.init(variables), variables)
    return optax.apply_updates(variables, updates)


@pytest.mark.parametrize(
    ("loss_name", "shared", "popularity", "lookahead"),
    [
        *itertools.product(LOSS_NAMES, [None], [0, 0.7], [()]),
        ("sampled-softmax", False, 0.7, ()),
        ("bpr", True, 0, ()),
        ("sampled-softmax", None, 0.7, (0.5, 0.2)),
        ("bce", None, 0, (0.5,)),
    ],
)
def test_total_loss_matches_loop_over_targets(loss_name, shared, popularity, lookahead):
    loss = nx.Loss(loss_name, negatives=5, shared=shared, popularity=popularity, temperature=0.5, lookahead=lookahead)
    inputs = make_step_inputs(make_small_model("atm"), loss)
    batch = inputs.rows.batch()
    samples = draw_step_samples(make_hash_key(1), loss, inputs.sampler, batch)
    assert samples.negatives.shape[-1] == (SPLIT.num_items if loss_name == "softmax" else 5)
    log_q = popularity * np.log(1.0 + SPLIT.item_counts)
    expected = 0
    for row, position in np.argwhere(batch.targets):
        user = batch.users[row, position]
        target = batch.targets[row, position]
        context, future_items = split_history(user, target)
        scores = references.compute_scores(inputs.model, inputs.variables, user, context) / loss.temperature
        negatives = np.asarray(samples.negatives)
        if not loss.uses_shared_negatives:
            negatives = negatives[row, position]
            assert set(negatives).isdisjoint(context + future_items)
        negatives = negatives[negatives != target]
        for weight, positive in zip([1, *lookahead], future_items, strict=False):
            expected += weight * references.compute_loss(
                loss_name,
                scores[positive],
                scores[negatives],
                sample_count=5,
                num_items=SPLIT.num_items,
                log_q=log_q[[positive, *negatives]],
            )
    assert compute_batch_loss(inputs, batch, samples) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("loss_name", ["softmax", "sampled-softmax"])
def test_total_loss_excludes_context_items_from_shared_negatives(loss_name):
    loss = nx.Loss(loss_name, negatives=20, avoid="history")
    inputs = make_step_inputs(make_small_model("atm"), loss)
    batch = inputs.rows.batch()
    samples = draw_step_samples(make_hash_key(1), loss, inputs.sampler, batch)
    expected = 0
    for row, position in np.argwhere(batch.targets):
        user = batch.users[row, position]
        target = batch.targets[row, position]
        context, _ = split_history(user, target)
        scores = references.compute_scores(inputs.model, inputs.variables, user, context)
        negatives = np.asarray(samples.negatives)[~np.isin(samples.negatives, [target, *context])]
        expected += np.log1p(np.exp(scores[negatives] - scores[target]).sum())
    assert compute_batch_loss(inputs, batch, samples) == pytest.approx(expected, rel=1e-4)


def test_total_loss_adds_auxiliary_loss_once_per_target():
    plain_inputs = make_step_inputs(make_small_model("marank", dropout=0.0, state_penalty=0.0), nx.Loss())
    penalized_inputs = make_step_inputs(make_small_model("marank", dropout=0.0, state_penalty=0.25), nx.Loss())
    batch, samples = plain_inputs.get_batch_and_samples()
    tables, weights = references.split_variables(plain_inputs.variables)
    states = [
        references.compute_marank_states(plain_inputs.model, tables, weights, user, history[:length])
        for user, history in enumerate(np.split(TRAIN.items, TRAIN.offsets[1:-1]), 1)
        for length in range(1, len(history))
    ]
    plain_loss = compute_batch_loss(plain_inputs, batch, samples)
    penalized_loss = compute_batch_loss(penalized_inputs, batch, samples)
    assert penalized_loss - plain_loss == pytest.approx(0.25 * np.square(states).sum(), rel=1e-4)


@pytest.mark.parametrize(("model_name", "loss_name"), MODEL_LOSS_PAIRS)
def test_step_gradients_match_dense_gradients_on_any_device_count(model_name, loss_name):
    lookahead = (0.5,) if model_name in ("auto", "atm") else ()
    settings = {"transrec": {"unit_ball": False}, "auto": {"repeats": True}}.get(model_name, {})
    loss = nx.Loss(loss_name, negatives=3, popularity=0.5, lookahead=lookahead)
    inputs = make_step_inputs(make_small_model(model_name, **settings), loss)
    expected = compute_dense_gradients(inputs)
    assert all(np.abs(table).max() > 1e-5 for table in expected["tables"].values())
    for device_count in (1, 2, 4) if model_name == "atm" else (1, 4):
        assert_trees_close(compute_step_gradients(inputs, device_count), expected, rtol=2e-3, atol=2e-6)


@pytest.mark.parametrize("device_count", [1, 4])
def test_step_adds_l2_gradient_once_per_lookup(device_count):
    inputs = make_step_inputs(make_small_model("transrec", unit_ball=False), nx.Loss("bpr"))
    batch, samples = inputs.get_batch_and_samples()
    table_l2 = {"user": 0.5, "item": 2.0}
    weight_l2 = 0.1
    lookups = {"user": [batch.users], "item": [batch.items, batch.targets, samples.negatives]}
    expected = jax.tree.map(np.array, compute_dense_gradients(inputs))
    for name, id_arrays in lookups.items():
        for row in np.concatenate([ids[ids > 0] for ids in id_arrays]):
            l2_gradient = table_l2[name] * inputs.variables["tables"][name][row]
            expected["tables"][name][row] += l2_gradient / inputs.rows.num_targets
    expected["params"]["translation"] += weight_l2 * inputs.variables["params"]["translation"]
    actual = compute_step_gradients(inputs, device_count, table_l2=table_l2, weight_l2=weight_l2)
    assert_trees_close(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("optimizer", [optax.adamw(0.1, weight_decay=0.5), optax.adagrad(0.1), optax.sgd(0.1, 0.9)])
def test_step_updates_only_active_rows_unless_dense(optimizer):
    inputs = make_step_inputs(make_small_model("fmc"), nx.Loss("bpr"))
    gradients = compute_dense_gradients(inputs)
    dense_variables = apply_dense_update(optimizer, inputs.variables, gradients)

    def get_rows(variables):
        return variables["tables"]["previous"][1:]

    is_active = np.any(get_rows(gradients), axis=1, keepdims=True)
    assert 0 < is_active.mean() < 1
    expected_rows = np.where(is_active, get_rows(dense_variables), get_rows(inputs.variables))
    np.testing.assert_allclose(get_rows(run_step(inputs, lambda _: optimizer, 0.1)), expected_rows, atol=1e-4)
    assert_trees_close(run_step(inputs, lambda _: optimizer, 0.1, sparse=False), dense_variables, atol=1e-4)


def test_step_supports_optimizer_with_factored_state():
    optimizer = optax.adafactor(0.1, min_dim_size_to_factor=4)
    inputs = make_step_inputs(make_small_model("fmc"), nx.Loss("bpr"))
    expected = apply_dense_update(optimizer, inputs.variables, compute_dense_gradients(inputs))
    assert_trees_close(run_step(inputs, lambda _: optimizer, 0.1), expected, atol=1e-4)


def test_step_applies_weight_constraint_after_update():
    inputs = make_step_inputs(make_small_model("transrec"), nx.Loss("bpr"))
    inputs = dataclasses.replace(inputs, variables=jax.tree.map(lambda leaf: leaf / 3, inputs.variables))
    tables = run_step(inputs, optax.adam, 5.0)["tables"]
    assert np.linalg.norm(tables["item"], axis=1).max() == pytest.approx(1)
    assert np.linalg.norm(tables["user"], axis=1).max() > 5


@pytest.mark.parametrize(("model_name", "loss_name"), [("atm", "bpr"), ("attention-cnn", "softmax")])
def test_step_on_padding_gives_no_loss_and_no_gradient(model_name, loss_name):
    job = create_job(SPLIT, make_quick_config(model_name, loss={"name": loss_name}), jax.devices()[:1])
    trainer = dataclasses.replace(job.trainer, optimizer_factory=optax.sgd, learning_rate=1.0)
    sampler = objective.make_training_sampler(SPLIT, job.config.loss, exclude_seen=True)
    initial_state = jax.device_get(trainer.init(0))
    padding_chunk = jax.tree.map(jnp.zeros_like, job.chunks[0])
    arguments = replicate((initial_state, sampler), job.devices)
    state, total_loss = make_chunk_runner(job.devices)(trainer, *arguments, padding_chunk)
    assert total_loss == 0
    assert_trees_close(state.variables, initial_state.variables, rtol=0, atol=0)
