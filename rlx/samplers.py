"""The scalar draws that native code can make by itself."""

from __future__ import annotations

import ctypes
import functools
import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx import generators, journal

#: NumPy's functions in C. Some take the same parameters as the methods of `Generator`.
_AS_THEY_ARE = ("normal", "lognormal", "exponential", "poisson", "gamma", "beta", "geometric")
_OTHERS = ("uniform", "binomial", "bounded_uint64")


@functools.cache
def c_functions() -> dict[str, int]:
    """The addresses of what native samplers call. It is empty if this NumPy exports none."""
    library = ctypes.CDLL(np.random._generator.__file__)
    names = {f"random_{x}": f"random_{x}" for x in (*_AS_THEY_ARE, *_OTHERS)}
    names |= {"sampler_log": "log", "sampler_exp": "exp"}
    if not all(hasattr(library, x) for x in names.values()):
        return {}
    return {own: ctypes.cast(library[x], ctypes.c_void_p).value or 0 for own, x in names.items()}


@dataclass(frozen=True, repr=False)
class Sampler:
    """The `call` of a host op that draws one number. The first operand is a generator's address."""

    cls: type
    method: str

    def __repr__(self) -> str:
        return f"{self.cls.__name__}.{self.method}"

    @property
    def symbol(self) -> str:
        """Its function in `kernels/llvm/samplers.ll`."""
        is_numpys = self.cls is np.random.Generator and self.method in _AS_THEY_ARE
        return f"random_{self.method}" if is_numpys else f"{self.cls.__name__}_{self.method}"

    @property
    def is_native(self) -> bool:
        return bool(c_functions()) and generators.has_known_layout(self.cls)

    def __call__(self, address: np.ndarray, *parameters: np.ndarray) -> tuple[Any]:
        opened: Any = journal.current()
        generator = opened.generators.get(int(address)) or opened.objects[int(address)]
        return (getattr(generator, self.method)(*[x.item() for x in parameters]),)


def _listed(cls: type, **methods: str) -> dict[Sampler, tuple[np.dtype, ...]]:
    dtypes = {"f": np.dtype(np.float64), "i": np.dtype(np.int64)}
    return {Sampler(cls, name): (*map(dtypes.__getitem__, x),) for name, x in methods.items()}


_NUMPY = dict(uniform="fff", normal="fff", lognormal="fff", exponential="ff", poisson="fi")
#: The dtypes of each one's parameters, and then of its result.
SAMPLERS = {
    **_listed(np.random.RandomState, **_NUMPY, randint="iii"),
    **_listed(np.random.Generator, **_NUMPY, integers="iii", gamma="fff", beta="fff"),
    **_listed(np.random.Generator, binomial="ifi", geometric="fi"),
    **_listed(random.Random, uniform="fff", expovariate="ff", randrange="iii"),
}
