"""Functions that leave rlx: for a file, StableHLO, jax or torch."""
