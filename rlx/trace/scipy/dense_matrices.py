"""A stand-in for the `np.matrix` that `sum` or `todense` gives of a sparse matrix.

Programs mostly make an array of it at once, and that much is compiled. Any other use traces the
function again, and leaves the call that made it to the host.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn

import numpy as np

from rlx.trace.arrays.tracer import Tracer
from rlx.trace.core import containers, coverage
from rlx.trace.core.coverage import NotCovered
from rlx.trace.core.guesses import Site
from rlx.trace.core.world import is_noted, start_again

_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor".split()
_OTHER_USES = """
    array_function array_ufunc bool len iter getitem setitem contains eq ne lt le gt ge neg
    pos abs invert int float complex index str repr format copy deepcopy
""".split()


class DenseMatrix:
    _array: Tracer
    _place: Hashable

    def __init__(self, array: Tracer, place: Hashable) -> None:
        vars(self).update(_array=array, _place=place)

    def _give_up(self, *args: Any, **kwargs: Any) -> NoReturn:
        start_again(self._place)

    def __getattr__(self, name: str) -> Any:
        if name in ("A", "A1"):
            return self._array if name == "A" else self._array.ravel()
        if name in ("ndim", "shape", "dtype"):
            return getattr(self._array, name)
        if name in ("flatten", "ravel"):
            return lambda *order: DenseMatrix(getattr(self._array, name)(*order)[None], self._place)
        if name.startswith("__") or not hasattr(np.matrix, name):
            raise AttributeError(f"'matrix' object has no attribute {name!r}")
        self._give_up()

    __setattr__ = _give_up


for _name in (*_OTHER_USES, *(prefix + name for name in _OPERATORS for prefix in ("", "r", "i"))):
    setattr(DenseMatrix, f"__{_name}__", DenseMatrix._give_up)
containers.CONTAINERS[DenseMatrix] = containers.Container(
    DenseMatrix._give_up, DenseMatrix._give_up
)
coverage.STANDS_FOR[DenseMatrix] = np.matrix


def dense_matrix(array: Tracer) -> DenseMatrix:
    if is_noted(place := Site("an `np.matrix`").key):
        raise NotCovered("np.matrix", "any use but as an array")
    return DenseMatrix(array, place)


def unwrapped(function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of a call, with an array in place of a matrix that it would make one of."""
    makes_array = function is np.asarray or function is np.array or function is np.ravel
    if makes_array and args and type(args[0]) is DenseMatrix:
        return args[0]._array, *args[1:]
    return args
