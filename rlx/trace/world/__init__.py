"""Host calls: what compiled code leaves to Python, to be called when the program runs.

`libraries` says which calls those are, `calls` traces one, and `running` makes it.
"""
