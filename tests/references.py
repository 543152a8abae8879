"""Slow reference implementations of every model and loss: float64 NumPy, one history at a time, from the equations.

Each `score_*` function takes the model (for its settings) and an `Inputs`, and returns the scores `[num_items + 1]` of
all items. The score of item 0 is meaningless.
"""

from typing import NamedTuple

import jax
import numpy as np

import nextitem_jax as nx


class Inputs(NamedTuple):
    tables: dict
    params: dict
    user: int
    history: np.ndarray  # oldest item first
    training_sequences: list | None  # read only by models with count statistics
    training_times: list | None  # the timestamps of `training_sequences`

    def get_recent_items(self, count):
        """Returns at most `count` items, newest first."""
        return self.history[::-1][:count]


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def softmax(logits):
    weights = np.exp(np.array(logits) - np.max(logits))
    return weights / weights.sum()


def relu(inputs):
    return np.maximum(inputs, 0)


def apply_dense(params, inputs):
    return inputs @ params["kernel"] + params.get("bias", 0)


def apply_layer_norm(params, inputs):
    normalized = (inputs - inputs.mean(-1, keepdims=True)) / np.sqrt(inputs.var(-1, keepdims=True) + 1e-8)
    return params["scale"] * normalized + params["bias"]


def apply_rnn(params, inputs):
    hidden = np.zeros(inputs.shape[1])
    states = []
    for step_input in inputs:
        hidden = np.tanh(apply_dense(params["input"], step_input) + hidden @ params["recurrent"])
        states.append(hidden)
    return np.array(states)


def apply_gru(params, inputs):
    reset_kernel, update_kernel, candidate_kernel = np.split(params["recurrent"], 3, axis=1)
    hidden = np.zeros(len(params["recurrent"]))
    states = []
    for step_input in inputs:
        input_reset, input_update, input_candidate = np.split(apply_dense(params["input"], step_input), 3)
        reset_gate = sigmoid(input_reset + hidden @ reset_kernel)
        update_gate = sigmoid(input_update + hidden @ update_kernel)
        candidate = np.tanh(input_candidate + reset_gate * (hidden @ candidate_kernel))
        hidden = (1 - update_gate) * hidden + update_gate * candidate
        states.append(hidden)
    return np.array(states)


def apply_lstm(params, inputs):
    input_peephole, forget_peephole, output_peephole = params.get("peepholes", (0, 0, 0))
    hidden = np.zeros(inputs.shape[1])
    cell = 0
    states = []
    for step_input in inputs:
        logits = apply_dense(params["input"], step_input) + hidden @ params["recurrent"]
        input_logit, forget_logit, output_logit, candidate_logit = np.split(logits, 4)
        forget_gate = sigmoid(forget_logit + 1 + forget_peephole * cell)
        input_gate = sigmoid(input_logit + input_peephole * cell)
        cell = forget_gate * cell + input_gate * np.tanh(candidate_logit)
        hidden = sigmoid(output_logit + output_peephole * cell) * np.tanh(cell)
        states.append(hidden)
    return np.array(states)


def apply_attention(params, inputs, context, head_count=1):
    queries = apply_dense(params["query"], inputs)
    keys = apply_dense(params["key"], context)
    values = apply_dense(params["value"], context)
    outputs = np.zeros_like(queries)
    for head in np.arange(queries.shape[1]).reshape(head_count, -1):
        for position in range(len(queries)):
            visible = slice(position + 1)
            relative_bias = params["lag"][visible][::-1] if "lag" in params else 0
            logits = keys[visible, head] @ queries[position, head] / len(head) ** 0.5 + relative_bias
            outputs[position, head] = softmax(logits) @ values[visible, head]
    return outputs


def get_causal_windows(inputs, size):
    """Returns, for each position, at most `size` rows of `inputs`, newest first."""
    return [inputs[: position + 1][::-1][:size] for position in range(len(inputs))]


def apply_cnn(params, inputs, kernel_size=1, pool_size=1):
    def convolve(layer, features):
        windows = get_causal_windows(features, kernel_size)
        return np.array([window.ravel() @ layer["kernel"][: window.size] + layer["bias"] for window in windows])

    hidden = relu(convolve(params["first"], inputs))
    pooled = np.array([window.max(0) for window in get_causal_windows(hidden, pool_size)])
    return convolve(params["second"], pooled)


def count_items(sequences, num_items):
    return np.array([sum(list(items).count(item) for items in sequences) for item in range(num_items + 1)], float)


def count_transitions(sequences, num_items, order, decay):
    counts = np.zeros((num_items + 1, num_items + 1))
    for items in sequences:
        for later in range(len(items)):
            for earlier in range(max(later - order, 0), later):
                counts[items[earlier], items[later]] += decay ** (later - earlier - 1)
    return counts


def compute_transition_strengths(sequences, num_items, order, decay):
    counts = np.maximum(count_items(sequences, num_items), 1)
    return count_transitions(sequences, num_items, order, decay) / counts[:, None] ** 0.5 / counts**0.25


def score_translation(model, inputs, pooled_items):
    tables = inputs.tables
    query = tables["user"][inputs.user] + inputs.params["translation"] + pooled_items
    return tables["bias"] - np.linalg.norm(query - tables["item"], axis=1) ** (2 if model.squared else 1)


def score_transrec(model, inputs):
    return score_translation(model, inputs, inputs.tables["item"][inputs.history[-1]])


def score_atm(model, inputs):
    tables, params, user, *_ = inputs
    recent = tables["item"][inputs.get_recent_items(model.order)]
    if model.aggregation == "max":
        pooled = recent.max(0)
    elif model.aggregation == "average" or model.order == 1:
        pooled = recent.mean(0)
    else:
        hidden = apply_dense(params["item_projection"], recent)
        if model.aggregation == "position-attention":
            hidden += apply_dense(params["lag_projection"], params["lag"][: len(recent)])
        pooled = softmax(np.tanh(hidden) @ tables["user"][user]) @ recent
    return score_translation(model, inputs, pooled)


def score_bprmf(model, inputs):
    tables = inputs.tables
    return tables["item"] @ tables["user"][inputs.user] + tables.get("bias", 0)


def score_fmc(model, inputs):
    tables = inputs.tables
    return tables["item"] @ tables["previous"][inputs.history[-1]]


def score_fpmc(model, inputs):
    tables = inputs.tables
    preference_keys, transition_keys = np.split(tables["item"], [model.width], axis=1)
    return preference_keys @ tables["user"][inputs.user] + transition_keys @ tables["previous"][inputs.history[-1]]


def score_prme(model, inputs):
    tables = inputs.tables
    preference_distances = ((tables["user"][inputs.user] - tables["preference"]) ** 2).sum(1)
    sequence_distances = ((tables["sequence"][inputs.history[-1]] - tables["sequence"]) ** 2).sum(1)
    return -model.alpha * preference_distances - (1 - model.alpha) * sequence_distances


def score_fossil(model, inputs):
    tables, params, user, *_ = inputs
    items = inputs.get_recent_items(model.max_length)
    query = tables["previous"][items].sum(0) / len(items) ** model.alpha
    for lag, item in enumerate(items[: model.order]):
        query += (params["lag"][lag] + tables["user_lag"][user, lag]) * tables["previous"][item]
    return tables["item"] @ query + tables["bias"]


def score_neumf(model, inputs):
    tables, params, user, *_ = inputs
    first_kernel = np.vstack([params["user_layer"]["kernel"], params["item_layer"]["kernel"]])
    output_weights = np.concatenate([params["gmf_weights"], params["mlp_weights"]])

    def score_item(item):
        embeddings = np.concatenate([tables["mlp_user"][user], tables["mlp_item"][item]])
        hidden = relu(embeddings @ first_kernel + params["user_layer"]["bias"])
        for layer in range(len(model.hidden) - 1):
            hidden = relu(hidden @ params[f"kernel_{layer}"] + params[f"bias_{layer}"])
        return np.concatenate([tables["user"][user] * tables["item"][item], hidden]) @ output_weights + params["offset"]

    return np.array([score_item(item) for item in range(model.num_items + 1)])


def compute_marank_states(model, tables, params, user, history):
    """Returns MARank's states m and m'."""

    def apply_residual(name, inputs):
        return relu(inputs + apply_dense(params[name], inputs))

    def pool(hidden, values, name):
        return softmax(sigmoid(np.tanh(hidden) @ params[name])) @ values

    newest_item = history[-1]
    window = [*history[::-1], *[newest_item] * model.order][: model.order]
    user_state = tables["user"][user]
    item_states = tables["sequence"][window]
    level_states = np.zeros((model.depth + 1, model.width))
    for level in range(model.depth + 1):
        if level > 0:
            user_state = apply_residual(f"user_residual_{level}", user_state)
            item_states = apply_residual(f"item_residual_{level}", item_states)
        hidden = apply_dense(params[f"item_{level}"], item_states) + apply_dense(params[f"user_{level}"], user_state)
        level_states[level] = pool(hidden, item_states, f"attention_{level}")
    level_states[0] += tables["sequence"][newest_item]
    individual_state = pool(apply_dense(params["order"], level_states), level_states, "order_attention")
    union_state = individual_state
    for level in range(1, model.depth + 1):
        union_state = apply_residual(f"union_residual_{level}", union_state)
    return individual_state, union_state


def score_marank(model, inputs):
    tables, params, user, history, *_ = inputs
    state = sum(compute_marank_states(model, tables, params, user, history))
    return tables["preference"] @ tables["user"][user] + tables["sequence"] @ state


def score_caser(model, inputs):
    tables, params, user, history, *_ = inputs
    window = np.zeros((model.order, model.width))
    window[: len(history)] = tables["previous"][inputs.get_recent_items(model.order)]
    features = list(params["vertical"].T @ window + params["vertical_bias"])
    for height, bias in enumerate(params["horizontal_bias"].reshape(model.order, -1), 1):
        patches = [window[lag : lag + height].ravel() for lag in range(model.order - height + 1)]
        features.append(relu(patches @ params[f"horizontal_{height}"] + bias).max(0))
    hidden = relu(apply_dense(params["hidden"], np.concatenate(features)))
    return tables["item"] @ np.concatenate([hidden, tables["user"][user]]) + tables["bias"]


def score_gru4rec(model, inputs):
    tables, params, *_ = inputs
    states = apply_gru(params["gru"], tables["item"][inputs.history[-model.max_length :]])
    return tables["item"] @ states[-1] + tables["bias"]


def score_narm(model, inputs):
    tables, params, *_ = inputs
    states = apply_gru(params["gru"], tables["item"][inputs.history[-model.max_length :]])
    hidden = sigmoid(apply_dense(params["state"], states) + apply_dense(params["last_state"], states[-1]))
    attended = softmax(hidden @ params["attention"]) @ states
    return tables["item"] @ apply_dense(params["bilinear"], np.concatenate([attended, states[-1]]))


def score_hybrid(model, inputs):
    tables, params, *_ = inputs
    items = inputs.history[-model.max_length :]
    states = model.width**0.5 * tables["item"][items] + params["position"][: len(items)][::-1]
    for index, layer_type in enumerate(model.layers * model.blocks):
        normalized = apply_layer_norm(params[f"norm_{index}"], states)
        layer = params[f"{layer_type}_{index}"]
        match layer_type:
            case "attention":
                outputs = apply_attention(layer, normalized, normalized if model.pre_norm else states, model.heads)
            case "cnn":
                outputs = apply_cnn(layer, normalized, model.kernel_size, model.pool_size)
            case "rnn":
                outputs = apply_rnn(layer, normalized)
            case "lstm":
                outputs = apply_lstm(layer, normalized)
            case "bilstm":
                backward_outputs = apply_lstm(params[f"bilstm_{index}_backward"], normalized[::-1])[::-1]
                outputs = apply_lstm(layer, normalized) + backward_outputs
        states = (states if model.pre_norm else normalized) + outputs
    return tables["item" if model.tied else "output"] @ apply_layer_norm(params["final_norm"], states[-1])


def encode_auto(model, inputs):
    tables, params, *_ = inputs
    items = inputs.history[-model.max_history :]
    ages = np.ceil(np.log2(np.arange(len(items), 0, -1))).astype(int)
    states = (tables["item"] + tables.get("context", 0))[items] / 0.02 + params["age"][ages]
    for block in range(model.blocks):
        normalized = apply_layer_norm(params[f"mixing_norm_{block}"], states)
        taps = params[f"filter_{block}"]
        convolved = [(taps[: len(window)] * window).sum(0) for window in get_causal_windows(normalized, model.taps)]
        gate = 1 + np.tanh(apply_dense(params[f"gate_{block}"], normalized) / 2)
        states += gate * (apply_attention(params[f"attention_{block}"], normalized, normalized) + convolved)
        states += apply_cnn(params[f"cnn_{block}"], apply_layer_norm(params[f"cnn_norm_{block}"], states))
    return apply_layer_norm(params["final_norm"], states)


def score_auto_repeats(model, inputs, states):
    params = inputs.params
    recent_items = list(inputs.get_recent_items(model.max_history))
    query_terms, occurrence_terms = apply_dense(params["repeat_state"], states[::-1]).T / model.width**0.5
    boosts = np.zeros(model.num_items + 1)
    for item in set(recent_items):
        lag = recent_items.index(item)
        count_term = params["repeat_count"] * np.log(recent_items.count(item))
        boosts[item] = params["repeat_lag"][lag] + query_terms[0] + occurrence_terms[lag] + count_term
    return boosts


def score_auto_prior(model, inputs):
    sequences = inputs.training_sequences
    strengths = compute_transition_strengths(sequences, model.num_items, order=10, decay=0.8)
    recent_items = inputs.get_recent_items(min(model.max_history, 6))
    evidence = sum(0.6**lag * np.log1p(strengths[item] / 0.2) for lag, item in enumerate(recent_items))
    counts = count_items(sequences, model.num_items)
    late_counts = np.zeros(len(counts))
    for items in sequences:
        np.add.at(late_counts, items[::-1], 0.85 ** np.arange(len(items)))
    trend = np.log((late_counts * counts.sum() / late_counts.sum() + 10) / (counts + 10))
    return evidence + 0.1 * np.log(np.maximum(counts, 1)) + 0.5 * trend


def score_auto(model, inputs):
    states = encode_auto(model, inputs)
    keys = inputs.tables["item"]
    cosines = keys @ states[-1] / np.linalg.norm(states[-1]) / np.linalg.norm(keys, axis=1)
    repeat_boosts = score_auto_repeats(model, inputs, states) if model.repeats else 0
    return cosines + repeat_boosts + model.prior * score_auto_prior(model, inputs)


def score_popular(model, inputs):
    return count_items(inputs.training_sequences, model.num_items)


def score_recentpopular(model, inputs):
    all_times = np.concatenate(inputs.training_times)
    scores = np.zeros(model.num_items + 1)
    for item, time in zip(np.concatenate(inputs.training_sequences), all_times, strict=True):
        age = np.mean(all_times > time)
        scores[item] += 2 ** (-age / model.half_life)
    return scores


def score_userfrequency(model, inputs):
    counts = count_items(inputs.training_sequences, model.num_items)
    return count_items([inputs.get_recent_items(model.max_length)], model.num_items) + 0.5 * counts / counts.max()


def score_markov(model, inputs):
    counts = count_items(inputs.training_sequences, model.num_items)
    forward = count_transitions(inputs.training_sequences, model.num_items, model.order, model.decay)
    transitions = (forward + model.backward * forward.T) / np.maximum(counts, 1)[:, None] ** model.damping
    recent_items = inputs.get_recent_items(model.order)
    evidence = sum(model.decay**lag * transitions[item] for lag, item in enumerate(recent_items))
    return evidence + 1e-6 * counts / counts.max()


def split_variables(variables):
    """Returns the tables and the params, in float64."""
    variables = jax.tree.map(lambda array: np.asarray(array, np.float64), variables)
    return variables["tables"], variables["params"]


def compute_scores(model, variables, user, history, training_sequences=None, training_times=None):
    """Returns the reference scores `[num_items + 1]` of a registered model. Count statistics are recomputed."""
    name = "hybrid" if isinstance(model, nx.Hybrid) else type(model).__name__.lower()
    inputs = Inputs(*split_variables(variables), user, np.asarray(history), training_sequences, training_times)
    return globals()[f"score_{name}"](model, inputs)


def compute_loss(name, positive, negatives, *, sample_count, num_items, log_q=0):
    """Returns one target's loss.

    Args:
        name: the name of the loss.
        positive: the target's score.
        negatives: the scores of the unmasked negatives.
        sample_count: the number of negatives before masking.
        num_items: the size of the catalogue.
        log_q: the log sampling probabilities of the target and then of `negatives`.
    """
    positive = float(positive)
    negatives = np.asarray(negatives, np.float64)
    if name == "bpr":
        return -np.log(sigmoid(positive - negatives)).sum() / max(len(negatives), 1)
    if name == "bce":
        return -np.log(sigmoid(positive)) - np.log(sigmoid(-negatives)).sum()
    if name == "gbce":
        sampling_rate = sample_count / (num_items - 1)
        beta = sampling_rate * (0.75 * (1 - 1 / sampling_rate) + 1 / sampling_rate)
        return (-np.log(sigmoid(positive) ** beta) - np.log(sigmoid(-negatives)).sum()) / (sample_count + 1)
    logits = np.append(positive, negatives)
    if name == "sampled-softmax":
        logits -= log_q
    return -np.log(softmax(logits)[0])
