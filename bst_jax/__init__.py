"""The Behavior Sequence Transformer in JAX and Flax."""
