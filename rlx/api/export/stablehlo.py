"""`rlx.export_stablehlo`: a function as a portable program for XLA and other compilers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rlx import ir
from rlx.api.export.jax_bridge import to_jax
from rlx.api.graphs.checks import clear_checks
from rlx.api.tracebacks import hides_frames
from rlx.errors import Error
from rlx.runtime.jax_start import import_jax
from rlx.trace.arrays.tracer import result
from rlx.trace.core.runtime_errors import no_error
from rlx.trace.core.state import current
from rlx.trace.host.arguments import borrowed
from rlx.trace.python.calls import callee

if TYPE_CHECKING:
    import jax


@hides_frames
def export_stablehlo(
    f: Callable[..., Any],
    /,
    *args: Any,
    platforms: Sequence[str] | None = None,
    with_status: bool = False,
) -> jax.export.Exported:
    """`f`, for trees of arrays like `args`, as a `jax.export.Exported`.

    Args:
        platforms: those that it is to run on, as for `jax.export.export`.
        with_status: have it return `(result, ok)`, where `ok` is false if `f` would have raised.
    """
    import_jax()
    import jax

    def spec(x: Any) -> jax.ShapeDtypeStruct:
        if not hasattr(x := borrowed(x), "shape"):
            what = f"An exported function takes only arrays, not {type(x).__name__!r}."
            raise Error(what, hint="Bind other arguments beforehand, with `functools.partial`.")
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    def function(*args: Any) -> Any:
        outcome, trace, ok = callee(f)(*args), current(), no_error()
        if effects := [node for node in trace.scope.nodes if node.has_effects]:
            raise Error("StableHLO cannot print.", hint="Remove it.", where=effects[0].source)
        if not (with_status or ir.uniform(ok)):
            raise Error(
                "This line may raise an error when it runs, which StableHLO cannot do.",
                hint="Pass `with_status=True`, to get a flag with the result.",
                where=trace.failures[0].source,
            )
        clear_checks(trace)
        return (outcome, result(ok)) if with_status else outcome

    function.__name__ = getattr(f, "__name__", "function")
    with jax.enable_x64(True):
        export = jax.export.export(jax.jit(to_jax(function)), platforms=platforms)
        return export(*jax.tree.map(spec, args))
