"""A call writes back what it changed in a container, and leaves the rest to other threads."""

import collections
import copy
import random
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import agree, assert_same

import rlx
from rlx.trace.host import edits

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled")
X = np.array([1.0, 2.0, 3.0])


class Slots:
    __slots__ = ("a", "b", "c", "d")


def shuffled(x, rng):
    """Make a few changes at random."""
    for _ in range(rng.randrange(5)):
        key, value = rng.choice("abcd"), rng.choice([None, 0, 1, [], "x"])
        if isinstance(x, dict):
            x.pop(key, None) if rng.random() < 0.5 else x.update({rng.choice([key, (1, 2)]): value})
        elif isinstance(x, set):
            x ^= {key}
        elif isinstance(x, list | collections.deque):
            x.append(value)
            i = rng.randrange(len(x))
            rng.choice([x.reverse, x.pop, lambda: x.__delitem__(i), lambda: x.__setitem__(i, 7)])()  # noqa: B023
            x.extend([value][: rng.randrange(2)])
        else:
            delattr(x, key) if hasattr(x, key) and rng.random() < 0.5 else setattr(x, key, value)
    return x


KINDS = [list, collections.deque, lambda: collections.deque(maxlen=3), dict, set]
KINDS += [collections.OrderedDict, types.SimpleNamespace, Slots]


@pytest.mark.parametrize("make", KINDS)
def test_the_edits_between_any_two_states_lead_from_one_to_the_other(make):
    def shown(x):
        if make is Slots:
            return [getattr(x, name, "unset") for name in "abcd"]
        return sorted(x) if isinstance(x, set) else repr(x)

    rng = random.Random(0)
    for _ in range(500):
        original = shuffled(shuffled(make(), rng), rng)
        before = edits.save(changed := copy.copy(original))
        found = edits.between(shuffled(changed, rng), before)
        edits.apply([(function, original, *rest) for function, _, *rest in found], lambda: None)
        assert shown(original) == shown(changed)


@pytest.fixture
def in_threads():
    """Runs `work(k)` in each of four threads, which switch often."""

    def run(work):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(work, range(4)))

    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(before)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [np.float64(0)] * 4,
        lambda: dict.fromkeys(range(4), np.float64(0)),
        lambda: collections.OrderedDict.fromkeys(range(4), np.float64(0)),
        lambda: collections.defaultdict(np.float64),
    ],
)
def test_threads_that_each_keep_their_own_total(make, in_threads):
    @rlx.jit(device="reference", static="k")
    def add(totals, k, x):
        totals[k] += x.sum()

    totals = make()
    in_threads(lambda k: [add(totals, k, X) for _ in range(100)])
    assert [totals[k] for k in range(4)] == [600] * 4


def test_setting_a_slot_for_the_first_time_writes_no_other():
    x = Slots()
    x.c = 1
    before, x.a = edits.save(x), 2
    assert [edit[2:] for edit in edits.between(x, before)] == [("a", 2)]


def test_threads_that_each_keep_their_own_attribute(in_threads):
    @rlx.jit(device="reference")
    def add(name, x):
        setattr(totals, name, getattr(totals, name, 0) + x.sum())

    totals = Slots()
    in_threads(lambda k: [add("abcd"[k], X) for _ in range(100)])
    assert (totals.a, totals.b, totals.c, totals.d) == (600,) * 4


def test_threads_that_add_to_one_list_set_and_group(in_threads):
    @rlx.jit(device="reference")
    def note(name, x):
        log.append(x.sum())
        done.add(name)
        groups.setdefault("all", []).append(name)

    log, done, groups = [], set(), {}
    in_threads(lambda k: [note(f"{k}{i}", X * (k * 4 + i)) for i in range(4)])
    assert sorted(log) == [6 * i for i in range(16)]
    assert len(done) == 16 and sorted(groups["all"]) == sorted(done)


def test_threads_that_take_work_from_one_queue(in_threads):
    @rlx.jit(device="reference")
    def take(queue, count):
        count += 1
        return queue.popleft().sum()

    queue, counts = collections.deque(X * i for i in range(12)), np.zeros((4, 1))
    taken = in_threads(lambda k: [take(queue, counts[k]) for _ in range(3)])
    assert sorted(np.ravel(taken)) == [6 * i for i in range(12)]
    assert not queue and counts.tolist() == [[3]] * 4


class Meanwhile:
    """A file whose first use lets another thread act, in the middle of a call."""

    def __init__(self, action):
        actions = [action]

        def write(text):
            while actions:
                (thread := threading.Thread(target=actions.pop())).start()
                thread.join()

        self.write = write

    def __del__(self):
        pass


def test_what_plain_code_writes_during_a_call_stays():
    def f(x, log, table, file):
        print(x, file=file)
        log.append(x[0])
        table["mine"] = x[1]
        del table["old"]

    log, table = ["first"], {"old": 0, "theirs": 0}
    file = Meanwhile(lambda: (log.append("theirs"), table.update(theirs=1, new=2)))
    rlx.jit(f, device="reference")(X, log, table, file)
    assert (log, table) == (["first", "theirs", 1], {"theirs": 1, "new": 2, "mine": 2})


def test_a_lost_race_is_refused_if_the_call_cannot_be_repeated(in_threads):
    @rlx.jit(device="reference")
    def f(x, stack, file):
        print(x, file=file)
        x += stack.pop()

    x, stack = np.zeros(1), [1.0, 2.0]
    with pytest.raises(rlx.Error, match="Another thread"):
        in_threads(lambda k: k or f(x, stack, Meanwhile(stack.pop)))
    assert (x[0], stack) == (0, [1.0])


def test_the_methods_of_a_subclass_run_once():
    class Scaled(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value * 2)

    def f(table, x):
        table["b"] = x
        return table["a"] + table["b"]

    plain, table = Scaled(a=1.0), Scaled(a=1.0)
    assert_same(rlx.jit(f, device="reference")(table, X), f(plain, X))
    assert_same(table, plain)


def test_keys_keep_their_order():
    def f(table, x):
        table["a"] = table.pop("a") + x
        table["c"] = x

    agree(f, ({"a": X, "b": X, "c": 1}, X))
