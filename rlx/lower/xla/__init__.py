"""From a graph to `jax.lax` calls."""
