"""What a trace found in classes and modules, or failed to find, and took to stay that way.

A hidden argument is copied, and may change in value. These are only compared, which is cheaper.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from rlx.trace.core.state import UNBOUND


def names_in(owner: Any) -> Mapping[str, Any]:
    return owner if type(owner) is dict else owner.__dict__


def attribute_names(owner: Any) -> list[str]:
    """Without those that Python itself adds to a class, on first copying or inspecting it."""
    return [name for name in [*vars(owner)] if name not in ("__slotnames__", "__annotations__")]


class Lookups:
    def __init__(self) -> None:
        #: By `id`: each owner, and the very object that it had under each name, or UNBOUND.
        self.names: dict[int, tuple[Any, dict[str, Any]]] = {}
        #: A function, what it was asked about, and its answer, which a later one must equal.
        self.answers: dict[tuple[Any, int], tuple[Callable[[Any], Any], Any, Any]] = {}

    def find(self, owner: Any, name: str) -> Any:
        """What a dict, or the `__dict__` of anything else, has under `name`; or UNBOUND."""
        found = names_in(owner).get(name, UNBOUND)
        self.names.setdefault(id(owner), (owner, {}))[1].setdefault(name, found)
        return found

    def find_all(self, owner: Any) -> None:
        self.ask(attribute_names, owner)
        for name in attribute_names(owner):
            self.find(owner, name)

    def ask(self, question: Callable[[Any], Any], subject: Any) -> Any:
        answer = question(subject)
        self.answers.setdefault((question, id(subject)), (question, subject, answer))
        return answer

    def still_hold(self) -> bool:
        for owner, expected in self.names.values():
            found = names_in(owner)
            if any(found.get(name, UNBOUND) is not value for name, value in expected.items()):
                return False
        return all(ask(subject) == answer for ask, subject, answer in self.answers.values())
