"""A fast counter-based PRNG behind ordinary JAX keys.

On a CPU, threefry dropout masks cost as much as the attention model that uses them. These keys work with all of
`jax.random` and `flax.linen.Dropout`, and cost four multiplications per 32 bits. They are for dropout and training
negatives; initialization and evaluation use JAX's default PRNG.
"""

import math

import jax
import jax.extend
import jax.numpy as jnp

# `fold_in` XORs the key with this constant and `split` inverts it, so that neither repeats the key's random bits.
_FOLD_IN_SALT = 0x9E3779B9


def make_hash_key(seed: int | jax.Array) -> jax.Array:
    """Returns a key of this PRNG, as `jax.random.key` does for the default one.

    >>> jax.random.uniform(make_hash_key(0), (2, 3)).shape
    (2, 3)
    """
    return jax.random.key(seed, impl=_PRNG_IMPLEMENTATION)


def _mix_bits(words: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: a bijection of uint32 in which every input bit affects every output bit."""
    words = (words ^ (words >> 16)) * jnp.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * jnp.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def _hash_counters(key: jax.Array, counters: jax.Array) -> jax.Array:
    # The key enters again after a full mix, so that two keys' streams are not shifts of each other.
    return _mix_bits(_mix_bits(counters + key[0]) ^ key[0])


def _make_counters(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _seed_key(seed: jax.Array) -> jax.Array:
    return _mix_bits(~seed.astype(jnp.uint32))[None]


def _split_key(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return _hash_counters(~key, _make_counters(shape))[..., None]


def _fold_in_data(key: jax.Array, data: int) -> jax.Array:
    return _hash_counters(key ^ jnp.uint32(_FOLD_IN_SALT), jnp.asarray(data, jnp.uint32))[None]


def _generate_bits(key: jax.Array, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
    if bit_width == 64:
        word_pairs = _hash_counters(key, _make_counters((*shape, 2)))
        return jax.lax.bitcast_convert_type(word_pairs, jnp.uint64)
    return _hash_counters(key, _make_counters(shape)).astype(f"uint{bit_width}")


_PRNG_IMPLEMENTATION = jax.extend.random.define_prng_impl(
    # One word: XLA's compile time is exponential in the length of a chain of fused two-word keys.
    key_shape=(1,),
    seed=_seed_key,
    split=_split_key,
    random_bits=_generate_bits,
    fold_in=_fold_in_data,
    name="nextitem_hash",
    tag="hash",
)
