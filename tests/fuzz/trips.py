"""Random counted loops: those whose trips are independent, and those that miss it by one index.

All numbers are small multiples of a quarter, so a sum is the same in any order.
"""

from typing import NamedTuple

import numpy as np
from fuzz import judge, sizes
from fuzz.programs import fill_holes, options
from oracle import assert_same

import rlx

SETTING = """import numpy as np

def halved(x):
    if x < -1.5:
        return 0.25
    return x / 2

def f(a, b, m, p, k, table=None):
    n, table = len(a), np.zeros(7) if table is None else table
    out, grid, counts = -np.zeros(n + 2), np.ones((n, 5)), np.zeros(7, int)
    total, product, count, best, where, seen, s, t, j = -0.0, 1.0, 0, 9.0, -1, False, 0.5, 1.0, 0
"""
RESULTS = "out, grid, table, counts, float(total), float(product), count, float(best), where, seen"
SMOOTH_RESULT = "np.sin(out).sum() + np.sin(grid).sum() + np.sin(table).sum() + total + best"
LENGTHS = [1, 2, 7, 16, 19, 40, 40, 67, 150]
#: The floats of the first calls. They seldom tie, then have zeros as their extreme, then tie.
NUMBERS = np.arange(-200, 201) / 4, np.array([0.0, -0.0, 0.25, 1, 1, 2]), np.arange(-8, 9) / 4

HEADS = """range(n); range(n); range(n); range(1, n - 1); range(k, n); range(n - 1, -1, -1);
    range(0, n, 2); range(min(k * 9, n)); range(n - 2, 0, -3)"""
#: A place that only this trip has, and one that it may share with another.
OWN, SHARED = "i", "i + 1; i - 1; n - 1 - i; i // 2; 2 * i % n; p[i]; k; 0; -i; i ^ 1"
PARTS = {
    "j": "0; 2; 4; j; j; j % 5; i % 5; -1; k",
    "read": """a[<i>]; a[<i>]; b[<i>]; b[<any>]; m[<i>, <j>]; m[<i>, <j>]; out[<i>]; s; s; t; 0.75;
        grid[<i>, <j>]; m[<i>].sum(); m[<i>, :j].sum(); b[i : i + 3].max() + 0; b[p[i]]; j;
        i % 3""",
    "x": """<read>; <read>; <read> + <read>; <read> - <read>; -<read>; abs(<read>); halved(<read>);
        max(<read>, <read>); (<read> if <test> else <read>); b[i] * m[i, <j>]""",
    "test": "<read> > <read>; <read> > 0; b[i] < 1; i % 3 == 0; j != i; p[i] > k; i > k",
    "bin": "p[i] % 7; i % 7; j; 3; k",
    "inner": "5; 3; p[i] % 6; i % 5; k; max(0, i - 37) % 3, 4; 4, -1, -2",
    "y": "s; s; s; s; t; m[i, j]",
    "best": "best; best; best; best; best; old",
    "start": "<worst>; <worst>; np.float64(<worst>); b[0]; b[0]; np.float64(0)",
    "width": "1; 2; 2; 3; 5",
    "few": "np.arange(2); np.array([0, 2, 0]); p[i] % 5; [1, j]; np.arange(j)",
    "at": "np.add.at; np.add.at; np.subtract.at",
    # Trips share vectors only if they compute enough for each element that they fetch alone.
    "long": "<x>; np.rint(4 * np.sin(np.exp(np.tanh(<x>))))",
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


class Family(NamedTuple):
    """Forms that belong together. Mixed with many others, they would nearly always be serial."""

    plain: str
    blocks: str
    #: What comes before the loop, and first and last in a trip.
    before: str = "pass"
    first: str = "pass"
    last: str = "pass"


PATHS = """if <test>:|<block>; if <test>:|<block>|else:|<block>; for j in range(<inner>):|<block>"""
BESTS = Family(
    """best = <pick>(best, <y>); best = <pick>(best, <y>); best = <pick>(<y>, best); s = <x>;
    where = i if s <order> <best> else where; where = i if s <order> best else where; old = best;
    best, where = (s, i) if s <order> best else (best, where)""",
    f"""{PATHS}; if s <order> <best>:|    best, where = s, i;
    if s <order> best:|    best = s|elif t <order> best:|    best = t;
    if s <order> best:|    best = s|elif <test> and t <order> best:|    best = t;
    if s <order> best:|    where = i|if <test>:|    best = <pick>(best, s);
    where = (i if s <order> best else where) if <test> else where|best = <pick>(best, s);
    if s <order> best:|    best, total = s, t|<block>;
    if s <order> best and <test>:|    best, where, count = s, i, j;
    if not best <order> s:|    best, where = s, i;
    if s <order> best:|    best, count = s, 1|elif s == best:|    count += 1;
    for j in range(<inner>):|    if m[i, j] <order> old:|        best = m[i, j];
    for j in range(<inner>):|    if m[i, j] <order> best:|        best, where = m[i, j], i + j""",
    before="best = <start>",
    first="old, t = best, a[i]",
)
SMALL_ARRAYS = Family(
    """own = -own + 0.25; own += <x>; own[j % len(own)] = <x>; own = own[::-1] - b[i];
    s += own[0] - own[-1]; s += own.sum(); own[0], own[-1] = own[-1], s % 2""",
    f"""{PATHS}; for j in range(p[i] % 4):|<block>|    s += own[0];
    for j in range(<inner>):|<block>|    if <test>:|        break;
    for _ in range(6):|    for j in range(p[i] % 3):|        own = 1 - own|        s += own[0];
    for _ in range(50):|    for j in range(p[i] % 3):|        own = -own|        s += own[-1];
    fuel = 0|while fuel < p[i] % 4 and own[0] < 2:|    fuel += 1|<block>""",
    first="own = m[i, :<width>].copy()",
    last="out[i] = s; out[i] = s; total += s; grid[i, : len(own)] = own",
)
SCATTERS = Family(
    """<at>(grid[i], <few>, <long>); <at>(grid.ravel(), 5 * i + np.arange(2), <long>);
    <at>(m[i, ::-1], <few>, <long>); <at>(table, <few>, <long>); <at>(counts, <few>, 1);
    <at>(table[::2], [i % 4, k % 4], <long>); <at>(out, [i], <long>); np.maximum.at(counts, j, i);
    table[<bin>] += <long>; table[<bin>] -= <long>; table[<few>] += 0.25; grid[i, <few>] = <long>;
    total += np.rint(4 * np.sin(m.ravel()[5 * i + np.arange(3)])).sum()""",
    PATHS,
    before="""pass; pass; <at>(table, (p[:, None] + np.arange(5)) % 3, m);
    <at>(m[:, 1], p[:, None] * np.arange(40) % n // 2, 0.25);
    <at>(a, p[:, None] * np.arange(12) % n // 2, b[:n, None])""",
)
MIXED = Family(PLAIN, BLOCKS)

#: A signalling NaN as a float64 or as two float32s. Any arithmetic on it changes its bits.
GAP = 0x7FF00001_7F800001


class Trips(NamedTuple):
    body: str
    length: int
    seed: int
    smooth: bool

    #: The positions in `p` are distinct, then repeat, then may be out of range.
    calls = range(6)

    @property
    def source(self):
        return f"{SETTING}{self.body}    return {SMOOTH_RESULT if self.smooth else RESULTS}\n"

    def inputs(self, call):
        """Some programs meet a new length with each call."""
        rng, n = np.random.default_rng([self.seed, call]), self.length
        n += call * 5 * (self.seed % 5 == 0 and not self.smooth)
        numbers = NUMBERS[call if call < 3 else 0] * (-1) ** (self.seed // 2)
        floats = [
            rng.uniform(-2, 2, shape) if self.smooth else rng.choice(numbers, shape)
            for shape in (n, n + 2, (n, 5))
        ]
        if call == 2 and self.seed % 4 == 0:
            floats[1][rng.integers(n)] = np.nan
        positions = rng.permutation(n), rng.integers(0, n, n), rng.integers(-2, n + 1, n)
        return (*floats, positions[call % 3], rng.integers(0, 5)), {}


def generate(random, scale=1):
    # Most programs have no index at all that ties trips together, or only one or two.
    family = random.choice([MIXED, MIXED, MIXED, BESTS, BESTS, SMALL_ARRAYS, SCATTERS])
    tangled = random.choice([0, 0, 0.05, 0.15]) * (family is MIXED)
    order = random.choice(["<", "<", "<=", ">", ">", ">="])

    def one_of(text):
        return fill_holes(random.choice(options(text)), part)

    def part(kind):
        if kind in ("i", "any"):
            return one_of(SHARED if kind == "any" or random.random() < tangled else OWN)
        if kind == "worst":
            return "np.inf" if "<" in order else "-np.inf"
        if kind in ("order", "pick"):
            chosen = order if random.random() < 0.9 else one_of("<; <=; >")
            return chosen if kind == "order" else "min" if "<" in chosen else "max"
        return one_of(PARTS[kind])

    def block(depth, count):
        lines = []
        for _ in range(count):
            if depth < 3 and random.random() < (0.4 if family is MIXED else 0.7 / depth):
                form = random.choice(options(EXITS if random.random() < tangled else family.blocks))
                for line in form.replace("fuel", f"fuel{depth}").split("|"):
                    is_block = line == "<block>"
                    inner = block(depth + 1, random.randint(1, 2)) if is_block else []
                    lines += inner or [fill_holes(line, part)]
            else:
                lines.append(one_of(SPOILING if random.random() < tangled else family.plain))
        return [f"    {x}" for x in lines]

    fresh = "s, t, j = b[i], 1.0, 0" if random.random() < 0.9 or family is not MIXED else "pass"
    trip = block(1, random.choice([1, 2, 3] if family is MIXED else [1, 1, 2]) * scale)
    if family is MIXED and random.random() < 0.25:
        trip.insert(random.choice([0, len(trip)]), f"    {one_of(NEAR_MISSES)}")
    first, last = (f"    {one_of(x)}" for x in (family.first, family.last))
    lines = [f"for i in {one_of(HEADS)}:", f"    {fresh}", first, *trip, last]
    if random.random() < 0.15:
        lines = ["for step in range(k + 1):", *(f"    {x}" for x in lines)]
    body = "".join(f"    {x}\n" for x in (one_of(family.before), *lines) if x.strip() != "pass")
    length = random.choice(LENGTHS if family is MIXED else LENGTHS[-3:])
    return Trips(body, length, random.randint(0, 999), random.random() < 0.15)


def _outcome(function, case, call):
    """The results and the arguments afterwards, or the exception. Some arguments have gaps."""
    (*floats, p, k), _ = case.inputs(call)
    dtype, step = np.float32 if case.seed % 7 == 0 else np.float64, 1 + (case.seed % 3 == 0)
    floats.append(-np.zeros(7))
    bases = [np.full(x.size * step, GAP).view(dtype)[: x.size * step] for x in floats]
    views = [x[::step].reshape(y.shape) for x, y in zip(bases, floats)]
    for view, x in zip(views, floats):
        view[...] = x
    try:
        results = function(*views[:3], p, k, views[3])
    except rlx.Error:
        raise
    except Exception as error:
        return error
    return *results, *views, *(x[1::2].tobytes() for x in bases if step > 1)


@sizes.small_bounds()
def compare(case, module, device):
    """As for any program, but zeros must have the same sign, and errors come from the same trip."""
    if case.smooth:
        return judge.compare_gradients(case, module, device)
    compiled = rlx.jit(module["f"], device=device)
    for call in case.calls:
        want, got = (_outcome(f, case, call) for f in (module["f"], compiled))
        if isinstance(want, Exception) or isinstance(got, Exception):
            stories = [(type(x), str(x).split(" for ")[0]) for x in (got, want)]
            assert stories[0] == stories[1], f"expected {want!r:.200}, got {got!r:.200}"
            continue
        assert_same(got, want)
        for i, (x, y) in enumerate(zip(got, want)):
            if np.asarray(y).dtype.kind == "f":
                assert not np.any((x == y) & (np.signbit(x) != np.signbit(y))), f"zeros of [{i}]"
    return "raised" if isinstance(want, Exception) else "agreed"
