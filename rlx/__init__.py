"""A compiler for plain NumPy."""

from rlx.errors import Error

__all__ = ["Error"]
