"""The edge of what rlx implements of a library."""

from __future__ import annotations

from rlx.errors import TraceError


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
