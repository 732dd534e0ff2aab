"""Devices that run through XLA. Importing this package loads jax."""

from rlx.runtime.xla.device import XlaDevice

__all__ = ["XlaDevice"]
