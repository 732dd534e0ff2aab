"""What the tests of generated kernels share."""

import dataclasses
import importlib

import numpy as np

from rlx import ir
from rlx.kernels import (
    alignment,
    assembly,
    interiors,
    pointwise_tiles,
    products,
    rows,
    tiles,
    tiling,
)
from rlx.kernels import sorting as sort_kernels
from rlx.lower.gpu import blocking, compact, loops, merge_sort, prepare, sort_needs, sorting, target
from rlx.lower.gpu.libraries import solvers
from rlx.lower.gpu.schedule import Branch, Launch, Loop
from rlx.passes import delays
from rlx.runtime.registry import get_device, is_available

#: Thresholds under which arrays of a hundred elements split, tile and loop as large ones do.
MINIATURE = {
    tiles: dict(MAX_RAGGED_PROGRAMS=2, CACHED_BYTES=64),
    pointwise_tiles: dict(
        LEAST_POINTWISE_TILE=4,
        POINTWISE_TILE=16,
        TRANSPOSING_TILE=16,
        RAGGED_WIDTH=8,
        PAIRS_TILE=(4, 8),
        CACHED_BYTES=64,
        STRIP_BYTES=16,
        PROCESSORS=2,
    ),
    tiling: dict(
        POINTWISE_TILE=16,
        REDUCTION_TILE=32,
        MIN_REDUCTION_TILE=8,
        MAX_RESIDENT_BYTES=128,
        RAGGED_TILE_BYTES=64,
        LEAST_RAGGED_STEP=4,
        MIN_PAIRS_THREADS=2,
        RUN_BYTES=32,
        SECTOR_BYTES=16,
        PROCESSORS=2,
    ),
    target: dict(
        PROCESSORS=2,
        MAX_UNSPLIT_ROW=16,
        MAX_UNSPLIT_SIZE=32,
        MIN_CHUNK=4,
        MIN_CHUNK_OF_COLUMN=2,
        COLUMN_GRANULE=2,
        NARROW_ROWS=2,
        MAX_FUSED_PRODUCT=500,
        ONE_TILE=4,
        MIN_PAIRWISE_ROWS=4,
        MIN_PAIRS=64,
        PARTIAL_BYTES=256,
        MIN_CHUNK_OF_PAIRS=4,
    ),
    prepare: dict(
        MAX_TINY_PRODUCT=64,
        MAX_UNSPLIT_ROW=16,
        SCAN_PIECE=8,
        MIN_TURNING_ROWS=4,
        MIN_COPIES=2,
        MIN_UPDATES=4,
        GPU=dataclasses.replace(
            target.GPU,
            max_unrolled=2,
            max_inline_reduction=8,
            instructions_per_kernel=4000,
            kernel_bound_size=128,
            min_swapped_bytes=1,
            bytes_per_branch=64,
            min_recycled_bytes=1,
        ),
    ),
    sorting: dict(
        MAX_COUNTED=4,
        MIN_BARE_SORT=8,
        MIN_SELECTED_ROW=8,
        MIN_SELECTION=8,
    ),
    sort_needs: dict(MIN_PRUNED_ROW=16, MIN_PRUNING=8),
    merge_sort: dict(MAX_TILE=8, MIN_TILE=16, MANY_KEYS=70),
    assembly: dict(MAX_SERIAL_PROGRAMS=2, TRIPS_PER_PROGRAM=4),
    loops: dict(MIN_TRIPS=3, MANY_TRIPS=60, MIN_BLOCK_WIDTH=4, MAX_PROGRAMS=2),
    compact: dict(WARP=4),
    interiors: dict(MIN_POINTS=40, MIN_EDGES=2),
    rows: dict(MAX_EARLY_PROGRAMS=3),
    alignment: dict(MIN_POINTS=40),
    products: dict(BAND=2),
    blocking: dict(MIN_RAGGED_DEPTH=4),
    solvers: dict(MIN_CUT_ORDER=32),
    delays: dict(MIN_DELAYED_SIZE=2),
    sort_kernels: dict(MIN_SPELLED_OUT=70),
}


def shrink_thresholds(monkeypatch):
    if is_available("emulator"):
        importlib.import_module("kernels.races").check_parallel_loops(monkeypatch)
    monkeypatch.setenv("RLX_CACHE_MB", "0")  # Its schedules were made with the real thresholds.
    for module, values in MINIATURE.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


def graph_of(function, *arguments):
    """The graph of a function of IR values, for arguments that have a dtype and a shape."""

    def outputs(*inputs):
        made = function(*inputs)
        return [made] if isinstance(made, ir.Value) else list(made)

    return ir.verify(ir.build(outputs, [ir.Type(x.dtype, x.shape) for x in arguments]))


def run(graph, arguments, writes=None, device="emulator"):
    return get_device(device).compile(graph, writes or {}).run(arguments, resident=False)


def assert_exact(graph, arguments, writes=None, device="emulator"):
    found = run(graph, arguments, writes, device)
    for got, want in zip(found, ir.evaluate(graph, arguments), strict=True):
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
