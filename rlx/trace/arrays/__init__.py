"""Traced arrays: views, storage and indexing."""
