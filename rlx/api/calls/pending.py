"""The errors of calls that have not been waited for."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rlx.runtime.device import DeviceBuffer


class Pending:
    """The error, if any, of a call and of the calls that fed it.

    The results of a call that failed raise its error for good. The arrays that it wrote are the
    user's own, and must not be lost, so each of those raises it at most once.
    """

    __slots__ = ("check", "depth", "earlier", "has_raised", "written")

    #: Errors are checked, which waits, before this many calls in a row go unchecked.
    LONGEST_CHAIN = 256

    def __init__(
        self,
        check: Callable[[], None] | None,
        earlier: list[Pending],
        written: Iterable[DeviceBuffer],
    ) -> None:
        self.check, self.earlier = check, [x for x in dict.fromkeys(earlier) if x.depth]
        self.depth: int = 1 + max((x.depth for x in self.earlier), default=0)
        self.written, self.has_raised = tuple(map(id, written)), False

    def resolve(self) -> None:
        try:
            for earlier in self.earlier:
                earlier.resolve()
            if self.check:
                self.check()
        except Exception:
            self.has_raised = True
            raise
        self.check, self.earlier, self.depth = None, [], 0

    def passes_on(self, buffer: DeviceBuffer) -> bool:
        """Whether a call that is given `buffer` inherits this."""
        return not (self.has_raised and id(buffer) in self.written)


def raise_pending(buffer: DeviceBuffer) -> None:
    """Raise the error of any call that the contents of `buffer` come from."""
    if pending := buffer.pending:
        try:
            pending.resolve()
        finally:
            if buffer.pending is pending and not pending.passes_on(buffer):
                buffer.pending = None
