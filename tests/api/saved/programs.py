"""The functions that the files here were saved from. Together they use every op and attribute.

A file is never saved again. For a new op or format version, add a function and run this module.
"""

import collections
import math
import sys
import types
from pathlib import Path

import numpy as np

import rlx

Pair = collections.namedtuple("Pair", "low high")
TABLE = np.linspace(0.1, 0.9, 9).reshape(3, 3)

UNARY = """absolute arccos arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp expm1 floor log
log10 log1p log2 negative rint sin sinh sqrt tan tanh trunc""".split()
BINARY = """add arctan2 divide equal fmod hypot less less_equal maximum minimum multiply not_equal
power subtract""".split()
INTEGER = "bitwise_and bitwise_or bitwise_xor floor_divide left_shift remainder right_shift".split()


class Diverged(ValueError):
    pass


@rlx.custom_jvp
def steep(x):
    return np.sin(x)


steep.defjvp(lambda primals, tangents: (steep(*primals), 2 * tangents[0]))


@rlx.custom_vjp
def clipped(x):
    return x * 3


clipped.defvjp(lambda x: (clipped(x), None), lambda _, g: (np.clip(g, -1, 1),))


def attention(q):
    scores = q @ q.T / 2
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ q).sum()


def factorisations(a):
    square = a @ a.T + np.eye(3)
    return [
        np.linalg.cholesky(square),
        np.linalg.solve(square, a),
        abs(np.linalg.qr(square)[1]),
        np.linalg.eigh(square)[0],
        np.linalg.eig(square + 0j)[0].sum().real,
        np.linalg.svd(square)[1],
        np.fft.fft(a + 1j * a).conj().imag,
    ]


def format_1(state, counts, limit, mode):
    x = state["x"]
    results = [getattr(np, name)(x) for name in UNARY]
    results += [getattr(np, name)(x, TABLE) for name in BINARY]
    results += [getattr(np, name)(counts + 5, counts) for name in INTEGER]
    results += [np.arccosh(1 + x), ~counts, x.copy().view(np.int64), np.where(x > 0.5, x, 0)]
    results += [f(x[0, 1]) for f in (math.erf, math.erfc, math.lgamma)]
    results += [np.cumsum(x, 1), np.argsort(x.ravel()), np.concatenate([x, x]), x[x > 0.5]]
    results += [steep(x), clipped(x), rlx.checkpoint(attention)(x), rlx.stop_gradient(x)]
    results += [rlx.grad(attention)(np.tile(x, (16, 8))[:, :16].astype(np.float32))]
    results += [rlx.grad(lambda x: np.sin(x).prod())(x), *factorisations(x)]
    np.add.at(x, (counts, counts), 1)
    while x.max() > limit:
        x[1:] /= 2
        x[0] /= 4
        state["steps"] += 1
    if limit > 10:
        raise Diverged(f"{mode}: {limit:.1f} is too high")
    print("steps", state["steps"], "{:.2f}".format(x[0, 0]), "%d" % counts[0], sep="|")  # noqa: UP031, UP032
    print(" ".join([str(limit), repr(limit), format(limit, "e")]) + "!", 0.5, 1j, file=sys.stdout)
    print(types.SimpleNamespace(table=np.float32(2), counts=counts))
    return results, Pair(x.min(), None if limit < 1 else x), state


def format_2(state, counts, limit, mode):
    if limit > 10:
        raise Diverged(f"{mode}: {limit:.1f} is too high")
    print(mode, f"{limit:.2f}", counts)
    return state["x"][counts], None, state


def arguments(limit=0.5, count=2):
    return {"x": TABLE[::-1] ** 2, "steps": 0}, np.array([1, count, 1]), limit, "fast"


FILES = {Path(__file__).with_name(f"{f.__name__}.rlx"): f for f in [format_1, format_2]}

if __name__ == "__main__":
    for path, function in FILES.items():
        if not path.exists():
            rlx.save(function, path, *arguments())
