"""Functions of functions: derivatives, `vmap`, custom rules and explicit control flow."""
