"""What the planner knows of the processor that will run its plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlx.ir import Node, Op, Value
from rlx.lower.nests.scalars import Load
from rlx.lower.nests.spaces import Rows
from rlx.lower.nests.terms import Term

if TYPE_CHECKING:
    from rlx.lower.nests.block import Block


@dataclass(frozen=True)
class Target:
    """A "kernel" here is the code of one nest: a launch on a GPU, and a loop on a CPU."""

    #: How many instructions run in the time that one byte of memory takes to move.
    instructions_per_byte: float
    #: How many instructions it pays to repeat in order to save one kernel.
    instructions_per_kernel: float
    #: How many threads share out a small reduction that a kernel does for itself.
    threads: int
    #: About how many elements a thread handles. It computes what they share once.
    elements_per_thread: int
    #: A scalar with more instructions is computed once, not by each kernel that uses it.
    max_scalar_work: int
    #: Over this few points a kernel costs more than its work, so even unrelated nests merge.
    kernel_bound_size: int
    #: A concatenation of more parts is stored, since otherwise every element tests each part.
    max_selected_parts: int
    #: The compiler that comes after takes too long over a nest with more instructions.
    max_fused_instructions: float

    #: A reduction this short is spelled out as pointwise arithmetic.
    max_unrolled: int
    #: A whole array this small is reduced again by each kernel that wants the result.
    max_inline_reduction: int
    #: The longest row that can stay at hand beside a running sum for each of its columns.
    max_accumulated_row: int
    #: How many columns of a reduction go into each partial result. It is told what the reduction
    #: loads, and whether the same array has just been reduced along its other axis.
    chunk: Callable[[Rows, Sequence[Load], bool], int]
    #: Whether a product with this many rows or columns on its other side reads an operand so
    #: often that the operand must come straight from memory.
    is_streamed: Callable[[Value, int], bool]
    #: A float64 factor of a product goes to memory if it is computed from narrower elements.
    min_load_of_double_factor: int
    #: Such an operand is copied, unless it can be loaded in aligned vectors of this many bytes.
    vector_bytes: int

    #: Carries of fewer bytes in all are copied back after each trip, not left in swapped buffers.
    min_swapped_bytes: int
    #: Pointwise work writes over an array that it is the last to read, from this size on.
    min_recycled_bytes: int
    #: Whether a loop can keep its own count. If not, the steps of its body count the trips.
    has_counted_loops: bool

    #: The ops that the target lowers in its own way, each to the terms of the node's results.
    rules: Mapping[Op, Callable[[Block, Node], Sequence[Term]]]
    #: The operands that such a node reads again and again, and so wants in memory.
    streamed: Callable[[Node], Sequence[Value]]

    #: An axis this short is spelled out, in a value far larger than what it is computed from.
    max_short_axis: int = 0
    #: How many rows run at once, each on one processor, unless a reduction is split.
    processors: int = 1
    #: This many bytes can be copied in the time that a branch takes.
    bytes_per_branch: int = 0
    #: Whether a store that combines is one step. If not, a nest loads all before it stores any.
    has_atomics: bool = True
    #: A masked row is loaded in whole vectors if it is known to end at a multiple of this.
    mask_granule: int = 1
