"""Loop nests that index and slice matrices by their lengths, mostly within them but not always."""

import numpy as np
from fuzz import programs

SETTING = """import numpy as np

def f(a, b, v, p, k):
    (n, m), s, flat = a.shape, 0.0, np.zeros(a.size)
"""
#: Ways to make a third matrix, of which only the corner of the size of `a` is returned.
STARTS = (
    "np.zeros((n, m))",
    "a.copy()",
    "np.full((n + 1, m + 1), 2.0)",
    "np.ones((n, max(m, n)))",
    "np.roll(b, ({shift}, {shift}), (0, 1))",
    "np.roll(a, k, 1) + b[::-1, ::-1]",
    "np.concatenate([a, b], {axis})",
    "np.pad(a, 1)",
    "np.cumsum(a.ravel()).reshape(n, m) / 9",
    "a.T.flatten().reshape(n, m)",
    "(a > 0) * 1.0",
)
RANGES = (
    "{n}",
    "{n}",
    "1, {n}",
    "{n} - 1",
    "1, {n} - 1",
    "{n} - 1, -1, -1",
    "0, {n}, 2",
    "{n} - 2, 0, -3",
    "{outer}",
    "{outer} + 1, {n}",
    "min({outer} + 2, {n})",
    "max({outer} - 1, 0), {n}",
    "k, {n}",
)
FLAT_LOOPS = (
    ["for i, j in np.ndindex(n, m):"],
    ["for q in range(n * m):", "    i, j = divmod(q, m)"],
    ["for q in range(m * n):", "    j, i = q // n, q % n"],
)
PLACES = (*["{i}"] * 9, "{i} - 1", "{i} - 1", "{n} - 1 - {i}", "{i} // 2", "0", "-1", "{i} + 1")
PLACES += ("({i} + {shift}) % {n}", "({i} + {shift}) % {n}", "({i} * 2 + k) % {n}")
SLICES = (":", "{i} :", ": {i}", "{i} + 1 :", ": {i} + 1", "{i} : {i} + 2", "{i} :: -1", "1 : -1")
SLICES += ("max({i} - 1, 0) : {i} + 2",)
WHOLES = (
    "{x}[:] = np.sin({x})",
    "{x}[{x} > 0.3] -= 1",
    "{x}[1:] += {x}[:-1] / 2",
    "{x}[:, 1:] -= np.tanh({y}[: len({x}), : {x}.shape[1] - 1].sum() / 99)",
    "{x}[np.arange(n), np.arange(n) % m] = 1",
    "{x}[np.arange(1, n), 0] += v[np.arange(n - 1)]",
    "a -= b[(np.arange(n) + {shift}) % n][:, (np.arange(m) - {shift}) % m] / 2",
    "v[(np.arange(n) + {shift}) % n] += b[np.clip(np.arange(n) * 2 - 3, 0, n - 1), 0]",
    "s += {x}.argmax() + {x}.ravel()[-2]",
    "s += np.sin((a * b).sum() + {x}.std() + np.nonzero({y} > 0.3)[1].sum())",
    "s += np.sort({x}, None)[1] + np.tril({y}).ravel()[1::3].sum()",
    "c[1:-1, 1:-1] = (c[2:, 1:-1] - c[1:-1, :-2] + np.roll(c, {shift}, {axis})[1:-1, 1:-1]) / 3",
    "c = np.where(c > 0, c / 2, np.cos(c))",
    "c = c[:n, :m].copy()",
    "v += np.tanh(a @ (v @ b) / 99)",
)


class Case(programs.Case):
    setting = SETTING

    def inputs(self, call):
        (*_, k), state = super().inputs(call)
        fixed, rng = np.random.default_rng(self.seed), np.random.default_rng([self.seed, call])
        n, m = self.size, fixed.choice([self.size, self.size, 5, rng.integers(2, 12)])
        arrays = map(rng.standard_normal, [(n, m), (n, m), n])
        return (*arrays, np.zeros(1, int), np.int64(k)), state


def generate(random, scale=1):
    def spelled(options, **names):
        shift, axis = random.randint(-3, 3), random.randint(0, 1)
        x, y = random.choices("abcc", k=2)
        return random.choice(options).format(x=x, y=y, shift=shift, axis=axis, **names)

    def index(counters, axis, options=PLACES):
        own = counters[axis] if random.random() < 0.95 else counters["n"] + counters["m"]
        return spelled(options, i=random.choice(own or ["0"]), n=axis)

    def element(counters):
        return f"{random.choice('abcc')}[{index(counters, 'n')}, {index(counters, 'm')}]"

    def statement(counters):
        row, column = index(counters, "n"), index(counters, "m")
        rows, columns = index(counters, "n", SLICES), index(counters, "m", SLICES)
        x, y = random.choices("abc", k=2)
        return random.choice(
            [
                f"{element(counters)} = np.sin({element(counters)} + {element(counters)})",
                f"{element(counters)} += v[{row}] / 2",
                f"s += {element(counters)}",
                f"v[{row}] = np.cos(s + {x}[{rows}, {column}].sum())",
                f"{x}[{rows}, {column}] /= 2 + abs({element(counters)})",
                f"{x}[{rows}, {columns}] *= np.cos({y}[{row}, {column}])",
                f"a[{row}, {columns}] = b[{index(counters, 'n')}, {columns}] - v[{row}]",
                f"if {element(counters)} > 0: {element(counters)} = s",
                f"flat[({row}) * m + ({column})] += {element(counters)}",
                f"flat[{row}], flat[n + ({row})] = {element(counters)}, 1",
                spelled(WHOLES),
            ]
        )

    def block(counters, depth):
        for _ in range(random.randint(1, 2) * (1 if depth else scale)):
            if depth > 2 or random.random() < 0.3 * depth + 0.1:
                yield statement(counters) if depth else spelled(WHOLES)
                continue
            if not depth and random.random() < 0.15:
                yield from random.choice(FLAT_LOOPS)
                yield from (f"    {line}" for line in block({"n": ["i"], "m": ["j"]}, 2))
                continue
            axis, name = random.choice("nm"), "ijl"[depth]
            outer = random.choice(counters[axis] or ["1"])
            yield f"for {name} in range({spelled(RANGES, n=axis, outer=outer)}):"
            inner = {**counters, axis: [*counters[axis], name]}
            yield from (f"    {line}" for line in block(inner, depth + 1))

    lines = [f"c = {spelled(STARTS)}", *block({"n": [], "m": []}, 0)]
    smooth = random.random() < 0.15
    lines.append("return s + np.sin(c).sum() + a.sum()" if smooth else "return c[:n, :m], s, flat")
    body = "".join(f"    {line}\n" for line in lines)
    return Case(body, 5, ("float64",) * 3, random.randint(0, 999), smooth)
