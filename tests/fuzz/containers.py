"""Random programs in which the data decides what lists, deques, heaps and objects hold."""

import numpy as np
from fuzz import programs

#: L is a list of numbers, P one of pairs, J an int, and Y an index of a list.
#: The others are as in `programs`.
EXPRESSIONS = programs.EXPRESSIONS | {
    "L": (
        "xs; ys; xs; ys; zs; node.items; table['xs']",
        """<L>[:]; <L>[1:]; <L>[::-1]; <L>[:<I>]; <L>[<I>:]; <L>[:3] + <L>; [<S>] + <L>;
        <L> + [<S>];
        list(<L>); sorted(<L>); sorted(<L>, key=abs, reverse=True); [e + 1 for e in <L>]; list(q);
        [e for e in <L> if e > <S>]; list(<V>); list(<V>[:<I>]); (<L> if <B> else <L>); <L>.copy();
        [e - d for e, d in zip(<L>, <L>)]; [e for e, _ in <P>]; list(above(<L>, <S>)); [<S>, <S>];
        list(reversed(<L>)); list(map(abs, <L>)); list(filter(lambda e: e > 0, <L>)); [*<L>, <S>];
        heapq.nsmallest(2, <L>); list(itertools.accumulate(<L>)); [e[0] for e in vs]; <L>[-2:];
        list(itertools.takewhile(lambda e: e > -1, <L>)); [<S>] * 3;
        list(itertools.chain(<L>, q))""",
    ),
    "P": (
        "ps; ps; heap",
        """sorted(<P>); <P>[1:]; list(zip(<L>, range(9))); [(e, u) for u, e in enumerate(<L>)];
        [(e, u) for e, u in <P> if e > 0]; sorted(<P>, key=lambda e: -e[1]); <P> + [(<S>, <J>)]""",
    ),
    "V": ("a; b; c; m[0]", "<V> + <S>; m[<X>]; <V>[::-1]; <V> - <V>; (vs[<Y>] if vs else c)"),
    "S": (
        "s; t; a[0]; b[-1]; a[i % n]; b[j % n]; node.s",
        """<V>[<X>]; <S> + <S>; <S> - 1; -<S>; sum(<L>, s); max(<L>, default=s); min(<L> + [t]);
        (<L>[<Y>] if len(<L>) > 2 else s); (xs[-1] if xs else t); (q[0] if q else s); <L>[<Y>];
        (heap[0][0] if heap else t); np.sum(<L> + [s]); next((e for e in <L> if e > <S>), s);
        (<S> if <B> else <S>); sum(q, t); max(above(<L>, <S>), default=t); min(<P> + [(s, 0)])[0];
        table.get(<I>, s); getattr(node, 'late', s); np.array(<L> + [s]).max();
        max(q, default=s)""",
    ),
    "I": (
        "i; j; k; 0; 1; 2; -1",
        """len(<L>); len(q); len(<P>); len(vs); <I> + 1; <I> % 3; int(<S>); <L>.count(<S>);
        bisect.bisect(sorted(<L>), <S>); (<L> + [s]).index(s); sum(e > 0 for e in <L>);
        kind(<I>)""",
    ),
    "J": ("i; j; 1", "int(<I>)"),
    "X": ("0; -1; i % n; j % n", "<I> % n"),
    "Y": ("0; -1; 0; -1; 1; -2; i; j", "<I>"),
    "B": (
        "a[0] > 0; b[-1] > 0; a[i % n] < 1; b[j % n] > 0; k > 1; s > t; xs; q; ys",
        """<S> > <S>; <I> < <I>; <B> and <B>; <B> or <B>; not <B>; <S> in <L>; <L> == <L>; <L>;
        any(e > <S> for e in <L>); all(<L>); <L> == []; <S> in q; (u := <S>) > 0 and u < 2;
        hasattr(node, 'late'); (<S>, <J>) in <P>; <L> < <L>; xs is ys""",
    ),
    "l": ("xs; ys; xs; ys; zs; node.items; table['xs']", ""),
    "s": ("s; t; s; t; node.s", ""),
}
STATEMENTS = """<l>.append(<S>); <l>.append(<S>); <l>.append(<S>); <l>.extend(<L>[:3]); <l> = <L>;
    <l> += [<S>]; <l>.insert(<Y>, <S>); s = <l>.pop(); <l>.sort(); <l>.reverse(); <l>.clear();
    t = xs.pop() if xs else s; s = ys.pop(0) if ys else t; t = <l>.pop(<Y>); <l>[<Y>] = <S>;
    <l>[<Y>] += 1; del <l>[<Y>]; <l>[:] = <L>; <l>[1:3] = <L>[:2]; del <l>[:<I>]; xs, ys = ys, xs;
    <l>.remove(<S>); zs[0], zs[<Y>] = zs[<Y>], zs[0]; <l>.sort(key=abs); bisect.insort(<l>, <S>);
    s, *xs = <L> + [t]; s, t = <L>[:2]; q.append(<S>); q.append(<S>); q.appendleft(<S>); q.clear();
    s = q.popleft() if q else t; t = q.pop() if q else s; q.extend(<L>[:2]); q.rotate(<Y>);
    q[<Y>] = <S>; q = collections.deque(<L>); q.reverse(); recent.append(<S>); s = sum(recent, t);
    heapq.heappush(heap, (<S>, <J>)); heapq.heappush(heap, (<S>, <J>)); heapq.heapify(<l>);
    s, i = heapq.heappop(heap) if heap else (t, j); t = heapq.heappushpop(<l>, <S>); ps = <P>;
    ps.append((<S>, <J>)); ps.sort(); t, j = ps.pop() if ps else (s, i); vs.append(<V>);
    vs.append(c); c = vs.pop() if vs else c; c += 1; c = <V>; c[<X>] = <S>; vs[<Y>][0] += 1;
    vs = vs[-2:]; vs.reverse(); <s> = <S>; <s> += <S>; i = <J>; j += 1; node.late = <S>;
    node = Node(<S>, <L>); node = dataclasses.replace(node, s=<S>); table[<I> % 2] += <S>;
    recent.append(<S>); recent.extend(<L>[:3]); t = recent.pop() if recent else s;
    recent.appendleft(<S>); recent += [s]; t = recent[<Y>]; xs = list(recent); node.push(<S>);
    table = {**table, 'xs': <L>}; xs = xs[-2:]; ys = [s]; node = Node(s, xs[:]); zs = zs + [t]"""
#: What takes their place in a program that changes containers which the path has chosen.
CHOSEN = {
    "L": "<L>[:]; <L>[-2:]; [<S>]; []; [<S>, <S>]; <L> + [<S>]; (<L> if <B> else <L>)",
    "S": "<S> + 1; table.get('u', s); getattr(node, 'late', t); sum(<L>, s)",
    "B": "not <B>; <S> > 0; 'u' in table; len(<L>) > 1",
    "I": "",
}
CHOSEN_STATEMENTS = """xs = <L>; xs = <L>; xs = [<S>]; ys = <L>; xs.append(<S>); xs.append(<S>);
    ys.append(<S>); xs += [s]; s = xs.pop() if xs else t; xs.clear(); xs, ys = ys, xs;
    xs[:1] = <L>[:2];
    node = Node(<S>, <L>); node = Node(s, []); node.late = <S>; node.items.append(<S>); s += <S>;
    node.items = <L>; table = dict(xs=<L>); table = dict(u=<S>, xs=[]); table['u'] = <S>;
    table.pop('u', 0); table['xs'].append(<S>); table.setdefault('v', s); ps = [(s, 1)] * 2;
    ps.append((s, 2)); q = collections.deque(<L>); q.append(s); vs = [c]; vs.append(c); c = c + 1"""
#: And in one that is about which arrays a list shares with variables, and with other containers.
SHARED = {
    "V": "<V> + 1; vs[<Y>]; vs[<Y>]; vs[0]; vs[-1]; (<V> if <B> else <V>); ws[<Y>]; <V>[::-1]",
    "S": "<V>[<X>]",
    "B": "<V>[<X>] > 0; len(vs) > 7",
    "I": "<I> + 1",
    "X": "",
    "L": "",
    "P": "",
}
SHARED_START = """    a, b, m, tick = a * 1, b * 1, m * 1, 0
    vs, ws = [c * e for e in (*a, 1, 2, 3) if e != 0], [c + e for e in (*b, 1, 2) if e != 0]
    d, pairs, by = vs[0], [(a[0], 0, b * 2)], {k: a * 3}
"""
_MOVES = """vs.append(<V>); vs.append(<V> * 2); vs.pop(); vs.pop(0); c = vs.pop(); c = <V>; d = <V>;
    c = vs[<Y>]; vs[<Y>] = <V>; vs[<Y>] = <V> * 2; vs.reverse(); vs.insert(<Y>, <V>); c, d = d, c;
    ws.append(vs.pop()); ws.append(<V>); vs, ws = ws, vs; ws = vs[1:]; del vs[<Y>]; ws = list(vs);
    vs[0], vs[-1] = vs[-1], vs[0]; heapq.heappush(pairs, (<S>, (tick := tick + 1), <V>));
    t, i, d = heapq.heappop(pairs); d = by.get(int(<S>), d); c = by.pop(int(<S>), c);
    by[int(<S>)] = <V>"""
_WRITES = "c += 1; d += 1; d[<X>] = 9; vs[<Y>][<X>] += 1; vs[0][0] = 9; ws[<Y>][0] = 9; by[k] += 1"
#: And in one whose variables drop their containers on some paths, which other names may still see.
DROPPED = {"S": "<S> + 1; st['u']; cs[0]", "B": "<S> > 0; <S> < st['u']", "I": "", "L": "", "V": ""}
DROPPED_START = """    st, cs, keys, vs = {'u': s, 'in': [s, t]}, [s, t], {i}, [c * 1]
    other, view, stream, box = None, (), iter(b), Node(s, [t, s])
"""
DROPPED_STATEMENTS = """st = {'u': <S>, 'in': [t, s]}; st = {**st, 'u': <S>}; st['u'] += <S>;
    st['in'][0] += 1; st['u'] -= 1; cs = [<S>, t]; cs = cs[::-1]; cs[0] += <S>; cs[1] = <S>;
    cs = st['in']; st['in'] = cs; keys = set(); keys.add(int(<S>)); i += len(keys); other = cs;
    other = st; other = [cs]; view = st.values(); j += len(view); s += other is cs; box.items = cs;
    box.items = [<S>, s]; box.items[0] += 1; q = collections.deque(); q.append(<S>); i += len(q);
    vs = []; vs = vs[1:]; vs.append(c * <S>); vs.reverse(); other = vs; t += len(other or ());
    cs = [<S>, 1] if <B> else cs; st = {'u': t, 'in': cs} if <B> else st; ps.append(tuple(cs));
    st['in'] = [s]; len(st['in']) < 5 and st['in'].append(<S>); st['in'] = st['in'][-2:];
    xs = [s]; xs.append(<S>);
    ys = xs; xs = xs[-2:]; t += sum(ys); stream = iter(xs); s += next(stream, 1);
    t += sum(stream); xs = xs[1:] if <B> else xs; (cs if <B> else [s, t])[0] += 1"""
RESULTS = "a c s t i j xs ys zs q recent heap ps vs node table".split()

SETTING = """import bisect, collections, dataclasses, heapq, itertools
import numpy as np

@dataclasses.dataclass
class Node:
    s: float
    items: list

    def push(self, x):
        if x > self.s:
            self.items.append(x)

def above(items, floor):
    for e in items:
        if e > floor:
            yield e

def kind(i):
    match i:
        case 0 | 1:
            return 2
        case u if u < 0:
            return 0
    return 1

def f(a, b, m, p, k):
    n, i, j, s, t, c = len(a), 0, 1, a[0], b.sum(), a + b
    xs, ys, zs, ps, heap, vs = [], [s], list(b), [(t, 0)], [], []
    q, recent = collections.deque([t]), collections.deque(maxlen=2)
    node, table = Node(s, [t, s]), {0: s, 1: t, 'xs': []}
"""


class Case(programs.Case):
    setting = SETTING

    def inputs(self, call):
        """Without NaN, which Python's containers compare by identity."""
        (*arrays, p, k), state = super().inputs(call)
        return (*(np.nan_to_num(x, posinf=0, neginf=0) for x in arrays), p, k), state


class _Writer(programs.Writer):
    expressions, failing = EXPRESSIONS, "raise <error>(); t = node.late; return RESULT"
    headers = ("<i> in <range>",) * 5 + (
        "s in <V>",
        "t in <L>[:5]",
        "i, s in enumerate(<L>[:4])",
        "t, j in list(<P>)",
        "s in above(<L>[:5], <S>)",
    )


def _sharing(random, length):
    """Arrays are moved, one is written, and one that may have seen the write is returned."""
    writer = _Writer(random, length, _MOVES, SHARED)
    moves = "".join(f"{line}\n" for line in writer.block(0, False))
    write = writer.fill(random.choice(programs.options(_WRITES)))
    result = random.choice(["c", "d", "d", "vs", "ws", "pairs", "by"])
    return f"{SHARED_START}{moves}    {write}\n    return RESULT\n", [result]


def generate(random, scale=1):
    roll, length = random.random(), random.randint(3, 9) * scale
    if roll > 0.8:
        body, results = _sharing(random, length // 2 + 1)
    elif roll > 0.65:
        writer = _Writer(random, length + 2, DROPPED_STATEMENTS, DROPPED)
        writer.headers = ("<i> in <range>", "s in a", "s in a", "t in cs", "key in st")
        body, results = writer.body("a s t i j st cs keys vs q other box xs ys".split())
        body = DROPPED_START + body
    else:
        grammar = (CHOSEN_STATEMENTS, CHOSEN) if roll < 0.25 else (STATEMENTS, {})
        body, results = _Writer(random, length, *grammar).body(RESULTS)
    body = body.replace("RESULT", ", ".join(results))
    dtypes = (random.choice(["float64"] * 3 + ["int64"]),) * 3
    return Case(body, random.choice([1, 3, 5, 6]), dtypes, random.randint(0, 999), False)
