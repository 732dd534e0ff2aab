"""The edge of what rlx implements of a library."""

from __future__ import annotations

import importlib

from rlx.errors import TraceError

#: For a part of a library, such as "scipy.stats", the modules of rlx's that implement it.
FAMILIES: dict[str, list[str]] = {}


def load_family(name: str) -> None:
    """Import what rlx has of the part of a library that this dotted name is in."""
    for module in FAMILIES.get(".".join(name.split(".")[:2]), ()):
        importlib.import_module(module)


class NotCovered(TraceError):
    """rlx implements this function, but not for these arguments.

    An implementation raises it before it has written anything, and the call then goes to the
    library's own function, on the host. The user sees it only where that is impossible.
    """

    def __init__(self, function: str, argument: str) -> None:
        super().__init__(
            f"`{function}` is not compiled with {argument}.",
            hint="Call it outside the compiled function, or in a way that docs/scipy.md lists.",
        )
