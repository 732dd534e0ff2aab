"""A recogniser accepts only calls that flatten to its tokens, and finds the same leaves."""

import collections
import dataclasses
import functools
import itertools
import types

import numpy as np

import rlx
from rlx.trace.call_matchers import recogniser
from rlx.trace.host.arguments import flattened
from rlx.trace.host.lookups import Lookups

Point = collections.namedtuple("Point", "x y")
SCALE = np.ones(3)


@dataclasses.dataclass
class Layer:
    weight: object


def closing_over(x, default=None):
    return lambda y=default: (x, y)


def values():
    """Things that are all unlike each other, and new each time."""
    a, b = np.ones(3), np.ones(3)
    frozen = np.ones(3)
    frozen.flags.writeable = False
    p, q = (rlx.device_put(np.ones(3), "reference") for _ in range(2))
    row = [1]
    return [
        *(None, True, False, 1, 1.0, 1j, "a", "'); b", b"a", range(3), int, np.sin, np.dtype(int)),
        *(np.float64(1), np.float32(1), np.str_("a"), np.array(1.0), np.sum),
        *(a, frozen, np.ones(4), np.ones(3, int), np.ones(6)[::2], np.ones(3, ">f8")),
        *([a, b], [a, a], (a, b), Point(a, b), [a, b, 1], [], (), [[a], b], [row, row], [row, [1]]),
        *({"k": a}, {"j": a}, {1: a}, {True: a}, {"k": a, "j": b}, {"j": b, "k": a}, {1}),
        *(Layer(a), Layer(1), types.SimpleNamespace(weight=a), slice(1, None)),
        *(closing_over(a), closing_over(1), closing_over(1, 1), functools.partial(max, 1)),
        *(p, p.read_only(), [p, q], [p, p], [p, rlx.Array(p.buffer)], [a, q]),
        *(rlx.device_put(np.ones(4), "reference"), rlx.device_put(np.ones(3), "cpu")),
    ]


def test_every_pair_of_arguments():
    program = types.SimpleNamespace(roots=(), hidden=[], sizes=None, lookups=Lookups())
    firsts = [recogniser(flattened(values, (x,), {}).tokens, program) for x in values()]
    for (i, recognise), (j, x) in itertools.product(enumerate(firsts), enumerate(values())):
        found = recognise(values, (x,), {})
        assert bool(found) == (i == j), (i, x)
        if found:
            flat = flattened(values, (x,), {})
            assert [*map(id, found.leaves)] == [*map(id, flat.leaves)]
            assert [*map(id, found.objects)] == [*map(id, flat.objects)]
            assert not recognise(values, (), {"x": x}) and not recognise(values, (x, x), {})


def test_a_warm_function_notices_every_change(monkeypatch):
    def scaled(x, power, sign=1.0):
        x *= SCALE**power
        return np.copysign(x + offsets[0], sign)

    def assert_agrees(make, *args):
        for _ in range(5):
            np.testing.assert_array_equal(compiled(make(), *args), scaled(make(), *args))

    def own():
        monkeypatch.setitem(globals(), "SCALE", np.full(3, 2.0))
        return SCALE

    offsets, compiled = [1.0], rlx.jit(scaled, device="reference")
    assert_agrees(lambda: np.arange(3.0), 2, 0.0)
    assert_agrees(lambda: np.arange(3.0), 2, -0.0)
    monkeypatch.setitem(globals(), "SCALE", np.full(3, 3.0))
    assert_agrees(lambda: np.arange(3.0), 2)
    offsets[0] = np.arange(3.0)
    assert_agrees(lambda: np.arange(3.0), 2)
    assert_agrees(own, 2)
    assert compiled._forms.recognise(scaled, (own(), 2), {})


def test_views_on_a_device_take_the_slow_way():
    x, double = rlx.device_put(np.arange(6.0), "reference"), rlx.jit(lambda x, y: 2 * x + y)
    for start in range(5):
        assert np.asarray(double(x[start : start + 1], x))[0] == 2 * start
