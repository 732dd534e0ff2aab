"""Objects and containers whose contents depend on the path taken."""

import copy
import dataclasses
import json
import types

import numpy as np
from oracle import agree

import rlx
from tests.trace.vectors import agrees, refused


@agrees
def test_foreign_container(x):
    flags = bytearray(1)
    if x[0] > 0:
        flags[0] = 1
    return flags[0]


@agrees
def test_containers_that_the_data_picks(x):
    buckets, grid = [[], []], [[0, 0], [0, 0]]
    for value in x:
        buckets[int(value > 0)].append(value)
        grid[int(value > 1)][int(value < -1)] += 1
    return buckets, grid


@agrees
def test_none_that_a_test_has_ruled_out(x):
    found = None if x[0] > 9 else x[0]
    return None if found is None else np.array([found, 1])


@agrees
def test_attributes_that_only_a_tracer_has(x):
    number = float(x[0])
    return getattr(x, "value", 0), getattr(number, "shape", None), isinstance(f"{number}", str)


@agrees
def test_state_of_a_class_and_of_a_library_object(x):
    class Tally:
        total = 0

    line = np.poly1d([1.0, 2.0])
    for _ in x:
        Tally.total += 1
    for _ in x:
        line[0] += 1
    return Tally.total, line(1.0)


def test_an_attribute_of_a_result_is_set_only_on_its_paths():
    def label(x):
        found = types.SimpleNamespace(first=x[0])
        if x[0] > 0:
            found.second = x[1]
        return found

    agree(label, (np.ones(2),), (np.zeros(2),))


@agrees
def test_a_deep_copy_of_what_the_path_decides(x):
    state = types.SimpleNamespace(best=None)
    if x[0] > 0:
        state.best, state.found = [x * 2], True
    saved = copy.deepcopy(state)
    if saved.best is not None:
        saved.best[0] += 1
    return state, saved.best, hasattr(saved, "found")


@agrees
def test_mapping_over_what_the_path_decides(x):
    state = types.SimpleNamespace(best=[x] if x[0] > 0 else None)
    if x[1] > 0:
        state.extra = x[1]
    return rlx.tree.map(lambda leaf: leaf * 2, state)


@dataclasses.dataclass
class Tally:
    items: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class Reading:
    level: float
    gain: dataclasses.InitVar[float] = 1.0
    notes: list = dataclasses.field(init=False, default_factory=list)
    unit: str = dataclasses.field(init=False, default="m")

    def __post_init__(self, gain):
        if self.level < 0:
            self.level *= -gain
            self.notes.append(self.level)


@agrees
def test_dataclasses_that_decide_as_they_are_made(x):
    total = 0
    for value in x:
        if value < 3:
            reading = dataclasses.replace(Reading(x[0], 3.0), level=value)
            rows = np.full((2, 2), value).tolist()
            rows[0] += reading.notes
            total += reading.level + sum(rows[0])
    return total, Reading(x[1]).unit


@agrees
def test_lists_that_a_factory_or_a_library_makes(x):
    total = 0
    for value in x:
        tally, parsed = Tally(), json.loads("[[1.0]]")
        if value > 0:
            tally.items.append(value)
            parsed[0].append(value)
        total += sum(tally.items) + sum(parsed[0])
    return total


def partly_set(x):
    state = types.SimpleNamespace()
    if x[0] > 0:
        state.best = x[0]
    return state


@refused("Which attributes")
def test_comparing_a_partly_set_object(x):
    return partly_set(x) == types.SimpleNamespace()


@refused("Which attributes")
def test_listing_a_partly_set_object(x):
    return "best" in dir(partly_set(x))


@refused("must be one of them")
def test_leaves_that_the_path_decides(x):
    return rlx.tree.leaves([x if x[0] > 0 else None])


@refused("order of this object's attributes")
def test_attributes_that_the_paths_set_in_different_orders(x):
    state = types.SimpleNamespace()
    if x[0] > 0:
        state.low, state.high = x.min(), x.max()
    else:
        state.high, state.low = x.max(), x.min()
    return list(vars(state).values())


@refused("order of this object's attributes")
def test_an_attribute_that_some_paths_set_early(x):
    state = partly_set(x)
    state.count, state.best = 1, 0.0
    return list(vars(state))


@agrees
def test_attributes_that_the_paths_set_in_one_order(x):
    state = types.SimpleNamespace()
    if x[0] > 0:
        state.low, state.high = x.min(), x.max()
    else:
        state.low, state.high = x.max(), x.min()
    state.last = x[0]
    return list(vars(state).items())


def test_a_dict_whose_items_are_its_attributes():
    class Settings(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    @rlx.jit(device="reference")
    def f(settings, x):
        settings.total = settings["total"] + x.sum() * getattr(settings, "gain", 1)
        return settings["total"]

    settings = Settings(gain=2.0, total=0.0)
    assert [f(settings, np.ones(2)) for _ in range(4)] == [4, 8, 12, 16]
    assert settings.total == settings["total"] == 16
