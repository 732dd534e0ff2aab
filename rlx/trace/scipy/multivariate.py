"""`scipy.stats`: the multivariate normal distribution, and Dirichlet's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.stats
from numpy.linalg import LinAlgError

from rlx import ir
from rlx.ir import ops
from rlx.ir.types import FLOAT64, INT64
from rlx.trace.arrays import arranging, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.tracer import Tracer, new_array
from rlx.trace.core.coverage import MEMBERS, NotCovered
from rlx.trace.core.runtime_errors import check, refuse_unless
from rlx.trace.numpy import matrices
from rlx.trace.numpy.registry import Array
from rlx.trace.scipy import objects
from rlx.trace.scipy.objects import Recipe
from rlx.trace.scipy.routines import along_all, require
from rlx.trace.scipy.special import xlogy

_NORMAL, _DIRICHLET = scipy.stats.multivariate_normal, scipy.stats.dirichlet
_USUAL_NORMAL = _NORMAL()
#: SciPy takes an eigenvalue that is no more than this share of the largest to be zero.
_NEGLIGIBLE = 1e6 * float(np.finfo(FLOAT64).eps)
#: How far from one it lets a point of the simplex sum.
_SIMPLEX_SLACK = 1e-9


def _normal_parameters(
    mean: Array = None,
    cov: Array = 1,
    allow_singular: bool = False,
    seed: Any = None,
    **others: Any,
) -> tuple[Tracer, Array]:
    """A vector and a matrix. Shapes that SciPy rejects are left for it to say why."""
    if allow_singular or seed is not None or others or isinstance(cov, scipy.stats.Covariance):
        raise NotCovered("scipy.stats.multivariate_normal", "options, or a `Covariance`")
    cov = operations.asarray(1 if cov is None else cov, FLOAT64)
    if mean is None:
        mean = operations.full(cov.dims[:1] if cov.ndim > 1 else (), 0, FLOAT64)
    mean = np.atleast_1d(operations.asarray(mean, FLOAT64))
    (*_, size), is_ragged = mean.dims, axes.is_ragged(mean.dims + cov.dims)
    if is_ragged or mean.ndim > 1 or not size or cov.dims not in ((), (size,), (size, size)):
        raise NotCovered("scipy.stats.multivariate_normal", "these shapes")
    return mean, cov if cov.ndim == 2 else np.diag(np.broadcast_to(cov, size))


def _whitener(cov: Tracer) -> Tracer:
    """The inverse of Cholesky's factor, whose derivatives hold at repeated eigenvalues too."""
    operations.check_all(
        np.isfinite(cov), lambda: ValueError("array must not contain infs or NaNs")
    )
    factor = new_array(ops.cholesky(cov.value))
    inverse = matrices.solve_triangular(factor, matrices.identity(cov), lower=True)

    def by_eigenvalues() -> list[ir.Value]:
        values = ops.eigh.bind(ops.stop_gradient(cov.value))[0]
        least = along_all(ops.minimum, values)
        zero = _NEGLIGIBLE * along_all(ops.maximum, ops.absolute(values))
        return [least >= -zero, least > zero]

    # This product bounds the ratio of the eigenvalues, so they are seldom needed.
    is_clear = np.trace(cov) * np.square(inverse).sum() < 1 / _NEGLIGIBLE
    semidefinite, definite = ir.cond(is_clear.value, lambda: [ir.TRUE] * 2, by_eigenvalues)
    message = "the input matrix must be symmetric positive"
    check(semidefinite, lambda: ValueError(f"{message.capitalize()} semidefinite."))
    check(definite, lambda: LinAlgError(f"When `allow_singular is False`, {message} definite."))
    return inverse


def _squeezed(x: Tracer) -> Array:
    if axes.is_ragged(x.dims):
        x = arranging.reshape(x, tuple(dim for dim in x.dims if dim != 1))
        hint = "Compute the density of all the points, and then select among the results."
        for dim in x.dims:
            what = "SciPy would drop this axis, whose length depends on the data and is one."
            refuse_unless(ops.not_equal(ir.index(axes.length(dim)), 1), what, hint)
        return x
    return np.squeeze(x)[()]


def _normal_logpdf(
    x: Array, mean: Array = None, cov: Array = 1, allow_singular: bool = False
) -> Array:
    mean, cov = _normal_parameters(mean, cov, allow_singular)
    x, size = np.atleast_1d(operations.asarray(x, FLOAT64)), mean.size
    if x.ndim == 1:
        x = x[:, None] if size == 1 else x[None]
    whitener = _whitener(cov)
    distances = np.square((x - mean) @ whitener.T).sum(-1)
    return _squeezed(
        np.log(np.diagonal(whitener)).sum() - (size * math.log(math.tau) + distances) / 2
    )


def _freeze_normal(*args: Any, **kwargs: Any) -> Recipe:
    mean, cov = _normal_parameters(*args, **kwargs)
    _whitener(cov)
    return Recipe(_NORMAL, (mean, arranging.copy(cov)))


def _normal_recipe(frozen: Any) -> Recipe | None:
    is_usual = (
        type(frozen.cov_object) is type(_USUAL_NORMAL.cov_object)
        and not frozen.allow_singular
        and frozen.random_state is _NORMAL.random_state
        and (frozen.maxpts, frozen.abseps, frozen.releps)
        == (_USUAL_NORMAL.maxpts * frozen.dim, _USUAL_NORMAL.abseps, _USUAL_NORMAL.releps)
    )
    return Recipe(_NORMAL, (frozen.mean, frozen.cov)) if is_usual else None


def _concentrations(alpha: Array, seed: Any = None) -> Tracer:
    alpha = operations.asarray(alpha)
    if seed is not None or alpha.ndim != 1 or alpha.dtype not in (FLOAT64, INT64):
        raise NotCovered(
            "scipy.stats.dirichlet", "a seed, or other than a vector of 64-bit numbers"
        )
    operations.check_all(
        ~(alpha.min() <= 0), lambda: ValueError("All parameters must be greater than 0")
    )
    return alpha


def _dirichlet_logpdf(x: Array, alpha: Array) -> Array:
    """The parts of a point lie along the first axis, and the last of them may be left out."""
    x, alpha = operations.asarray(x), operations.asarray(alpha)
    is_plain = x.ndim in (1, 2) and x.dtype == FLOAT64 and not axes.is_ragged(x.dims + alpha.dims)
    if not is_plain or alpha.size - len(x) not in (0, 1):
        raise NotCovered("scipy.stats.dirichlet.logpdf", "points of this shape or dtype")
    alpha = operations.asarray(_concentrations(alpha), FLOAT64)
    points: Array = (x if len(x) == alpha.size else np.concatenate([x, 1 - x.sum(0)[None]])).T
    for is_bad, message in (
        (points < 0, "Each entry in 'x' must be greater than or equal to zero."),
        (points > 1, "Each entry in 'x' must be smaller or equal one."),
        (
            (points == 0) & (alpha < 1),
            "Each entry in 'x' must be greater than zero if its alpha is less than one.",
        ),
        (
            abs(points.sum(-1) - 1) > _SIMPLEX_SLACK,
            "The input vector 'x' must lie within the normal simplex.",
        ),
    ):
        require(~is_bad, message)
    logs, total = (operations.pointwise(ops.lgamma, y) for y in (alpha, alpha.sum()))
    return _squeezed(operations.pointwise(xlogy, alpha - 1, points).sum(-1) + total - logs.sum())


def _dirichlet_recipe(frozen: Any) -> Recipe | None:
    is_usual = frozen.random_state is _DIRICHLET.random_state
    return Recipe(_DIRICHLET, [frozen.alpha]) if is_usual else None


def _cover(
    sample: Any,
    names: list[str],
    logpdf: Callable[..., Array],
    freeze: Callable[..., Recipe],
    find_recipe: Callable[[Any], Recipe | None],
) -> None:
    """`sample` is a frozen one, whose parameters have these `names`."""
    recipe = find_recipe(sample)
    assert recipe

    def parameters(frozen: Any) -> Any:
        return objects.covered_recipe(frozen).args

    def draw(frozen: Any, size: Any = 1, random_state: Any = None) -> Any:
        return objects.call(dist.rvs, *parameters(frozen), size, random_state)

    dist: Any = recipe.function
    MEMBERS[type(dist)] = {
        "logpdf": lambda _, *args, **kwargs: logpdf(*args, **kwargs),
        "pdf": lambda _, *args, **kwargs: np.exp(logpdf(*args, **kwargs)),
        "__call__": lambda _, *x, **named: objects.from_recipe(type(sample), freeze(*x, **named)),
    }
    members = {
        "logpdf": lambda frozen, x: logpdf(x, *parameters(frozen)),
        "pdf": lambda frozen, x: np.exp(logpdf(x, *parameters(frozen))),
        "rvs": draw,
        **dict.fromkeys(vars(sample)),
        **{name: lambda frozen, i=i: parameters(frozen)[i] for i, name in enumerate(names)},
    }
    objects.cover(type(sample), members, find_recipe)  # type: ignore[arg-type]


def _freeze_dirichlet(alpha: Array, seed: Any = None) -> Recipe:
    return Recipe(_DIRICHLET, [_concentrations(alpha, seed)])


_cover(_USUAL_NORMAL, ["mean", "cov"], _normal_logpdf, _freeze_normal, _normal_recipe)
_cover(_DIRICHLET([1, 1]), ["alpha"], _dirichlet_logpdf, _freeze_dirichlet, _dirichlet_recipe)
