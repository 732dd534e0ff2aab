"""Rewriting a user's source into calls of hooks."""
