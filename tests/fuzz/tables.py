"""Random programs on dicts and sets with computed keys, and on long lists and lists of lists."""

from fuzz import containers, programs

EXPRESSIONS = {
    "S": (
        "s; t; 0.5; 1; a[0]; b[-1]",
        """<S> + <S>; a[<I> % n]; d.get(<K>, <S>); d[<K>]; sum(d.values()); long[<I>]; <I>;
        grid[<X>][<X>]; sum(<L>); row[<X>]; c[<K>]; d.pop(<K>, 2.5); max(<L>, default=0.5);
        named.get(<N>, 1.5); d.setdefault(<K>, <S>); <L>[-1]; <D>.get(<K>, <S>); <D>[<K>]""",
    ),
    "I": (
        "i; j; k; 0; 1; p[0]; p[-1]",
        """<I> + <I>; <I> % 3; len(d); len(u); len(<L>); int(<S>); len(named); len(<U>); c[<K>];
        p[<I> % n]""",
    ),
    "X": ("0; -1; i; k; p[0]", "<I> % 8; <I>"),
    "K": ("0; 1; i; k; p[0]; p[-1]; a[0]", "<I>; <I> % 3; <S>"),
    "N": ("'x'; 'y'; 'z'", ""),
    "L": ("row; bins[p[0]]; bins[0]; lists[k]", "grid[<X>]; bins[<I> % 3]; lists[<K>]"),
    "D": ("rows[k]; rows[p[0]]", "rows[<K>]"),
    "U": ("near[k]; near[p[0]]", "near[<K>]"),
    "B": (
        "a[0] > 0; b[-1] > 0; k > 1; s > t",
        """<K> in d; <K> not in u; (<I>, <I>) in pairs; <N> in named; <L>; d; <S> > <S>; <S> in <L>;
        <K> in <U>; <K> in <D>; <D>; <K> in rows""",
    ),
    "range": ("range(n); range(2); range(6); range(k)", "range(<I> % 7)"),
    "error": ("ValueError; KeyError", ""),
    "caught": ("KeyError; IndexError; Exception", ""),
    "i": ("i; j", ""),
}
STATEMENTS = """d[<K>] = <S>; d[<K>] = <S>; d[<K>] += 1; del d[<K>]; u.add(<K>); u.discard(<K>);
    u.remove(<K>); pairs[<I>, <I>] = <S>; c[<K>] += 1; s = <S>; t += <S>; <i> = <I>; d = d.copy();
    long[<I>] = <S>; long[<I>] += 1; grid[<X>][<X>] = <S>; grid[<X>][<X>] += 1; row = <L>;
    row[<X>] = <S>; <L>.append(<S>); <L>.append(<S>); t = <L>.pop(); t = <L>.pop(0); <L>.reverse();
    grid[<X>] = [<S>] * 8; grid[0], grid[<X>] = grid[<X>], grid[0]; grid.append([s] * 8);
    named[<N>] = <S>; named.pop(<N>, None); u = {e + 1 for e in u}; u |= {<K>}; d.clear();
    lists[<K>] = [<S>]; lists[<K>] += [s]; d.update({<K>: <S>}); long.append(<S>); <L>.sort();
    d = {key: e * 2 for key, e in d.items() if e > 0}; long = [e + 1 for e in long];
    <D>[<K>] = <S>; <D>[<K>] = <S>; <D>.pop(<K>, None); <D>.clear(); rows[<K>] = {**<D>, <K>: <S>};
    rows[<K>] = <D>; rows.pop(<K>, None); <U>.add(<K>); <U>.add(<K>); <U>.discard(<K>);
    near[<K>] |= <U>; near[<K>] = <U> - u; long = [*long, <S>]; grid[<X>] = <L>; lists[<K>] = <L>;
    grid.append(<L>); row = grid.pop(<X>); <L>.extend(<L>); row, long = long, row; grid.reverse();
    (row if <B> else <L>).append(<S>); grid.sort(key=sum); t = <L> is <L>; row = <L>[:];
    (d if <B> else c)[<K>] = 1; (u if <B> else <U>).add(<K>)"""
RESULTS = "s t i d u c pairs named long grid row bins lists rows near".split()

SETTING = """import collections
import numpy as np

def f(a, b, m, p, k):
    n, i, j, s, t = len(a), 0, 1, a[0], b.sum()
    d, u, c, pairs, named = {0: 0.5}, set(), collections.Counter(), {}, {'x': 1.0}
    long, grid, row = [0] * 40, [[0.0] * 8 for _ in range(8)], [0.5] * 8
    bins, lists = [[] for _ in range(40)], collections.defaultdict(list)
    rows, near = collections.defaultdict(dict), collections.defaultdict(set)
"""


class Case(containers.Case):
    setting = SETTING


class _Writer(programs.Writer):
    expressions, failing = EXPRESSIONS, "raise <error>(); return RESULT"
    headers = ("<i> in <range>",) * 4 + ("s in a", "t in <L>[:4]", "s, t in list(d.items())")
    headers += ("j, t in zip(range(3), <L>)",)


def generate(random, scale=1):
    body, results = _Writer(random, random.randint(3, 8) * scale, STATEMENTS).body(
        RESULTS + ["a"] * 2
    )
    body = body.replace("RESULT", ", ".join(results))
    return Case(body, random.choice([3, 5, 6]), ("float64",) * 3, random.randint(0, 999), False)
