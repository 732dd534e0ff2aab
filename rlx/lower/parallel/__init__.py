"""Proving that the trips of a counted loop are independent, so that a backend may spread them."""
