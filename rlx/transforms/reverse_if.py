"""Reverse mode through If: both passes run the taken branch only."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rlx import ir
from rlx.ir import Node, Type, Value
from rlx.transforms.common import Tangent, pack, unpack
from rlx.transforms.residuals import Halves, range_of
from rlx.transforms.reverse import Flow, Recorded


class _Branch:
    def __init__(self, halves: Halves, slots: list[Type]) -> None:
        """Give each residual one of the `slots`, which the branches share, or add one."""
        self.halves, self.plan = halves, halves.plan(halves.needed)
        #: Which residual is in which slot. Operands and results need none.
        self.residuals: dict[int, Value] = {}
        for x in self.plan.stored:
            if x not in halves.inputs and x not in halves.outputs:
                empty = (i for i in range(len(slots)) if i not in self.residuals)
                slot = next((i for i in empty if slots[i] == x.type), len(slots))
                slots[slot : slot + 1] = [x.type]
                self.residuals[slot] = x

    def forward(self, operands: Sequence[Value], slots: Sequence[Type]) -> list[Value]:
        count = len(self.halves.outputs)
        graph = self.halves.forward([*self.halves.outputs, *self.residuals.values()])
        results = ir.inline(graph, operands)
        filled = dict(zip(self.residuals, results[count:]))
        return results[:count] + [filled.get(i) or ir.zeros(type) for i, type in enumerate(slots)]

    def backward(
        self, operands: Sequence[Value], results: Sequence[Value], seeds: Sequence[Value]
    ) -> list[Value]:
        outputs = self.halves.outputs
        known = {x: result for x, result in zip(outputs, results) if x in self.plan.stored}
        known.update(zip(self.halves.inputs, operands))
        known.update({x: results[len(outputs) + slot] for slot, x in self.residuals.items()})
        self.plan.restore(known)
        return self.halves.backward(known, seeds)


def record_if(node: Node, inputs: Sequence[Value], flow: Flow) -> Recorded:
    predicate, *operands = inputs
    inner, ranges = Flow(flow.wanted[1:], flow.seeded, flow.summed[1:]), [*map(range_of, operands)]
    slots: list[Type] = []
    branches = [
        _Branch(Halves(node.attrs[name], inner, ranges), slots) for name in ("then", "otherwise")
    ]
    results = ir.cond(predicate, *(functools.partial(b.forward, operands, slots) for b in branches))

    def pullback(cotangents: Sequence[Tangent], totals: Sequence[Tangent]) -> list[Tangent]:
        # Zeros are written inside the branches, where they fuse with whatever reads them.
        def backward(branch: _Branch) -> list[Value]:
            seeds = pack(cotangents, node.outputs, flow.seeded) + pack(totals, inputs, flow.summed)
            return branch.backward(operands, results, seeds)

        sums = ir.cond(predicate, *(functools.partial(backward, b) for b in branches))
        return unpack(sums, flow.wanted)

    return results[: len(node.outputs)], pullback
