"""From a Python function to a graph.

`program.trace_call` is the way in. docs/architecture.md has a map of the sub-packages, and
docs/glossary.md the words that they use.
"""
