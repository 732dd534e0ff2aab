"""NumPy's functions, written over the ops, one module for each family."""

import functools
import importlib
import pkgutil


@functools.cache
def load_families() -> None:
    """Import every family, which registers it. Only tracing needs them, not `import rlx`."""
    for family in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{family.name}")
