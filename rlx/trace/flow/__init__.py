"""Branches and loops as If and While."""
