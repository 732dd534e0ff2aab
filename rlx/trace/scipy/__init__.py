"""SciPy's functions, written over NumPy's, one module for each family.

A family is imported when a program first uses that part of SciPy, so no other program pays for it.
"""

from rlx.trace.core.coverage import FAMILIES

_MODULES = {
    "issparse": "sparse_makers",
    "sparse": "sparse_makers sparse_solvers",
    "linalg": "linalg",
    "signal": "others",
    "spatial": "others",
    "special": "special gamma incomplete bessel",
    "stats": "stats multivariate",
}
FAMILIES.update(
    (f"scipy.{part}", [f"{__name__}.{name}" for name in names.split()])
    for part, names in _MODULES.items()
)
