"""Arguments, globals and objects: nothing goes stale, and every change reaches the caller."""

import collections
import dataclasses
import functools
import types
import warnings

import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx

jit = functools.partial(rlx.jit, device="reference")
GAIN, TABLE, CALLS = 1.0, np.arange(3.0), 0


@dataclasses.dataclass
class Particle:
    position: np.ndarray
    velocity: np.ndarray
    time: float = 0.0
    drag = 0.5

    def __post_init__(self):
        self.position = self.position * GAIN

    @property
    def speed(self):
        return np.abs(self.velocity).max()

    def __add__(self, other):
        return Particle(self.position + other.position * GAIN, self.velocity)

    def __call__(self, dt):
        self.__push(dt)
        self.time += dt

    def __push(self, dt):
        self.position += self.velocity * dt
        self.velocity = self.velocity * self.drag


class Bouncing(Particle):
    def __call__(self, dt):
        super().__call__(dt)
        if self.position[0] > 1:
            self.velocity = -self.velocity


def test_attributes_change_in_loops(device):
    def settle(particle):
        while particle.speed > 0.01:
            particle(0.25)
        return particle + particle

    calls = [(cls(rand(3), rand(3, seed=1) * k),) for cls in (Particle, Bouncing) for k in (0, 9)]
    agree(settle, *calls, device=device)


def test_globals_class_attributes_and_methods_are_read_on_each_call(monkeypatch):
    def step(x):
        particle = Particle(x, x + TABLE) + Particle(x, x)
        particle(1.0)
        return particle

    compiled, x = jit(step), rand(3)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: monkeypatch.setitem(globals(), "TABLE", np.ones(3)),
        lambda: TABLE.fill(7),
        lambda: monkeypatch.setattr(Particle, "drag", 0.1),
        lambda: monkeypatch.setattr(Particle, "__call__", lambda self, dt: None),
    ]
    for change in changes:
        change()
        assert_same(compiled(x), step(x))


def test_a_module_and_a_closure_are_read_on_each_call():
    settings, offset = types.ModuleType("settings"), 0.0
    compiled = jit(lambda x: x * settings.scale + offset)
    for settings.scale, offset in [(1.0, 0.0), (2.0, 0.0), (np.arange(2.0), 5.0)]:
        assert_same(compiled(np.ones(2)), np.ones(2) * settings.scale + offset)


def test_containers_in_a_closure_are_read_on_each_call():
    rates, names, space = [1.0], {"a": 2.0}, types.SimpleNamespace(function=np.sin)

    def shift(x, by=0.0):
        return x + by

    def f(x):
        return space.function(shift(x)) * sum(rates), dict(names)

    compiled = jit(f)
    changes = [
        lambda: rates.append(2.0),
        lambda: rates.__setitem__(0, 5.0),
        lambda: names.update(b=names.pop("a")),
        lambda: setattr(space, "function", np.cos),
        lambda: setattr(shift, "__defaults__", (1.0,)),
    ]
    for change in changes:
        compiled(np.ones(2))
        change()
        assert_same(compiled(np.ones(2)), f(np.ones(2)))


def test_writes_to_globals_closures_and_containers_are_replayed(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    total, log = 0.0, collections.deque(maxlen=2)

    @jit
    def note(x):
        global CALLS
        nonlocal total
        CALLS += 1
        if x.sum() > 0:
            total += x.sum()
        log.append(x * 2)

    for value in (1.0, -1.0, 2.0, 4.0):
        note(np.full(2, value))
    assert (CALLS, total) == (4, 14.0)
    assert_same(list(log), [np.full(2, 4.0), np.full(2, 8.0)])


def test_a_changing_number_costs_two_compilations():
    compiled = agree(
        lambda x, step, rate: x[: step % 3] * rate**step,
        *[(rand(3), i, 1 / i) for i in range(1, 9)],
    )
    assert compiled.compilations == 2


def test_a_number_that_is_a_shape_is_compiled_in():
    compiled = agree(
        lambda n, fill: np.full(n, fill), (2, 1.0), (3, 2.0), (3, 4.0), (np.int64(4), 1.0)
    )
    assert compiled.compilations == 3


def test_signed_zero_and_nan_are_told_apart():
    agree(lambda x, y: np.copysign(x, y), *[(np.ones(1), y) for y in (0.0, -0.0, np.nan)])


def test_recompiling_warns_once_and_names_the_argument():
    compiled = jit(lambda scale, samples: scale * samples.reshape(-1, *[1] * (len(samples) % 4)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in range(1, 80):
            compiled(2.0, np.ones(size))
    assert ["`samples`" in str(warning.message) for warning in caught] == [True]
    assert "samples.reshape(" in str(caught[0].message), "it names the line that needs the size"
    compiled(2.0, np.ones(1))
    assert compiled.compilations == 80, "the oldest form has been dropped"


def test_a_new_lambda_on_each_call_compiles_once():
    compiled = jit(lambda f, x: f(x))
    for k in range(4):
        weights = np.full(2, k)
        assert_same(compiled(lambda x, w=weights: x * w, np.ones(2)), weights * 1.0)
    assert compiled.compilations == 1


def test_results_that_are_arguments_or_views_stay_so(device):
    def pick(x, i):
        fresh = x * 2
        return x, x[i, ::-1], fresh, fresh.T[1], x if x[0, 0] > 0 else fresh

    x = np.arange(1.0, 7.0).reshape(2, 3)
    same, row, fresh, column, chosen = rlx.jit(pick, device=device)(x, np.int64(1))
    assert same is x and chosen is x
    row[0], column[0] = -1, -2
    assert (x[1, 2], fresh[0, 1]) == (-1, -2)


@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a[:6], a[2:]),
        lambda a: (a, a[::-1]),
        lambda a: (a.reshape(2, 4)[:, 1:3], a[2:6].reshape(2, 2).T),
    ],
)
def test_overlapping_arguments(views, device):
    def both(left, right):
        left += 1
        right *= left
        return left - right

    compiled = rlx.jit(both, device=device)
    compiled(*(x.copy() for x in views(rand(8))))
    for _ in range(2):
        plain, traced = rand(8), rand(8)
        assert_same(compiled(*views(traced)), both(*views(plain)))
        assert_same(traced, plain)


@pytest.mark.parametrize(
    "prepare",
    [
        np.asfortranarray,
        lambda a: a[::-1, ::2],
        lambda a: a.astype(">f8"),
        lambda a: np.broadcast_to(a[0], a.shape),
        np.ndarray.tolist,
    ],
)
def test_arrays_as_users_have_them(prepare, device):
    x = prepare(rand(3, 4))
    assert_same(rlx.jit(lambda a: np.cumsum(a) * 2, device=device)(x), np.cumsum(x) * 2)


def test_writing_to_a_read_only_argument_raises():
    x = rand(3)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jit(lambda a: a.__iadd__(1))(x)


def test_methods_can_be_compiled():
    class Model:
        def __init__(self):
            self.weight, self.steps = np.ones(2), 0

        @jit
        def update(self, gradient):
            self.weight -= gradient
            self.steps += 1

    model = Model()
    for _ in range(5):
        model.update(np.full(2, 0.5))
    assert (model.steps, model.weight.tolist(), model.update.compilations) == (5, [-1.5, -1.5], 2)


def test_a_seeded_generator_made_inside_is_a_constant():
    agree(lambda x: x + np.random.default_rng(3).standard_normal(4), (rand(4),), (rand(4, seed=1),))


def test_device_arrays_stay_on_the_device_and_are_written(device):
    def step(state, rate):
        state["w"] -= rate * state["w"]
        return state["w"].sum(), state["w"][1:]

    state = rlx.device_put({"w": np.ones(3), "name": "w"}, device)
    for _ in range(3):
        total, tail = rlx.jit(step)(state, 0.5)
    assert isinstance(total, rlx.Array) and float(total) == 0.375
    rlx.jit(lambda x: x.fill(2))(tail)
    assert state["w"].tolist() == [0.125, 2, 2]


def test_an_error_on_the_device_passes_to_later_calls(device):
    table = rlx.device_put(np.arange(3.0), device)
    row = rlx.jit(lambda t, i: t[i] * np.ones(2))(table, np.int64(5))
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        rlx.block_until_ready(rlx.jit(lambda r: r + 1)(row))


def chosen_or_new(x):
    y = x + 1
    z = y[::-1] if x[0] > 0 else x * 2
    return y, z


def chosen_from_a_third(x):
    hidden, y, z = x + 1, x * 2, x * 3
    if x[0] > 0:
        y = hidden
    if x[1] > 0:
        z = hidden
    return y, z


def chosen_or_none(x):
    y = x + 1
    return y, y[1:] if x[0] > 0 else None


@pytest.mark.parametrize("function", [chosen_or_new, chosen_from_a_third, chosen_or_none])
@pytest.mark.parametrize("resident", [False, True])
def test_results_share_memory_on_the_paths_where_numpys_do(function, resident):
    compiled = rlx.jit(function, device="cpu")
    for x in np.array([[1.0, 2, 3], [1, -2, 3], [-1, 2, 3]]):
        want, got = function(x), compiled(rlx.device_put(x, "cpu") if resident else x)
        for y, _ in (want, got):
            y += 10
        assert_same(rlx.tree.map(np.asarray, got), want)


def test_a_method_called_eval_is_not_the_builtin():
    class Model:
        def eval(self, x):
            return x * 2

    def f(x):
        assert x.sum() != 0  # pytest's version of this calls `locals`.
        return Model().eval(x) if x[0] > 0 else x

    agree(f, (np.ones(2),), (-np.ones(2),), (np.zeros(2),))
