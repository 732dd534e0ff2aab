"""Random programs on a caller's nested containers, whose contents differ at each call."""

import re
import types

import numpy as np
from fuzz import programs

#: W is one of the inner lists, L any list of numbers, O an object, and Y an index of a list.
#: The others are as in `programs`.
EXPRESSIONS = programs.EXPRESSIONS | {
    "W": (
        "rows[0]; rows[j]; row; row; grid[i]; near[1]; ROWS[-1]",
        """(<W> if <B> else <W>); max(rows, key=len); near.get(<I>, row); rows[::-1][0]; rows[<Y>];
        grid[<Y>]; near[<X>]; ROWS[<Y>]""",
    ),
    "L": (
        "row; rows[j]; grid[0]; xs",
        """<W>; <W>[:]; <W>[1:]; list(<W>); sorted(<W>); <W> + [s]; [e + 1 for e in <L>];
        [len(e) + s for e in rows]; [e for r in rows for e in r]; [e for _, e in ps];
        list(table.values()); [e.s for e in nodes]; [sum(e) for e in zip(*grid)];
        [e.sum() for e in vs]; list(reversed(<W>)); copy.deepcopy(grid)[0]""",
    ),
    "O": ("nodes[0]; nodes[j]; node", "(<O> if <B> else <O>); min(nodes, key=lambda e: e.s)"),
    "V": (
        "vs[0]; vs[j]; c; node.v",
        "<V> + <S>; np.stack(vs).sum(0); (<V> if <B> else <V>); sum(vs); np.array(vs)[-1]",
    ),
    "S": (
        "s; t; a[0]; nodes[j].s; ps[i][1]",
        """<L>[<Y>]; <L>[0]; sum(<L>, s); max(<L>, default=s); <O>.s; <V>[0]; table.get(<I>, s);
        table[<X>]; np.array(grid).sum(); (<S> if <B> else <S>); np.array(<L> + [s]).max()""",
    ),
    "I": ("i; j; k; 0; 1", "len(<L>); len(rows); len(table); <I> + 1; ps[<Y>][0]; int(<S>) % 4"),
    "X": ("0; i % n; j % n", "<I> % n"),
    "Y": ("0; -1; 1; i; j", "<I> % n"),
    "B": (
        "a[0] > 0; b[-1] > 0; s > t; k > 1",
        """<S> > <S>; <S> in <L>; <W> is <W>; <O> is <O>; <V> is <V>; <L> == <L>; <I> in table;
        <I> in seen; <L>; not <B>""",
    ),
}
STATEMENTS = """s = <S>; s += <S>; t = <S>; t += <S>; s -= <S>; i = int(<I>); j += 1; row = <W>;
    row = <W>; xs = <L>; xs.append(<S>); node = <O>; c = <V>; c = c + <V>; <W>[<Y>] = <S>;
    <W>[0] += <S>; row[-1] = <I>; <W>[0], <W>[-1] = t, s; grid[<Y>][<Y>] = <S>; table[<I>] = <S>;
    table.pop(<I>, 0); seen.add(<I>); ps.append((i, s)); vs.append(<V> * 2); vs.append(c);
    out.append(<L>); out.append(<W>[:]); s += len(<W>); t -= sum(<W>); s += <V>.sum()"""
#: What cannot be done to packed containers. It has them copied plainly, and so comes seldom.
RARE_STATEMENTS = """<W>.append(<S>); <W>.sort(); <W>.reverse(); <W>[:] = <L>; rows.append(<L>);
    rows.pop(); rows[<Y>] = <W>; <O>.s = <S>; c += 1; <V>[0] = <S>; near[<I>] = <L>"""
RESULTS = "a s t i xs s t row c node out".split()

SETTING = """import copy
import numpy as np

def f(a, b, m, p, k, rows, grid, near, ps, vs, nodes, table, seen):
    n, i, j, s, t, xs, out = len(a), 0, 1, a[0], b.sum(), [], []
    row, c, node = ROW, np.ones(2), NODE
"""


class Case(programs.Case):
    @property
    def source(self):
        """Only what the body names is read."""
        row, node = (re.search(rf"\b{x}\b", self.body) for x in ("row", "node"))
        setting = SETTING.replace("ROW,", "rows[0]," if row else "0,")
        return setting.replace("NODE", "nodes[0]" if node else "0") + self.body

    def inputs(self, call):
        (*arrays, p, k), _ = super().inputs(call)
        rng, keys = np.random.default_rng([self.seed, call]), range(self.size)

        def numbers(count):
            return (rng.integers(-4, 5, count) / 2).tolist()

        def uneven():
            return [numbers(rng.integers(1, 7)) for _ in keys]

        nests = (
            *(uneven(), [numbers(self.size + 3) for _ in keys], dict(enumerate(uneven()))),
            list(enumerate(numbers(self.size))),
            [np.array(numbers(2)) for _ in keys],
            [types.SimpleNamespace(s=x, v=np.array(numbers(2))) for x in numbers(self.size)],
            *(dict(enumerate(numbers(self.size))), set(p.tolist())),
        )
        finite = (np.nan_to_num(x, posinf=0, neginf=0) for x in arrays)
        return (*finite, p, k, *nests), {"ROWS": uneven()}


class _Writer(programs.Writer):
    expressions, failing = EXPRESSIONS, "raise <error>(); return RESULT"
    headers = (
        *("<i> in <range>", "row in rows", "row in grid", "i, row in near.items()", "c in vs[:9]"),
        *("t in <L>[:5]", "t in <W>", "j, t in ps[:9]", "node in nodes"),
    )


def generate(random, scale=1):
    statements = STATEMENTS + f"; {RARE_STATEMENTS}" * (random.random() < 0.3)
    body, results = _Writer(random, random.randint(2, 6) * scale, statements).body(RESULTS)
    body = body.replace("RESULT", ", ".join(results) + ",")
    return Case(body, 5, ("float64",) * 3, random.randint(0, 999), False)
