"""Random counted loops: those whose trips are independent, and those that miss it by one index.

All numbers are small multiples of a quarter, so a sum is the same in any order.
"""

from typing import NamedTuple

import numpy as np
from fuzz.programs import fill_holes, options

SETTING = """import numpy as np

def halved(x):
    if x < -1.5:
        return 0.25
    return x / 2

def f(a, b, m, p, k):
    n = len(a)
    out, grid, table, counts = np.zeros(n + 2), np.ones((n, 5)), np.zeros(7), np.zeros(7, int)
    total, product, count, best, where, seen, s, t, j = 0.0, 1.0, 0, 9.0, -1, False, 0.5, 1.0, 0
"""
RESULTS = "out, grid, table, counts, float(total), float(product), count, float(best), where, seen"
SMOOTH_RESULT = "np.sin(out).sum() + np.sin(grid).sum() + np.sin(table).sum() + total + best"
LENGTHS = [1, 2, 7, 16, 19, 40, 40, 67, 150]

HEADS = """range(n); range(n); range(n); range(1, n - 1); range(k, n); range(n - 1, -1, -1);
    range(0, n, 2); range(min(k * 9, n)); range(n - 2, 0, -3)"""
#: A place that only this trip has, and one that it may share with another.
OWN, SHARED = "i", "i + 1; i - 1; n - 1 - i; i // 2; 2 * i % n; p[i]; k; 0; -i; i ^ 1"
PARTS = {
    "j": "0; 2; 4; j; j; j % 5; i % 5; -1; k",
    "read": """a[<i>]; a[<i>]; b[<i>]; b[<any>]; m[<i>, <j>]; m[<i>, <j>]; out[<i>]; s; s; t; 0.75;
        grid[<i>, <j>]; m[<i>].sum(); m[<i>, :j].sum(); b[i : i + 3].max(); b[p[i]]; j; i % 3""",
    "x": """<read>; <read>; <read> + <read>; <read> - <read>; -<read>; abs(<read>); halved(<read>);
        max(<read>, <read>); (<read> if <test> else <read>); b[i] * m[i, <j>]""",
    "test": "<read> > <read>; <read> > 0; b[i] < 1; i % 3 == 0; j != i; p[i] > k; i > k",
    "bin": "p[i] % 7; i % 7; j; 3; k",
    "inner": "5; 3; p[i] % 6; i % 5; k; max(0, i - 37) % 3, 4; 4, -1, -2",
}
PLAIN = """out[<i>] = <x>; out[<i>] = <x>; out[<i>] += <x>; a[<i>] = <x>; s = <x>; s += <x>;
    t = <x>; grid[<i>, <j>] = <x>; m[<i>, <j>] -= <x>; grid[<i>] = m[<i>] + <x>;
    grid[<i>, :j] += <x>; m[<i>, j:] = grid[<i>, j:]; grid[i, : i % 5] = <x>;
    s, t = t, s; grid[:, <j>] += 0.25;
    total += <x>; total += <x>; total -= <x>; count += 1; count += int(p[i]); seen = True;
    product *= -1.0 if <test> else 1.0; best = min(best, <x>); table[<bin>] += <x>;
    counts[<bin>] += 1; table[:5] += m[i]; table[<bin>] = max(table[3], <x>)"""
#: These look at what would otherwise be a total, or leave the loop.
SPOILING = """out[i] = total; total = <x>; total = <x> - total; t = best; s = table[<bin>];
    count = (count * 3 + i) % 11; seen = <test>; total *= -1; table[<bin>] = <x>; where = i"""
#: Each ties a trip to its neighbour, unless the loop takes longer steps or the columns differ.
NEAR_MISSES = """out[i] = out[i + 1] + <x>; out[i + 1] = out[i] + <x>; a[i] += a[i - 1] / 2;
    m[i, <j>] = m[i - 1, <j>] + 1; out[i : i + 2] += b[i]; grid[i, 1:] = grid[i - 1, :4] - 1"""
BLOCKS = """if <test>:|<block>; if <test>:|<block>|else:|<block>; for j in range(<inner>):|<block>;
    for j in range(<inner>):|<block>|    if <test>:|        break;
    for j in range(<inner>):|    if <test>:|        continue|<block>;
    fuel = 0|while fuel < p[i] % 4 and <test>:|    fuel += 1|<block>;
    s = <x>|if s <order> best:|    best, where = s, i;
    own = np.zeros(5)|for j in range(5):|    own[j] = <x>|s = own[<j>] + own.sum()"""
EXITS = "if b[i] > 1.5 and <test>:|    raise ValueError(i); if <test> and i > 30:|    break"


class Trips(NamedTuple):
    body: str
    length: int
    seed: int
    smooth: bool

    #: The positions in `p` are distinct, then repeat, then may be out of range.
    calls = (0, 1, 2)

    @property
    def source(self):
        return f"{SETTING}{self.body}    return {SMOOTH_RESULT if self.smooth else RESULTS}\n"

    def inputs(self, call):
        rng, n = np.random.default_rng([self.seed, call]), self.length
        floats = [
            rng.uniform(-2, 2, shape) if self.smooth else rng.integers(-8, 9, shape) / 4
            for shape in (n, n + 2, (n, 5))
        ]
        positions = rng.permutation(n), rng.integers(0, n, n), rng.integers(-2, n + 1, n)
        return (*floats, positions[call], rng.integers(0, 5)), {}


def generate(random, scale=1):
    # Most programs have no index at all that ties trips together, or only one or two.
    tangled = random.choice([0, 0, 0.05, 0.15])

    def one_of(text):
        return fill_holes(random.choice(options(text)), part)

    def part(kind):
        if kind in ("i", "any"):
            return one_of(SHARED if kind == "any" or random.random() < tangled else OWN)
        return random.choice(["<", "<", "<=", ">"]) if kind == "order" else one_of(PARTS[kind])

    def block(depth, count):
        lines = []
        for _ in range(count):
            if depth < 3 and random.random() < 0.4:
                form = random.choice(options(EXITS if random.random() < tangled else BLOCKS))
                for line in form.replace("fuel", f"fuel{depth}").split("|"):
                    is_block = line == "<block>"
                    inner = block(depth + 1, random.randint(1, 2)) if is_block else []
                    lines += inner or [fill_holes(line, part)]
            else:
                lines.append(one_of(SPOILING if random.random() < tangled else PLAIN))
        return [f"    {x}" for x in lines]

    fresh = "    s, t, j = b[i], 1.0, 0" if random.random() < 0.9 else "    pass"
    lines = [f"for i in {one_of(HEADS)}:", fresh, *block(1, random.randint(1, 3) * scale)]
    if random.random() < 0.25:
        lines.insert(random.choice([2, len(lines)]), f"    {one_of(NEAR_MISSES)}")
    if random.random() < 0.15:
        lines = ["for step in range(k + 1):", *(f"    {x}" for x in lines)]
    body = "".join(f"    {x}\n" for x in lines)
    return Trips(body, random.choice(LENGTHS), random.randint(0, 999), random.random() < 0.15)
