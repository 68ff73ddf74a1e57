"""This module defines the random generator of dropout's masks and of the initial weights.

The n-th random number of a key is a hash of the key and the counter n. That runs and compiles
faster than JAX's default generator, Threefry. A key is two 32-bit words, and works with all of
`jax.random`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl


def _hash(key: jax.Array, counter: jax.Array) -> jax.Array:
    """Returns 32 random bits for each counter, by rounds of multiplying and of xor with a shift."""
    bits = counter * np.uint32(0x9E3779B9) + key[0]
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D) + key[1]
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)


def _counters(shape: tuple[int, ...]) -> jax.Array:
    """Returns 0, 1, 2, ... in this shape.

    The counters wrap around at 2³². So in a huge table, weights that lie 2³² apart start alike.
    """
    size = math.prod(shape)
    if size <= 2**31:
        return jnp.arange(size, dtype=jnp.uint32).reshape(shape)
    row_indexes = jax.lax.broadcasted_iota(jnp.uint32, shape, 0)
    row_size = np.uint32(math.prod(shape[1:]))
    return row_indexes * row_size + _counters((1, *shape[1:]))


def _fold_in(key: jax.Array, data: jax.Array | int) -> jax.Array:
    """Returns a new key, made from a key and a number."""
    # The salts give two different hashes of the data. The key is reversed so that neither of them
    # is among the random bits that the key itself gives.
    salts = np.array([0x85EBCA6B, 0x42B2AE35], np.uint32)
    return _hash(key[::-1], jnp.asarray(data).astype(jnp.uint32) ^ salts)


def _key_from_seed(seed: jax.Array) -> jax.Array:
    return _fold_in(jnp.array([0x243F6A88, 0x13198A2E], jnp.uint32), seed)


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns an array of new keys. The key is inverted so that they are not its random bits."""
    return _hash(~key, _counters((*shape, 2)))


def _random_bits(key: jax.Array, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
    """Returns random unsigned integers of 8, 16, 32 or 64 bits."""
    if bit_width == 64:
        halves = _hash(key, _counters((*shape, 2)))
        return jax.lax.bitcast_convert_type(halves, jnp.uint64)
    return _hash(key, _counters(shape)).astype(f"uint{bit_width}")


_GENERATOR = define_prng_impl(
    key_shape=(2,),
    seed=_key_from_seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="counter_hash",
    tag="hash",
)


def hash_key(seed: int | jax.Array) -> jax.Array:
    """Returns a JAX random key of this generator, in place of `jax.random.key(seed)`."""
    return jax.random.key(seed, impl=_GENERATOR)
