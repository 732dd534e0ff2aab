"""Random programs that print, call the host and draw numbers, which must all come in one order."""

import contextlib
import io
import random as python_random
from random import Random
from typing import NamedTuple

import numpy as np
from fuzz.programs import fill_holes, options
from oracle import assert_same

import rlx

SETTING = """import contextlib, io, random
import numpy as np
import rlx

@rlx.host
def note(x):
    print("note", x)
    return x

@rlx.host
def some(k):
    print("some", k)
    return np.arange(k % 5 * 9.0)

@rlx.host
def moody(k):
    print("moody", k)
    if k % 4 == 3:
        raise KeyError(k)
    return (0.5, 2, np.float64(1.5))[k % 4]

@rlx.host
def stir(x):
    x[:] = x[::-1] + np.random.randint(2)

@contextlib.contextmanager
def scope(k):
    print("enter", k)
    yield k
    print("leave", k)

def f(x, a, k, rng, legacy):
    s, i, j, text, grown, y = 0.5, 0, 1, io.StringIO(), [], x
"""
#: The floats stay multiples of a quarter, so they print alike however they are added up.
PARTS = {
    "I": """i; j; k; 1; 2; (i + j); np.random.randint(5); rng.integers(4); random.randrange(1, 6);
        legacy.poisson(2.0); np.random.choice(3, p=[0.5, 0.25, 0.25]); len(some(<I>)); note(<I>);
        rng.binomial(5, 0.5); random.choice([0, 1, 4]); rng.permutation(4)[0]; text.tell() % 7;
        len(np.zeros(abs(<I>) % 9 * 11)); len(grown); np.random.binomial(3, 0.5)""",
    "S": """s; s; 0.25; a[<I> % 4]; a[<I>]; <I>; <S> + <S>; note(<S>); some(<I>).sum(); moody(<I>);
        np.floor(4 * <R>) / 4; np.floor(4 * <R>) / 4; (<S> if <B> else <S>); rng.choice(a)""",
    "R": """np.random.rand(); np.random.randn(); rng.normal(s, 2.0); rng.random(); random.random();
        legacy.exponential(); random.gauss(0, 1); np.random.uniform(-1, 1, 3)[1]; rng.gamma(2.0);
        legacy.normal(size=<I> % 3).sum(); random.uniform(0, 2); rng.exponential(<S>)""",
    "B": "<R> < 0.5; <R> < 0.5; <I> % 2 == 0; <S> > 1; k > 1; <B> and <B>; <B> or <B>",
}
PLAIN = """s = <S>; s += <S>; j = <I>; a[<I> % 4] = <S>; print(<I>, <S>); print(f"{<S>:.2f}"); <R>;
    note(<S>); stir(a); np.random.shuffle(a); rng.shuffle(a[1:]); np.random.seed(abs(<I>));
    text.write(f"{<I>},"); grown.append(float(<S>)); random.seed(int(<I>)); note(a[: <I>]);
    y = np.sin(y) + <R>; y = y * rng.normal(1.0, 0.1, 2); y = rng.normal(y, 0.5)"""
BLOCKS = """if <B>:|<block>; if <B>:|<block>|else:|<block>; for i in range(6):|<block>;
    for i in range(<I> % 4):|<block>; for i in range(9):|<block>|    if <B>:|        break;
    try:|<block>|except (KeyError, IndexError, ValueError):|<block>; with scope(<I>):|<block>;
    if <B> and <B>:|    raise ZeroDivisionError"""


class Effects(NamedTuple):
    body: str
    seed: int
    smooth: bool

    @property
    def source(self):
        results = "y.sum()" if self.smooth else "y, s, j, text.getvalue(), grown"
        return f"{SETTING}{self.body}    return {results}\n"


def generate(random, scale=1):
    def part(kind):
        return f"({fill_holes(random.choice(options(PARTS[kind])), part)})"

    def block(depth, count):
        lines = []
        for _ in range(count):
            is_compound = depth < 2 and random.random() < 0.45
            for line in random.choice(options(BLOCKS if is_compound else PLAIN)).split("|"):
                inner = block(depth + 1, random.randint(1, 2)) if line == "<block>" else []
                lines += inner or [fill_holes(line, part)]
        return [f"    {x}" for x in lines]

    body = "".join(f"{x}\n" for x in block(0, random.randint(2, 4) * scale))
    return Effects(body, random.randint(0, 999), random.random() < 0.25)


def _observed(function, seed, x):
    """The result or the exception's type, what was printed, and the next of each generator."""
    np.random.seed(seed), python_random.seed(seed)
    generators = np.random.default_rng(seed), np.random.RandomState(seed + 1)
    a, k = np.arange(4) / 4, np.int64(Random(seed).randrange(5))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            outcome = function(np.full(2, x), a, k, *generators), a
        except rlx.Error:
            raise
        except Exception as error:
            outcome = type(error)
    draws = [x.standard_normal() for x in (np.random, *generators)], python_random.gauss(0, 1)
    return outcome, printed.getvalue(), repr(draws)


def compare(case, module, device):
    f = module["f"]
    compiled = rlx.jit(rlx.grad(f) if case.smooth else f, device=device)
    for seed in range(case.seed, case.seed + 3):
        got, want = _observed(compiled, seed, 0.5), _observed(f, seed, 0.5)
        if case.smooth and not isinstance(want[0], type):
            assert not isinstance(got[0], type), f"unexpected {got[0]}"
            right, left = (_observed(f, seed, 0.5 + step)[0][0] for step in (1e-6, -1e-6))
            np.testing.assert_allclose(got[0][0].sum(), (right - left) / 2e-6, 1e-4, 1e-4)
            got, want = got[1:], want[1:]
        assert_same(got, want)
    return "agreed"
