"""Which loop nests share a kernel."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable
from dataclasses import replace

from rlx.lower.nests import costs
from rlx.lower.nests.index import Variable, axes, stride
from rlx.lower.nests.merge import merge
from rlx.lower.nests.plan import Nest, Step, move, touched
from rlx.lower.nests.scalars import Dot
from rlx.lower.nests.spaces import Elements, Rows, Tiles
from rlx.lower.nests.target import Target
from rlx.lower.nests.terms import Buffer, walk

#: How many steps back a nest looks for a partner, which keeps fusion linear in the program.
WINDOW = 48
#: Bounds on one kernel, past which registers and compile time cost more than a launch.
MAX_STORES, MAX_BUFFERS = 32, 64
#: An epilogue keeps a whole tile in registers for each array that it reads or writes.
MAX_EPILOGUE_ARRAYS = 8


def fuse(steps: Iterable[Step], target: Target) -> list[Step]:
    """`steps`, with each nest merged into earlier ones for as long as that is allowed and pays."""
    done: list[Step] = []
    for step in steps:
        done.append(step)
        place: int | None = len(done) - 1
        while place is not None and isinstance(done[place], Nest):
            place = _merge_backwards(done, place, target)
    return done


def drop_unread(steps: Iterable[Step], temporary: Collection[Buffer]) -> list[Step]:
    """`steps` without the stores to `temporary` buffers that no later step reads."""
    kept: list[Step] = []
    read: set[Buffer] = set()
    for step in reversed(list(steps)):
        if isinstance(step, Nest):
            stores = tuple(x for x in step.stores if x.buffer in read or x.buffer not in temporary)
            if not stores:
                continue
            step = without_idle_tiles(replace(step, stores=stores))
        read |= step.reads
        kept.append(step)
    return kept[::-1]


def without_idle_tiles(nest: Nest) -> Nest:
    """`nest`, as plain elements if it is what remains of a product that nothing uses."""
    space = nest.space
    if not isinstance(space, Tiles) or any(isinstance(x, Dot) for x in walk(nest.terms)):
        return nest
    shape = space.batches, space.rows, space.columns
    indices = dict(zip((space.batch, space.row, space.column), axes(shape)))
    return Nest(Elements(shape), tuple(move(nest.stores, indices)), nest.lines)


def _merge_backwards(steps: list[Step], place: int, target: Target) -> int | None:
    """Merge the nest at `place` with an earlier one, and say where the result is."""
    second = steps[place]
    assert isinstance(second, Nest)
    can_rise = True
    for earlier in range(place - 1, max(place - WINDOW, 0) - 1, -1):
        first = steps[earlier]
        if isinstance(first, Nest) and _pays(first, second, target):
            between = steps[earlier + 1 : place]
            allowed = can_rise or not any(_depends(step, first) for step in between)
            merged = merge(first, second, target) if allowed else None
            if merged and _gains(first, second, merged, target):
                steps[earlier if can_rise else place] = merged
                del steps[place if can_rise else earlier]
                return earlier if can_rise else place - 1
        can_rise = can_rise and not _depends(second, first)
    return None


def _depends(later: Step, earlier: Step) -> bool:
    return not (
        earlier.writes.isdisjoint(later.reads)
        and later.writes.isdisjoint(earlier.reads)
        and later.writes.isdisjoint(earlier.writes)
    )


def _pays(first: Nest, second: Nest, target: Target) -> bool:
    small, large = sorted((first, second), key=lambda nest: nest.space.size)
    flow = first.writes & second.reads
    size = large.space.size
    if small.space.size == 1:
        # Every program of a user would compute the scalars again.
        used = [store.value for store in first.stores if store.buffer in flow]
        wanted = (
            size == 1 or small is second or all(costs.can_repeat(target, x, size) for x in used)
        )
    elif isinstance(first.space, Tiles) or isinstance(second.space, Tiles):
        arrays = [x for x in touched(first) | touched(second) if x.length >= size]
        # A scatter that may hit one place twice would keep a product on a single thread of a CPU.
        collides = any(x.repeats for x in first.stores + second.stores)
        wanted = bool(flow) and len(arrays) <= MAX_EPILOGUE_ARRAYS and not collides
    else:
        shared = (x.length for x in first.reads & second.reads)
        alike = small.space.size == size and first.reads & second.reads and _is_compute_bound(large)
        saves = (alike or 2 * sum(shared) >= size) and _are_in_step(first, second)
        wanted = bool(flow or size <= target.kernel_bound_size or saves)
    return (
        wanted
        and not (_holds_up(first, second, target) or _holds_up(second, first, target))
        and len(first.stores) + len(second.stores) <= MAX_STORES
        and len(touched(first) | touched(second)) <= MAX_BUFFERS
    )


def _gains(first: Nest, second: Nest, merged: Nest, target: Target) -> bool:
    """Whether `merged` is short enough, and saves any traffic.

    Large nests that only share an input save none unless they walk through it alike.
    """
    if costs.instructions(*merged.terms) > target.max_fused_instructions:
        return False
    sizes = first.space.size, second.space.size
    if not first.writes.isdisjoint(second.reads) or min(sizes) <= target.kernel_bound_size:
        return True

    def walks(nest: Nest) -> set[tuple[Buffer, frozenset[tuple[Variable, float]]]]:
        loads = (y for x in merged.stores if x.buffer in nest.writes for y in x.loads if y.free)
        return {
            (x.buffer, frozenset((y, stride(x.offset, y)) for y in x.offset.free)) for x in loads
        }

    return not walks(first).isdisjoint(walks(second))


def _are_in_step(first: Nest, second: Nest) -> bool:
    """Whether loops over elements can do both with no division, as (6, 4) and (2, 3, 4) can."""
    spaces = (x.space for x in (first, second))
    shapes = [x.shape[::-1] for x in spaces if isinstance(x, Elements)]
    steps = sorted(x for shape in shapes for x in itertools.accumulate(shape, operator.mul))
    return not any(long % short for short, long in itertools.pairwise(steps))


def _holds_up(host: Nest, guest: Nest, target: Target) -> bool:
    """Whether the few long rows of `host` would leave pointwise work to too few processors."""
    space = host.space
    if not isinstance(space, Rows) or not isinstance(guest.space, Elements):
        return False
    busy = space.rows * space.part.size
    if busy >= target.processors or guest.space.size != space.size:
        return False
    values = [x.value for x in guest.stores]
    work = costs.work(target, *values) + costs.SLIGHT_WORK * len(costs.loads(*values))
    return work * space.size / busy > target.instructions_per_kernel / target.processors


def _is_compute_bound(nest: Nest) -> bool:
    """Whether the nest expands small arrays, so that a sibling would share its arithmetic."""
    return all(2 * buffer.length < nest.space.size for buffer in nest.reads)
