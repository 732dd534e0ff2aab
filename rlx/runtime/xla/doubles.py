"""A Python float that changes between calls is a float64 input, which some devices cannot take.

Whatever follows from such numbers alone is worked out on the host, up to the point where it meets
an array and is rounded to that array's dtype.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from rlx import ir
from rlx.errors import DeviceError
from rlx.ir import Constant, Graph, Node, Type, Value
from rlx.ir.builder import root_scope
from rlx.ir.types import COMPLEX128, FLOAT64
from rlx.passes.dead_code import eliminate_dead_code
from rlx.passes.rewrite import reemit
from rlx.runtime.device import Data, Executable, Report

_DOUBLES = (Type(FLOAT64), Type(COMPLEX128))


@dataclasses.dataclass(frozen=True)
class _AfterHost(Executable):
    """`inner` takes the operands that are not `numbers`, then what `host` makes of those."""

    host: Graph
    numbers: Sequence[int]
    inner: Executable

    def run(self, operands: Sequence[Data], *, resident: bool) -> list[Data]:
        rounded = ir.evaluate(self.host, [operands[i] for i in self.numbers])
        others = [x for i, x in enumerate(operands) if i not in self.numbers]
        return self.inner.run([*others, *rounded], resident=resident)

    def report(self) -> Report:
        return self.inner.report()


def with_doubles_on_host(
    platform: str,
    compile: Callable[[Graph, Mapping[int, int]], Executable],
    graph: Graph,
    writes: Mapping[int, int],
) -> Executable:
    """Have `compile` make an executable that is given no scalar in double precision."""
    numbers = [i for i, x in enumerate(graph.inputs) if x.type in _DOUBLES]
    if not numbers or set(numbers) & set(writes.values()):
        return compile(graph, writes)
    host, device = root_scope(), root_scope()
    inputs = [device.input(x.type, x.name) for x in graph.inputs]
    #: For each input of the device's graph that the host knows, the host's value.
    twins: dict[Value, Value] = {inputs[i]: host.input(inputs[i].type) for i in numbers}

    def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        given = [x for x in operands if not isinstance(x, Constant)]
        if not (node.op.pointwise and given and all(x in twins for x in given)):
            return reemit(node, operands, visit)
        with host:
            (result,) = ir.copy_node(node, [twins.get(x, x) for x in operands])
        stand_in = device.input(result.type, getattr(given[0], "name", ""))
        twins[stand_in] = result
        return [stand_in]

    with device:
        outputs = ir.inline(graph, inputs, visit)
    main = eliminate_dead_code(device.close(outputs))
    readers = {x: node.source for node in main.nodes for x in node.inputs}
    kept = [x for x in main.inputs if x not in twins or x in readers or x in main.outputs]
    for x in kept:
        if x.type in _DOUBLES:
            raise DeviceError(
                f"`{x.name}` is needed as a {x.dtype}, which the device {platform!r} lacks.",
                hint="Pass it as an `np.float32` or an `np.complex64`, or list it in `static=`.",
                where=readers.get(x),
            )
    inner = compile(
        Graph(tuple(kept), main.nodes, main.outputs, graph.name),
        {output: kept.index(inputs[i]) for output, i in writes.items()},
    )
    return _AfterHost(host.close([twins[x] for x in kept if x in twins]), numbers, inner)
