"""SciPy's functions, written over NumPy's, one module for each family.

A family is imported when a program first uses that part of SciPy, so no other program pays for it.
"""

from rlx.trace.core.coverage import FAMILIES

_MODULES = {
    **{part: part for part in ("fft", "integrate", "interpolate", "ndimage", "signal", "spatial")},
    "issparse": "sparse_makers",
    "linalg": "linalg banded matrix_equations",
    "sparse": "sparse_makers sparse_solvers superlu",
    "special": "special gamma incomplete bessel",
    "stats": "stats multivariate",
}
FAMILIES.update(
    (f"scipy.{part}", [f"{__name__}.{name}" for name in names.split()])
    for part, names in _MODULES.items()
)
FAMILIES["builtins.SuperLU"] = FAMILIES["scipy.sparse"]  # This class does not say where it is from.
