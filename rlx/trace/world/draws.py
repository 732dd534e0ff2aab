"""Drawing from NumPy's and Python's generators, which gives plain code's very numbers.

Any draw can be a host call. A common scalar one is a `Sampler`, which a backend may run natively.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rlx import ir
from rlx.ir import integers, ops
from rlx.ir.types import FLOAT64, INT64, kind
from rlx.samplers import SAMPLERS, Sampler
from rlx.trace.arrays import operations
from rlx.trace.arrays.tracer import Kind, Tracer, number, result
from rlx.trace.core import containers
from rlx.trace.core.handles import Handle, MethodCaller
from rlx.trace.core.placeholders import has_tail
from rlx.trace.core.runtime_errors import check, no_error
from rlx.trace.core.state import current
from rlx.trace.core.world import will_outlast_tracing
from rlx.trace.flow import branches
from rlx.trace.host.captures import ADDRESS, Root
from rlx.trace.numpy import registry
from rlx.trace.world import folding
from rlx.trace.world.calls import HostFunction
from rlx.trace.world.natures import DRAWS, SAMPLES

Generator, Legacy, Python = np.random.Generator, np.random.RandomState, random.Random

_NOT_DRAWS = {"seed", "get_state", "set_state", "getstate", "setstate", "spawn"}


def is_draw(cls: type, name: str) -> bool:
    return not (name in _NOT_DRAWS or name.startswith("_")) and callable(getattr(cls, name, None))


class _Law(NamedTuple):
    """The first parameters of a method, with their defaults, and the sampler that takes them."""

    sampler: str
    parameters: dict[str, Any]
    #: What the sampler takes after those.
    rest: tuple[float, ...] = ()


_REQUIRED = object()
_UNIT = _Law("uniform", {}, (0, 1))
_STANDARD = _Law("normal", {}, (0, 1))
_NUMPY_LAWS = {
    **dict.fromkeys(("random", "rand", "random_sample"), _UNIT),
    **dict.fromkeys(("standard_normal", "randn"), _STANDARD),
    "uniform": _Law("uniform", {"low": 0, "high": 1}),
    "normal": _Law("normal", {"loc": 0, "scale": 1}),
    "lognormal": _Law("lognormal", {"mean": 0, "sigma": 1}),
    "exponential": _Law("exponential", {"scale": 1}),
    "standard_exponential": _Law("exponential", {}, (1,)),
    "poisson": _Law("poisson", {"lam": 1}),
    "gamma": _Law("gamma", {"shape": _REQUIRED, "scale": 1}),
    "beta": _Law("beta", {"a": _REQUIRED, "b": _REQUIRED}),
    "binomial": _Law("binomial", {"n": _REQUIRED, "p": _REQUIRED}),
    "geometric": _Law("geometric", {"p": _REQUIRED}),
    **{x: _Law(x, {"low": _REQUIRED, "high": None}) for x in ("randint", "integers")},
}
_PYTHON_LAWS = {
    "random": _UNIT,
    "uniform": _Law("uniform", {"a": _REQUIRED, "b": _REQUIRED}),
    "expovariate": _Law("expovariate", {"lambd": _REQUIRED}),
    "randrange": _Law("randrange", {"start": _REQUIRED, "stop": None}),
    "randint": _Law("randrange", {"a": _REQUIRED, "b": _REQUIRED}),
}
_INTEGERS = {Generator: "integers", Legacy: "randint", Python: "randrange"}

#: The parameters that a sampler accepts, and the words of its `ValueError` for others.
_DOMAINS: dict[str, tuple[Callable[..., ir.Value], str]] = {
    "normal": (lambda _, scale: ~(scale < 0), "scale < 0"),
    "lognormal": (lambda _, sigma: ~(sigma < 0), "sigma < 0"),
    "exponential": (lambda scale: ~(scale < 0), "scale < 0"),
    "poisson": (lambda lam: (lam >= 0) & (lam < 9.2e18), "lam < 0, too large or NaN"),
    "gamma": (lambda shape, scale: ~((shape < 0) | (scale < 0)), "shape < 0 or scale < 0"),
    "beta": (lambda a, b: ~((a <= 0) | (b <= 0)), "a <= 0 or b <= 0"),
    "binomial": (lambda n, p: (n >= 0) & (p >= 0) & (p <= 1), "n < 0, p < 0, p > 1 or p is NaN"),
    "geometric": (lambda p: (p > 0) & (p <= 1), "p <= 0, p > 1 or p is NaN"),
    **dict.fromkeys(_INTEGERS.values(), (lambda low, high: low < high, "low >= high")),
}

#: For the laws that a location and a scale only shift and stretch, their parameters in order.
_FAMILIES = {
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), ("loc", "scale")),
    **dict.fromkeys(("gauss", "normalvariate"), ("mu", "sigma")),
    **dict.fromkeys(("exponential", "rayleigh"), ("scale",)),
    "lognormal": ("mean", "sigma"),
    "uniform": ("low", "high"),
    "gamma": ("shape", "scale"),
}


def _bound(parameters: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """The values of the `parameters`, if the call gives no others."""
    named = dict(zip(parameters, args))
    given = {key: x for key, x in kwargs.items() if key != "size" or x is not None}
    if len(args) > len(parameters) or not given.keys() <= parameters.keys() - named.keys():
        return None
    values = list((parameters | named | given).values())
    return None if any(x is _REQUIRED for x in values) else values


def _is_number(x: Any, kinds: str) -> bool:
    if isinstance(x, Tracer):
        return x.kind is not Kind.ARRAY and kind(x.dtype) in kinds
    is_small = not isinstance(x, int) or abs(x) < 2**62
    return isinstance(x, int | float | np.number) and is_small and kind(np.dtype(type(x))) in kinds


@dataclass(frozen=True)
class Draw:
    """A method of a generator, which is real or a handle."""

    generator: Any
    cls: type
    name: str
    is_used: bool = True

    def dropped(self) -> Draw:
        return replace(self, is_used=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace, generator, name = current(), self.generator, f"{self.cls.__name__}.{self.name}"
        host = HostFunction(MethodCaller(self.name), DRAWS, name, (generator,), self.is_used)
        # A generator that the function seeds, and draws from on every call, gives constants.
        is_own = id(generator) in trace.world.origins and self.name != "shuffle"
        if is_own and trace.birth(generator) > trace.conditional.start:
            method = getattr(generator, self.name)
            return folding.folded(
                host, lambda *a, **k: registry.evaluate(method, a, k), *args, **kwargs
            )
        if trace.world.closed_to:
            return host(*args, **kwargs)
        will_outlast_tracing(generator)
        self._address()  # Reading it also has the generator rewound when the call starts over.
        if args and (body := self._by_position(args[0])):
            return body(*args, **kwargs)
        special = self._shifted if trace.world.recording else self._native
        return branches.splitting(
            lambda *args, **kwargs: (
                found[0] if (found := special(args, kwargs)) else host(*args, **kwargs)
            )
        )(*args, **kwargs)

    def _by_position(self, items: Any) -> Callable[..., Any] | None:
        """What picks among a sequence's items by their positions, so that they stay themselves."""
        hooks = current().outside.hooks
        bodies, is_listed = hooks.stdlib_bodies, type(items) in (list, tuple)
        if self.name == "shuffle" and type(items) is list:
            return functools.partial(hooks.callee(bodies.shuffled_in_place), self)
        if self.cls is Python and self.name == "choice" and not isinstance(items, Handle):
            return functools.partial(hooks.callee(bodies.choice), replace(self, name="randrange"))
        if self.cls is Python and self.name in ("sample", "choices") and is_listed:
            return functools.partial(hooks.callee(bodies.picks), self)
        return None

    def _native(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
        if self.name == "choice" and self.cls is not Python:
            return self._choice(args, kwargs)
        law = (_PYTHON_LAWS if self.cls is Python else _NUMPY_LAWS).get(self.name)
        if not law or (sampler := Sampler(self.cls, law.sampler)) not in SAMPLERS:
            return None
        if (values := _bound(law.parameters, args, kwargs)) is None:
            return None
        if law.sampler == _INTEGERS[self.cls] and values[1] is None:
            values = [0, values[0]]
        *dtypes, _ = SAMPLERS[sampler]
        pairs = list(zip([*values, *law.rest], dtypes))
        if self.cls is Python and not all(map(_is_python, values)):
            return None  # Python's own arithmetic would give a NumPy scalar.
        if not all(_is_number(x, "i" if dtype == INT64 else "biuf") for x, dtype in pairs):
            return None
        operands = [operations.asarray(x, dtype).value for x, dtype in pairs]
        if (self.cls, self.name) == (Python, "randint"):
            operands[1] += 1
        drawn = self._sample(sampler, *operands)
        return ((result if self.name == "integers" else number)(drawn),)

    def _sample(self, sampler: Sampler, *operands: ir.Value) -> ir.Value:
        if sampler.method in _DOMAINS:
            is_valid, words = _DOMAINS[sampler.method]
            check(is_valid(*operands), lambda: ValueError(words))
        elif sampler.method == "expovariate":
            check(
                ops.not_equal(operands[0], 0), lambda: ZeroDivisionError("float division by zero")
            )
        elif self.cls is not Python:
            width = operands[1] - operands[0]
            check(ops.absolute(width) < np.inf, lambda: OverflowError("Range exceeds valid bounds"))
            if self.cls is Generator:
                check(width >= 0, lambda: ValueError("high - low < 0"))
        current().world.calls += 1
        type = ir.Type(SAMPLERS[sampler][-1])
        drawn = ops.host(no_error(), self._address(), *operands, call=sampler, types=(type,))
        if sampler.method != _INTEGERS[self.cls]:
            return drawn
        low, high = integers.bounds(operands[0])[0], integers.bounds(operands[1])[1] - 1
        return ir.index(integers.clamp(drawn, low, max(low, high)))

    def _address(self) -> ir.Value:
        generator, trace = self.generator, current()
        if isinstance(generator, Handle) and generator.position is None:
            return generator.number.value
        address = operations.asarray(trace.outside.read(Root(generator, ADDRESS))).value
        trace.pinnable.discard(address)
        return address

    def _choice(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
        parameters = {"a": _REQUIRED, "size": None, "replace": True, "p": None}
        a, size, again, p = _bound(parameters, args, kwargs) or (None, 0, 0, 0)
        if size is not None or again is not True or not all(map(_is_data, (a, p))):
            return None
        pool: Any = None if _is_number(a, "i") else operations.asarray(a)
        if pool is not None and pool.ndim != 1:
            return None
        count = a if pool is None else pool.shape[0]
        if p is None:
            sampler = Sampler(self.cls, _INTEGERS[self.cls])
            index = number(
                self._sample(sampler, ir.index(0), operations.asarray(count, INT64).value)
            )
        elif (weights := operations.asarray(p)).ndim == 1 and weights.dtype == FLOAT64:
            index = self._weighted_index(count, weights)
        else:
            return None
        return (index if pool is None else pool[index],)

    def _weighted_index(self, count: Any, p: Any) -> Any:
        sums_to_one = abs(p.sum() - 1) <= np.finfo(float).eps ** 0.5
        operations.check_all(p.shape[0] == count, lambda: ValueError("a and p must have same size"))
        operations.check_all(p >= 0, lambda: ValueError("probabilities are negative, or NaN"))
        operations.check_all(sums_to_one, lambda: ValueError("probabilities do not sum to 1"))
        unit = result(
            self._sample(Sampler(self.cls, "uniform"), ir.constant(0.0), ir.constant(1.0))
        )
        totals = p.cumsum()
        return number((totals / totals[-1] <= unit).sum().value)

    def _shifted(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
        """The draw as arithmetic on a standard one, through which a derivative can pass."""
        if self.name == "multivariate_normal" and args and operations.has_tracer(args[0]):
            mean = operations.asarray(args[0], FLOAT64)
            return (mean + self._standard(np.zeros(mean.shape), *args[1:], **kwargs),)
        names = (
            ("a", "b") if (self.cls, self.name) == (Python, "uniform") else _FAMILIES.get(self.name)
        )
        if not names or not any(map(operations.has_tracer, (*args, *kwargs.values()))):
            return None
        standard = [1.0] if len(names) == 1 else [0.0, 1.0]
        if (values := _bound(dict(zip(names, standard), size=None), args, kwargs)) is None:
            return None
        *values, size = values
        if self.cls is not Python:
            values = [operations.asarray(x, FLOAT64) for x in values]
            shape = np.broadcast_arrays(*values)[0].shape
            size = (shape or None) if size is None else size
        location, scale = [0.0, *values][-2:]
        if self.name == "uniform":
            scale = scale - location
        if self.cls is Generator or (self.cls is Legacy and self.name != "uniform"):
            operations.check_all(~(scale < 0), lambda: ValueError("scale < 0"))
        if self.name == "gamma":
            standard[0], location = location, 0.0
        law = replace(self, name="normal") if self.name == "lognormal" else self
        drawn = location + scale * law._standard(*standard, *[] if size is None else [size])
        drawn = np.exp(drawn) if self.name == "lognormal" else drawn
        return (number(drawn.value) if size is None and isinstance(drawn, Tracer) else drawn,)

    def _standard(self, *args: Any, **kwargs: Any) -> Any:
        name = f"{self.cls.__name__}.{self.name}"
        return HostFunction(MethodCaller(self.name), DRAWS, name, (self.generator,))(
            *args, **kwargs
        )


def _is_python(x: Any) -> bool:
    return getattr(x, "kind", None) is Kind.PYTHON or type(x) in (int, float, bool)


def _is_data(x: Any) -> bool:
    """Whether `x` is None, or could be an array of numbers."""
    is_plain = functools.partial(_is_number, kinds="biufc")
    return (
        not has_tail(x)
        and all(isinstance(y, Tracer | range) or is_plain(y) for y in containers.leaves(x))
        and not isinstance(x, Handle)
    )


def make_generator(host: HostFunction, /, *args: Any, **kwargs: Any) -> Any:
    """One that is given a seed is a function of that."""
    if all(x is None for x in (*args, *kwargs.values())):
        return host(*args, **kwargs)
    make = host.function
    host = replace(host, nature=SAMPLES)
    return folding.folded(host, lambda *a, **k: registry.evaluate(make, a, k), *args, **kwargs)


def with_derivative(rvs: HostFunction) -> Callable[..., Any]:
    """The `rvs` of one of SciPy's laws, with its location and scale applied in the graph."""
    law = rvs.function.__self__
    if not current().world.recording or not hasattr(law, "pdf") or not hasattr(law, "numargs"):
        return rvs

    def draw(*args: Any, **kwargs: Any) -> Any:
        kwargs |= zip(("loc", "scale", "size", "random_state"), args[law.numargs :])
        loc, scale, shapes = kwargs.pop("loc", 0.0), kwargs.pop("scale", 1.0), args[: law.numargs]
        if kwargs.get("size") is None:
            kwargs["size"] = np.broadcast_arrays(*map(operations.asarray, (loc, scale, *shapes)))[
                0
            ].shape
        operations.check_all(operations.asarray(scale) >= 0, lambda: ValueError("scale < 0"))
        return rvs(*shapes, **kwargs) * scale + loc

    return draw
