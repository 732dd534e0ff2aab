"""SciPy's objects as containers, so that their arrays are traced and never go stale.

The copy that a trace holds is of SciPy's own class, but all that it has is a *recipe*: the call
that would make it, with traced arguments. Wherever it reaches the host, that call is made.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rlx.errors import TraceError
from rlx.trace.core import containers, coverage
from rlx.trace.core.containers import ByIdentity, Container, Split
from rlx.trace.core.coverage import RECIPE, NotCovered
from rlx.trace.core.state import current
from rlx.trace.core.world import start_again
from rlx.trace.host.arguments import Resident


class Recipe(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = {}


class _Call(NamedTuple):
    """What is fixed about a recipe."""

    function: Callable[..., Any]
    names: tuple[str, ...]


#: By class, what gives the recipe of a real instance, or None if it has none that rlx covers.
_FINDERS: dict[type, Callable[[Any], Recipe | None]] = {}


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function as the user's code would: traced if rlx can, and else on the host."""
    return current().outside.hooks.callee(function)(*args, **kwargs)


def from_recipe(cls: type, recipe: Recipe) -> Any:
    made: Any = current().made(object.__new__(cls))
    vars(made)[RECIPE] = recipe
    return made


def recipe_of(x: Any) -> Recipe | None:
    return vars(x).get(RECIPE) or _FINDERS[type(x)](x)


def covered_recipe(x: Any) -> Recipe:
    if (recipe := recipe_of(x)) is None:
        raise NotCovered(type(x).__name__, "the options that this one was made with")
    return recipe


def make_on_host(x: Any, name: str) -> NoReturn:
    """Trace again, with a host call to make `x`, which then has the real attribute `name`."""
    if maker := current().world.makers.get(id(x)):
        start_again(maker[1])
    raise TraceError(
        f"`{name}` is not available of a `{type(x).__name__}` that a branch or a loop has made.",
        hint="Use it where the matrix is made.",
    )


def cover(
    cls: type,
    members: Mapping[str, Callable[..., Any] | None],
    find_recipe: Callable[[Any], Recipe | None] | None = None,
) -> None:
    """Make `cls` a container, with these methods and properties.

    Without `find_recipe`, a real instance is taken apart by its attributes. With it, one that has
    no recipe is left whole, for host calls to use.
    """
    plain = containers.by_attributes(cls)

    def split(x: Any) -> Split:
        if recipe := recipe_of(x):
            function, args, kwargs = recipe
            return _Call(function, tuple(kwargs)), [*args, *kwargs.values()]
        return (ByIdentity(x), []) if find_recipe else plain.split(x)

    def make(cls: type, description: Any, children: Sequence[Any]) -> Any:
        return description.thing if isinstance(description, ByIdentity) else object.__new__(cls)

    def fill(x: Any, description: Any, children: Sequence[Any]) -> None:
        assert plain.fill
        if isinstance(description, ByIdentity):
            return
        if not isinstance(description, _Call):
            return plain.fill(x, description, children)
        children = containers.map_data(_on_host, list(children))
        count = len(children) - len(description.names)
        args, kwargs = children[:count], dict(zip(description.names, children[count:]))
        if any(type(x).__module__.startswith("rlx.") for x in containers.leaves(children)):
            return plain.fill(x, [RECIPE], [Recipe(description.function, args, kwargs)])
        return plain.fill(x, *plain.split(description.function(*args, **kwargs)))

    def set_attribute(x: Any, name: str, value: Any) -> None:
        if RECIPE in vars(x) and not find_recipe:
            make_on_host(x, name)
        if find_recipe or hasattr(cls, name):
            raise TraceError(
                f"`{name}` of this `{cls.__name__}` cannot be set in compiled code.",
                hint="Make a new one, or set it outside the function.",
            )
        setattr(x, name, value)

    _FINDERS[cls] = find_recipe or (lambda x: None)
    containers.CONTAINERS[cls] = Container(split, make, fill)
    coverage.MEMBERS[cls] = {"__setattr__": set_attribute, **members}


def _on_host(x: Any) -> Any:
    """SciPy makes its objects of NumPy's arrays."""
    return np.asarray(x) if isinstance(x, Resident) else x
