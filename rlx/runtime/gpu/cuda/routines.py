"""The plan of each routine."""

from __future__ import annotations

import weakref

from rlx.lower.gpu.schedule import Routine
from rlx.runtime.gpu.cuda.context import Context
from rlx.runtime.gpu.cuda.convolutions import Convolution
from rlx.runtime.gpu.cuda.fourier import Transform
from rlx.runtime.gpu.cuda.library import Plan
from rlx.runtime.gpu.cuda.solvers import Cholesky, Lu, Solve

_KINDS: dict[str, type[Plan]] = {
    "cufft": Transform,
    "cudnn": Convolution,
    "cusolver_cholesky": Cholesky,
    "cusolver_lu": Lu,
    "cublas_solve": Solve,
}
_plans = weakref.WeakValueDictionary[tuple[Context, Routine], Plan]()


def plan(context: Context, routine: Routine) -> Plan:
    """Equal routines share one."""
    key = context, routine
    return _plans.get(key) or _plans.setdefault(key, _KINDS[routine.name](context, routine))
