"""The user's code, when it is Python or a library that calls it."""

import collections
import contextlib
import dataclasses
import functools
import heapq
import operator

import numpy as np
import pytest
from oracle import assert_same

import rlx
from tests.trace.vectors import CALLS, agrees, refused

SCALE = 1.0


class Reader:
    """Each method, which Python or a library calls for the program, reads a global."""

    def __init__(self, value=0.0):
        self.value = value

    def __enter__(self):
        self.value += 1
        return SCALE

    def __exit__(self, *exception):
        self.value += 10

    def __iter__(self):
        return self

    def __next__(self):
        self.value += 1
        if self.value > 3:
            raise StopIteration
        return SCALE

    def __call__(self, x):
        return x * SCALE

    def __add__(self, x):
        return x * SCALE

    def __lt__(self, other):
        return abs(self.value - SCALE) < abs(other.value - SCALE)

    def __str__(self):
        return str(SCALE)

    def __get__(self, instance, owner):
        return SCALE

    @property
    def scale(self):
        return SCALE


class Heir(Reader):
    described = Reader()

    @property
    def scale(self):
        return super().scale

    def count(self, x):
        __count = 0
        for value in x:
            if value > 0:
                __count += 1
        return __count


@dataclasses.dataclass(slots=True)
class Slotted:
    value: np.ndarray

    def __post_init__(self):
        self.value = self.value * SCALE


@contextlib.contextmanager
def scaled():
    yield SCALE


@functools.singledispatch
def generic(x):
    return 0


@generic.register(np.ndarray)
def _(x):
    return x * SCALE


class Scales(collections.abc.Sequence):
    def __len__(self):
        return 1

    def __getitem__(self, position):
        return [SCALE][position]

    def __index__(self):
        return int(SCALE)


def entered(x):
    with Reader() as a, scaled() as b:
        return x * a + b


def class_body(x):
    class Local:
        scale = SCALE

    return x * Local.scale


READERS = {
    "with": entered,
    "for": lambda x: [x * scale for scale in Reader()],
    "next": lambda x: x * next(Reader()),
    "list": lambda x: x * sum(list(Reader())),
    "map": lambda x: list(map(Reader(), [x])),
    "operator": lambda x: operator.add(Reader(), x),
    "sorted": lambda x: sorted(map(Reader, [1, 2, 3]))[0].value,
    "str": lambda x: str(Reader()),
    "descriptor": lambda x: x * Heir().described,
    "super": lambda x: x * Heir().scale,
    "post_init": lambda x: Slotted(x).value,
    "singledispatch": lambda x: generic(x),
    "class": class_body,
    "mixin": lambda x: [x * scale for scale in (*Scales(), *reversed(Scales()))],
    "mixin's in": lambda x: 2.0 in Scales(),
    "asarray": lambda x: np.array(Scales()),
    "tuples": lambda x: (Reader(1),) < (Reader(3),),
    "range": lambda x: len(range(Scales())),
}


@pytest.mark.parametrize("function", READERS.values(), ids=READERS)
def test_code_that_others_call_sees_live_globals(function, monkeypatch):
    compiled = rlx.jit(function, device="reference")
    for scale, (x,) in enumerate(CALLS, 1):
        monkeypatch.setitem(globals(), "SCALE", float(scale))
        assert_same(compiled(x), function(x))


def test_hash_that_reads_a_global(monkeypatch):
    class Key(collections.namedtuple("Key", "value")):
        def __hash__(self):
            return hash(self.value // SCALE)

        def __eq__(self, other):
            return self.value // SCALE == other.value // SCALE

    compiled = rlx.jit(lambda x: x * len({Key(2), Key(3)}), device="reference")
    for scale, count in (1.0, 2), (2.0, 1):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert compiled(np.float64(1)) == count


@agrees
def test_state_changed_by_other_means(x):
    reader, other, items, table = Reader(), Reader(), [0.0], {"a": 1}
    if x[0] > 0:
        with reader:
            operator.setitem(items, 0, 1.0)
        dict.update(table, a=2)
        object.__setattr__(other, "value", 2.0)
    return reader.value, other.value, items, table


@agrees
def test_private_names(x):
    return Heir().count(x)


@agrees
def test_manager_that_ignores_errors(x):
    with Reader():
        return x[int(x[2]) * 3]


@refused("context manager")
def test_suppressed(x):
    with contextlib.suppress(IndexError):
        return x[int(x[2]) * 3]


@refused("context manager")
def test_swallowed(x):
    class Forgiving(Reader):
        def __exit__(self, kind, error, traceback):
            return kind is IndexError

    with Forgiving():
        return x[int(x[2]) * 3]


@refused("around `yield`")
def test_caught_by_a_generator(x):
    @contextlib.contextmanager
    def forgiving():
        try:
            yield
        except IndexError:
            pass

    with forgiving():
        return x[int(x[2]) * 3]


@refused("plain Python condition")
def test_refusal_under_suppress(x):
    with contextlib.suppress(Exception):
        return list(heapq.merge(x, x))


@refused("plain Python condition")
def test_refusal_under_a_handler_in_a_generator(x):
    def first():
        try:
            yield list(heapq.merge(x, x))
        except Exception:
            yield None

    return list(first())
