"""What the tests of generated kernels share."""

import re
from unittest import mock

import numpy as np

from rlx import ir
from rlx.kernels import assembly, compile_schedule, products, tiling
from rlx.lower.gpu import arena, control, costs, prepare, reductions, sorting
from rlx.lower.gpu.schedule import ALIGNMENT, Branch, Launch, Loop
from rlx.runtime.registry import get_device

#: Thresholds under which arrays of a hundred elements split, tile and loop as large ones do.
MINIATURE = {
    tiling: dict(
        POINTWISE_TILE=16,
        TRANSPOSING_TILE=16,
        REDUCTION_TILE=32,
        MIN_REDUCTION_TILE=8,
        MAX_RESIDENT_BYTES=128,
        RAGGED_STEP=4,
        RUN_BYTES=32,
        SECTOR_BYTES=16,
        PROCESSORS=2,
    ),
    reductions: dict(
        PROCESSORS=2,
        MAX_UNROLLED=2,
        MAX_INLINE_REDUCTION=8,
        MAX_UNSPLIT_ROW=16,
        MAX_UNSPLIT_SIZE=32,
        MIN_CHUNK=4,
        MIN_CHUNK_OF_COLUMN=2,
        COLUMN_GRANULE=2,
        NARROW_ROWS=2,
        MAX_FUSED_PRODUCT=500,
        ONE_TILE=4,
    ),
    prepare: dict(MAX_TINY_PRODUCT=64, MAX_UNSPLIT_ROW=16, SCAN_PIECE=8),
    costs: dict(INSTRUCTIONS_PER_LAUNCH=1000),
    control: dict(MIN_SWAPPED_BYTES=1),
    sorting: dict(RUN=4),
    assembly: dict(MAX_SERIAL_PROGRAMS=2),
    products: dict(BAND=2),
}


def shrink_thresholds(monkeypatch):
    for module, values in MINIATURE.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


def graph_of(function, *arguments):
    """The graph of a function of IR values, for arguments that have a dtype and a shape."""

    def outputs(*inputs):
        results = function(*inputs)
        return [results] if isinstance(results, ir.Value) else list(results)

    return ir.verify(ir.build(outputs, [ir.Type(x.dtype, x.shape) for x in arguments]))


def run(graph, arguments, writes=None, device="emulator"):
    return get_device(device).compile(graph, writes or {}).run(arguments, resident=False)


def assert_exact(graph, arguments, writes=None, device="emulator"):
    results = run(graph, arguments, writes, device)
    for got, want in zip(results, ir.evaluate(graph, arguments), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def launches(steps):
    """Every launch. One in a loop counts once."""
    for step in steps:
        if isinstance(step, Launch):
            yield step
        elif isinstance(step, Branch):
            yield from launches(step.then + step.otherwise)
        elif isinstance(step, Loop):
            yield from launches(step.body)


def assert_arena_is_sound(graph, writes):
    """Check that nothing is read after another buffer has written over its bytes.

    A schedule in which nothing shares memory tells the buffers apart. The check follows both arms
    of each branch, and two trips of each loop.
    """

    def apart(lifetimes):
        return {buffer: number * ALIGNMENT for number, buffer in enumerate(lifetimes.first)}, 0

    schedule = compile_schedule(graph, writes)
    with mock.patch.object(arena, "place", apart):
        named = compile_schedule(graph, writes)
    places = {}

    def overlap(a, b):
        return a.place < b.place + b.type.nbytes and b.place < a.place + a.type.nbytes

    def access(slots, names, reads, written, lost):
        used = {name.place: slot for name, slot in zip(names, slots) if slot.space == "arena"}
        assert not lost & {names[i].place for i in reads if slots[i].space == "arena"}
        for name, slot in used.items():
            assert slot.place % ALIGNMENT == 0
            assert slot.place + slot.type.nbytes <= schedule.arena_bytes
            assert not any(overlap(slot, other) for key, other in used.items() if key != name)
        places.update(used)
        for name in (names[i].place for i in written if slots[i].space == "arena"):
            lost = lost | {key for key, other in places.items() if overlap(places[name], other)}
            lost = lost - {name}
        return lost

    def follow(steps, twins, lost):
        for step, twin in zip(steps, twins, strict=True):
            if isinstance(step, Launch):
                reads, written = (
                    map(int, re.findall(rf"tl\.{kind}\([\w.(]*p(\d+)", step.kernel.source))
                    for kind in ("load", r"(?:store|atomic_\w+)")
                )
                written = set(written)
                lost = access(step.slots, twin.slots, set(reads) - written, written, lost)
            elif isinstance(step, Branch):
                access([step.predicate], [twin.predicate], [0], [], lost)
                arms = (step.then, twin.then), (step.otherwise, twin.otherwise)
                lost = set().union(*(follow(*arm, lost) for arm in arms))
            else:
                for _ in range(2):
                    access([step.go], [twin.go], [0], [], lost)
                    lost = follow(step.body, twin.body, lost)
        return lost

    follow(schedule.steps, named.steps, set())
