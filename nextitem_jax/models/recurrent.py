"""Recurrent layers over a packed row. The state is reset to zero at the start of each segment.

Each layer projects all its inputs in one matrix product before the scan, so a step multiplies only the state.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.layers import GLOROT, Dense

State = tuple[jax.Array, ...]  # arrays `[width]`, of which the first is the output

_INPUT_GATE, _FORGET_GATE, _OUTPUT_GATE = range(3)  # rows of an LSTM's peephole weights


def scan_segments(
    step: Callable[[State, jax.Array], State],
    zero_state: State,
    inputs: jax.Array,
    row: Batch,
    *,
    reverse: bool = False,
) -> jax.Array:
    """Runs a recurrence along each segment of a row.

    Args:
        step: maps a state and one position's input to the next state.
        zero_state: a state of zeros.
        inputs: `[length, ...]`.
        row: the packed row.
        reverse: whether to run from the end of each segment to its start.

    Returns:
        `[length, width]`, the first array of the state at each position.
    """
    continues_segment = row.segments == jnp.roll(row.segments, -1 if reverse else 1)

    def advance_state(state: State, position: tuple[jax.Array, jax.Array]) -> tuple[State, jax.Array]:
        step_input, carry_mask = position
        state = step(tuple(array * carry_mask for array in state), step_input)
        output, *_ = state
        return state, output

    carry_masks = continues_segment.astype(inputs.dtype)
    _, outputs = jax.lax.scan(advance_state, zero_state, (inputs, carry_masks), reverse=reverse)
    return outputs


class Rnn(nn.Module):
    """The Elman RNN.

        h = tanh(x W + h U + b)

    Attributes:
        width: the size of the state.
    """

    width: int

    @nn.compact
    def __call__(self, inputs: jax.Array, row: Batch) -> jax.Array:
        """Returns the states `[length, width]` for `inputs` `[length, features]`."""
        recurrent_kernel = self.param("recurrent", GLOROT, (self.width, self.width))

        def step(state: State, projected_input: jax.Array) -> State:
            (hidden,) = state
            return (jnp.tanh(projected_input + hidden @ recurrent_kernel),)

        zeros = jnp.zeros(self.width, inputs.dtype)
        return scan_segments(step, (zeros,), Dense(self.width, name="input")(inputs), row)


class Gru(nn.Module):
    """The GRU, with its reset gate applied after the matrix product, so that a step needs only one.

        r, g = sigmoid(x W + h U + b)
        n = tanh(x W_n + b_n + r * (h U_n))
        h = (1 - g) * h + g * n

    Attributes:
        width: the size of the state.
    """

    width: int

    @nn.compact
    def __call__(self, inputs: jax.Array, row: Batch) -> jax.Array:
        """Returns the states `[length, width]` for `inputs` `[length, features]`."""
        recurrent_kernel = self.param("recurrent", GLOROT, (self.width, 3 * self.width))

        def step(state: State, projected_input: jax.Array) -> State:
            (hidden,) = state
            input_reset, input_update, input_candidate = jnp.split(projected_input, 3)
            hidden_reset, hidden_update, hidden_candidate = jnp.split(hidden @ recurrent_kernel, 3)
            reset_gate = nn.sigmoid(input_reset + hidden_reset)
            candidate = jnp.tanh(input_candidate + reset_gate * hidden_candidate)
            update_gate = nn.sigmoid(input_update + hidden_update)
            return (hidden + update_gate * (candidate - hidden),)

        zeros = jnp.zeros(self.width, inputs.dtype)
        return scan_segments(step, (zeros,), Dense(3 * self.width, name="input")(inputs), row)


class Lstm(nn.Module):
    """The LSTM, with 1 added to the logit of its forget gate.

        i, f, o = sigmoid(x W + h U + b)
        c = f * c + i * tanh(x W_c + h U_c + b_c)
        h = o * tanh(c)

    Attributes:
        width: the size of the state.
        peepholes: whether to add w * c to the logit of each gate.
        reverse: whether to run from the end of each segment to its start.
    """

    width: int
    peepholes: bool = False
    reverse: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array, row: Batch) -> jax.Array:
        """Returns the hidden states `[length, width]` for `inputs` `[length, features]`."""
        recurrent_kernel = self.param("recurrent", GLOROT, (self.width, 4 * self.width))
        peephole_weights = self.param("peepholes", GLOROT, (3, self.width)) if self.peepholes else None

        def compute_gate(gate_index: int, logit: jax.Array, cell: jax.Array) -> jax.Array:
            if peephole_weights is not None:
                logit += peephole_weights[gate_index] * cell
            return nn.sigmoid(logit)

        def step(state: State, projected_input: jax.Array) -> State:
            hidden, cell = state
            logits = projected_input + hidden @ recurrent_kernel
            input_logit, forget_logit, output_logit, candidate_logit = jnp.split(logits, 4)
            retained = compute_gate(_FORGET_GATE, forget_logit + 1, cell) * cell
            cell = retained + compute_gate(_INPUT_GATE, input_logit, cell) * jnp.tanh(candidate_logit)
            hidden = compute_gate(_OUTPUT_GATE, output_logit, cell) * jnp.tanh(cell)
            return hidden, cell

        zeros = jnp.zeros(self.width, inputs.dtype)
        projected_inputs = Dense(4 * self.width, name="input")(inputs)
        return scan_segments(step, (zeros, zeros), projected_inputs, row, reverse=self.reverse)
