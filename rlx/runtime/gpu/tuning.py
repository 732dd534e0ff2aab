"""Choosing between the forms of each large matrix product, by timing them on made-up data."""

from __future__ import annotations

import contextlib
import pickle
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from rlx import cache, ir, progress
from rlx.errors import DeviceError
from rlx.ir import Graph, Type
from rlx.ir.types import kind
from rlx.kernels.assembly import assemble
from rlx.lower.gpu import products
from rlx.lower.gpu.prepare import plan_for_gpu
from rlx.lower.gpu.schedule import Island, Kernel, Launch, Schedule
from rlx.lower.nests.plan import Plan, Step, rename, touched
from rlx.lower.nests.terms import Buffer
from rlx.lower.nests.unpadded import Ragged
from rlx.runtime.gpu.driver import Driver, Layout, walk
from rlx.runtime.gpu.pool import Block, Pool, block_size

#: The forms take turns this many times, since a GPU slows down as it heats up.
ROUNDS = 5
#: Each turn runs a form this many times, back to back.
REPEATS = 3
#: A form must beat the first by this factor, so that noise alone seldom changes the choice.
MARGIN = 1.02
#: Zeros multiply faster than real data, so arrays are filled with copies of this much noise.
NOISE_ELEMENTS = 1 << 16


def tuned_schedule(
    graph: Graph, writes: Mapping[int, int], pool: Pool, may_fail: bool, ragged: Ragged
) -> Schedule:
    """The schedule of `graph` on this kind of GPU: from the disk cache, if it is there."""
    if not pool.driver.target:
        return _schedule(graph, writes, pool, may_fail, ragged)
    setting = repr(
        [pool.driver.model, pool.driver.target, sorted(writes.items()), may_fail, ragged]
    )
    key = "schedule", setting, ir.digest(graph, names=True)
    if stored := cache.load(*key):
        return pickle.loads(stored)
    schedule = _schedule(graph, writes, pool, may_fail, ragged)
    # An island holds a graph, and perhaps the Python function of a print.
    if not any(isinstance(step, Island) for step in walk(schedule.steps)):
        cache.store(pickle.dumps(schedule), *key)
    return schedule


def _schedule(
    graph: Graph, writes: Mapping[int, int], pool: Pool, may_fail: bool, ragged: Ragged
) -> Schedule:
    driver = pool.driver
    plan = plan_for_gpu(
        graph, writes, ragged, may_fail=may_fail, has_libraries=driver.has_libraries, tunes=True
    )
    nests = products.large_products(plan) if driver.has_libraries else []
    has_copy_engine = bool(driver.target and driver.target.has_copy_engine)
    options = [products.forms(nest, has_copy_engine=has_copy_engine) for nest in nests]
    names = _choose(options, pool)
    chosen = {nest: forms[name] for nest, forms, name in zip(nests, options, names)}
    return assemble(products.with_forms(plan, chosen) if chosen else plan)


def _choose(options: Sequence[products.Forms], pool: Pool) -> list[str]:
    """The name of the quickest form of each product. Equal products are timed once."""
    names = [next(iter(forms)) for forms in options]
    if not pool.driver.target:
        return names
    keys = {
        number: repr([pool.driver.model, *_kernels(_alone(forms[names[number]]))])
        for number, forms in enumerate(options)
        if len(forms) > 1
    }
    found = {key: cache.load("tuning", key) for key in keys.values()}
    trials = {key: options[number] for number, key in keys.items() if not found[key]}
    if trials:
        with progress.stage(f"tuning matrix products ({len(trials)})"):
            for key, name in zip(trials, _race(list(trials.values()), pool)):
                found[key] = data = name.encode()
                cache.store(data, "tuning", key)
    for number, key in keys.items():
        names[number] = (found[key] or b"").decode()
    return names


def _alone(steps: Sequence[Step]) -> Schedule:
    """A schedule of `steps` in which every array is an input, and is updated in place."""
    arrays = frozenset().union(*map(touched, steps))
    inputs = {x: Buffer(x.type, "input", place) for place, x in enumerate(arrays)}
    written = tuple({inputs[x] for step in steps for x in step.writes})
    return assemble(Plan(tuple(rename(steps, inputs)), tuple(x.type for x in inputs), written, ()))


def _kernels(schedule: Schedule) -> list[Kernel]:
    launches = (x for x in schedule.steps if isinstance(x, Launch))
    return [x.kernel for x in launches if isinstance(x.kernel, Kernel)]


def _race(options: Sequence[products.Forms], pool: Pool) -> list[str]:
    races = [{name: _alone(steps) for name, steps in forms.items()} for forms in options]
    kernels = [kernel for race in races for x in race.values() for kernel in _kernels(x)]
    with pool.driver.lock, pool.driver:
        loaded = []
        with contextlib.suppress(DeviceError):  # All at once, they compile in parallel.
            loaded.append(pool.driver.load(kernels))
        winners = [_winner(_runnable(race, pool.driver, loaded), pool) for race in races]
        del loaded
        pool.release()
    return winners


def _runnable(
    race: Mapping[str, Schedule], driver: Driver, loaded: list[object]
) -> dict[str, Schedule]:
    """The forms whose kernels fit this GPU, as cuBLAS's always do. They are added to `loaded`."""
    fitting = {}
    for name, schedule in race.items():
        with contextlib.suppress(DeviceError):
            loaded.append(driver.load(_kernels(schedule)))
            fitting[name] = schedule
    return fitting


def _winner(race: Mapping[str, Schedule], pool: Pool) -> str:
    driver, runs = pool.driver, []
    arrays: dict[tuple[Type, int], Block] = {}
    for schedule in race.values():
        # The forms share their arrays: the nth of a type is the same in each.
        labels = [(x, schedule.inputs[:i].count(x)) for i, x in enumerate(schedule.inputs)]
        arrays |= {label: _noise(label[0], pool) for label in labels if label not in arrays}
        action = driver.record(schedule.steps * REPEATS, Layout(len(labels), schedule.outputs, ()))
        runs.append((action, tuple(arrays[label].address for label in labels)))
    rounds = [[driver.elapsed(*run) for run in runs] for _ in range(1 + ROUNDS)][1:]
    seconds = {name: statistics.median(x) / REPEATS for name, x in zip(race, zip(*rounds))}
    progress.logger.debug(
        "A product takes %s", {x: f"{y * 1e6:.1f} us" for x, y in seconds.items()}
    )
    seconds[next(iter(race))] /= MARGIN
    return min(seconds, key=seconds.__getitem__)


def _noise(type: Type, pool: Pool) -> Block:
    """An array of small floats, or else of zeros, which are in range as any index."""
    size = block_size(type.nbytes)
    buffer = Block(pool, size, pool.take(size))
    block = np.zeros(min(type.size, NOISE_ELEMENTS), type.dtype)
    if kind(type.dtype) == "f":
        block[:] = np.random.default_rng(0).normal(0, 0.1, block.size)
    pool.driver.upload(buffer.address, block)
    done = block.nbytes
    while more := min(done, type.nbytes - done):
        pool.driver.copy(buffer.address + done, buffer.address, more)
        done += more
    return buffer
