"""`scipy.stats`: the methods that all distributions of one variable share, frozen or not."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import scipy.stats

from rlx.ir import Value
from rlx.ir.ops import equal, exp, floor, log, log1p, where
from rlx.ir.types import FLOAT64
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core.coverage import MEMBERS, NotCovered
from rlx.trace.numpy.elementary import isnan
from rlx.trace.scipy import objects
from rlx.trace.scipy.distributions import CONTINUOUS, DISCRETE, Distribution
from rlx.trace.scipy.objects import Recipe
from rlx.trace.scipy.routines import Formula
from rlx.transforms.common import held
from rlx.transforms.singular import with_own_cases

#: The classes of frozen distributions, which SciPy does not export.
_FROZEN = {
    scipy.stats.rv_continuous: type(scipy.stats.norm()),
    scipy.stats.rv_discrete: type(scipy.stats.poisson(1)),
}
#: What each method gives below the support and above it.
_OUTSIDE = {
    "pdf": (0, 0),
    "logpdf": (-math.inf, -math.inf),
    "cdf": (0, 1),
    "sf": (1, 0),
    "logcdf": (-math.inf, 0),
    "logsf": (0, -math.inf),
}


def _log_of(tail: Formula, other: Formula) -> Formula:
    return lambda *given: where(tail(*given) < 0.5, log(tail(*given)), log1p(-other(*given)))


def _formula(law: Distribution, method: str) -> Formula:
    return {
        "pdf": law.density or (lambda *given: exp(law.log_density(*given))),
        "logpdf": law.log_density,
        "cdf": law.cdf,
        "sf": law.sf,
        "logcdf": law.logcdf or _log_of(law.cdf, law.sf),
        "logsf": law.logsf or _log_of(law.sf, law.cdf),
    }[method]


def _standard(law: Distribution, method: str, is_discrete: bool, x: Value, *shapes: Value) -> Value:
    """A method for a `loc` of zero and a `scale` of one."""
    (low, high), (below, above) = law.support(*shapes), _OUTSIDE[method]
    formula, point = _formula(law, method), held(floor(x)) if is_discrete else x
    found = with_own_cases(formula, [point, *shapes])
    x, is_density = held(x), method.endswith("pdf")
    if is_density and is_discrete:
        found = where(x > point, below, found)
    if is_density and (low, high) == (-math.inf, math.inf):
        return found
    is_below = x < low if is_density or is_discrete else x <= low
    return where(x > high if is_density else x >= high, above, where(is_below, below, found))


def _quantile(law: Distribution, p: Value, *shapes: Value) -> Value:
    assert law.ppf
    (low, high), share = law.support(*shapes), held(p)
    found = where(equal(share, 1), high, with_own_cases(law.ppf, [p, *shapes]))
    return where((share >= 0) & (share <= 1), where(equal(share, 0), low, found), math.nan)


def _parameters(dist: Any, args: Any, kwargs: Any) -> tuple[list[Any], Any, Any]:
    """The shape parameters, `loc` and `scale`."""
    shapes = (dist.shapes or "").replace(",", " ").split()
    defaults = {"loc": 0} if isinstance(dist, scipy.stats.rv_discrete) else {"loc": 0, "scale": 1}
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    listed = [
        inspect.Parameter(name, either, default=defaults.get(name, inspect.Parameter.empty))
        for name in (*shapes, *defaults)
    ]
    given = {"scale": 1, **defaults, **inspect.Signature(listed).bind(*args, **kwargs).arguments}
    return [given[name] for name in shapes], given["loc"], given["scale"]


def _shared(dist: Any) -> Any:
    """The instance in `scipy.stats` that `dist` is, or is an unchanged copy of; or else None."""
    shared: Any = getattr(scipy.stats, dist.name, None)
    is_same = type(shared) is type(dist) and all(
        getattr(dist, name) is getattr(shared, name) or getattr(dist, name) == getattr(shared, name)
        for name in ("a", "b", "badvalue", "random_state")
    )
    return shared if is_same else None


def _method(name: str, method: str) -> Callable[..., Tracer]:
    is_discrete = name in DISCRETE
    law, own = (DISCRETE if is_discrete else CONTINUOUS)[name], method.replace("pmf", "pdf")
    point = "q" if method == "ppf" else "k" if is_discrete else "x"

    def evaluate(dist: Any, /, *args: Any, **kwargs: Any) -> Tracer:
        if not _shared(dist) or not (args or point in kwargs):
            raise NotCovered(f"scipy.stats.{name}.{method}", "other settings, or no point")
        x, *args = args or [kwargs.pop(point)]  # type: ignore[assignment]
        shapes, *given = _parameters(dist, args, kwargs)
        x, loc, scale, *shapes = map(operations.asarray, (x, *given, *shapes))
        if any(y.dtype.kind == "c" for y in (x, loc, scale, *shapes)):
            raise NotCovered(f"scipy.stats.{name}.{method}", "complex numbers")

        def compute(x: Value, loc: Value, scale: Value, *shapes: Value) -> Value:
            is_valid = law.is_valid(*map(held, shapes)) & (held(scale) > 0) & ~isnan(held(x))
            if is_discrete and own == "logcdf":  # Here SciPy looks at the support alone.
                is_valid |= held(x) >= law.support(*map(held, shapes))[1]
            if own == "ppf":
                found = _quantile(law, x, *shapes) * scale + loc
            else:
                found = _standard(law, own, is_discrete, x, *shapes)
                found = {"pdf": found / scale, "logpdf": found - log(scale)}.get(own, found)
            return where(is_valid, found, math.nan)

        # SciPy forms the standard score in the dtypes that it is given.
        score = x if own == "ppf" else x - loc if is_discrete else (x - loc) / scale
        operands = score, loc, scale, *shapes
        return operations.pointwise(compute, *operands, dtypes=[FLOAT64] * len(operands))

    return evaluate


def _freeze(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _shared(dist):
        raise NotCovered(f"scipy.stats.{dist.name}", "other settings")
    _parameters(dist, args, kwargs)
    frozen = next(cls for base, cls in _FROZEN.items() if isinstance(dist, base))
    return objects.from_recipe(frozen, Recipe(dist, args, kwargs))


def _frozen_recipe(frozen: Any) -> Recipe | None:
    return (dist := _shared(frozen.dist)) and Recipe(dist, frozen.args, frozen.kwds)


def _unfrozen(method: str, frozen: Any, /, *given: Any, **named: Any) -> Any:
    """A frozen distribution's method is its family's, with the parameters added."""
    dist, args, kwargs = objects.covered_recipe(frozen)
    if method == "rvs":
        given, named = (), named | dict(zip(("size", "random_state"), given))
    elif named:
        raise NotCovered(f"scipy.stats.{method}", "a named argument")
    return objects.call(getattr(dist, method), *given, *args, **kwargs, **named)


for _name, _law in (CONTINUOUS | DISCRETE).items():
    _methods = [x.replace("pdf", "pmf") if _name in DISCRETE else x for x in _OUTSIDE]
    MEMBERS[type(getattr(scipy.stats, _name))] = {
        **{x: _method(_name, x) for x in _methods + ["ppf"] * bool(_law.ppf)},
        **dict.fromkeys(("__call__", "freeze"), _freeze),
    }

for _frozen in _FROZEN.values():
    _names = *_OUTSIDE, "pmf", "logpmf", "ppf", "isf", "rvs", "mean", "var", "std"
    objects.cover(
        _frozen,
        {
            **{x: functools.partial(_unfrozen, x) for x in _names},
            **dict.fromkeys(("a", "b")),
            "dist": lambda frozen: objects.covered_recipe(frozen).function,
            "args": lambda frozen: tuple(objects.covered_recipe(frozen).args),
            "kwds": lambda frozen: dict(objects.covered_recipe(frozen).kwargs),
        },
        _frozen_recipe,
    )
