"""From a graph to `jax.lax` calls. Importing this package loads jax."""

from rlx.lower.xla.program import EXACT_OPTIONS, to_jax

__all__ = ["EXACT_OPTIONS", "to_jax"]
