"""Random calls of every covered function, with arguments drawn by the names of its parameters.

A call is drawn again until NumPy accepts it. Some then get one other argument, which may be wrong.
"""

import functools
import inspect
import math
import re
import warnings
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import oracle
from fuzz import parameters
from fuzz.programs import fill_holes, options

from rlx.trace import scipy  # noqa: F401 (registers its families)
from rlx.trace.arrays import tracer
from rlx.trace.core import coverage
from rlx.trace.numpy import load_families, registry, ufuncs
from rlx.trace.python import numpy_callbacks  # noqa: F401 (registers some functions)

DTYPES = "? i1 u1 i2 u2 i4 u4 i8 i8 i8 u8 f2 f4 f4 f8 f8 f8 f8 c8 c16".split()
SIDES = [0, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5]
ATTEMPTS = 40
IMPORTS = """import ml_dtypes, numpy as np, scipy, scipy.sparse.linalg
from numpy import inf, nan
"""
#: What is done with the result, to show whether it is a view, how it lies, and what pads it.
PROBES = """r = r, r is a; r = r, r.flags.writeable; r = r, r.flags.c_contiguous; r[...] = 1;
    r = r, r.ravel('K'); r = r, np.count_nonzero(r == r); r = r, type(r).__name__; r = r[::-1];
    r.reshape(-1)[:1] = 1; r = r, r + np.float32(1)"""
SIGNS = "r = r, np.signbit(r) & (r == 0)"


class Call(NamedTuple):
    """The body of a function, and the source of its arguments."""

    body: str
    arguments: dict[str, str]
    function: str

    smooth, calls = False, (0,)

    @property
    def source(self):
        return f"{IMPORTS}\ndef f({', '.join(self.arguments)}):\n{self.body}"

    def inputs(self, call):
        return tuple(eval(x, _namespace()) for x in self.arguments.values()), {}

    def assert_same(self, got, want):
        text = f"{self.body}{self.arguments}" * bool(re.search(parameters.MIXED, self.body))
        halves, singles = (re.search(x, text) for x in ("float16|int8|bool", "32|16|complex64"))
        least = oracle.TOLERANCE["float16" if halves else "float32" if singles else "float64"]
        count = 3 if re.search(parameters.COPIED, self.body) else 4
        with mock.patch.dict(
            oracle.TOLERANCE, {x: max(y, least) for x, y in oracle.TOLERANCE.items()}
        ):
            oracle.assert_same(got[:count], want[:count])


def is_misuse(got, want):
    """Whether NumPy trips over an argument's type, or both find some fault with the arguments."""
    complaints = (TypeError, ValueError, IndexError)
    return type(want) is AttributeError or all(isinstance(x, complaints) for x in (got, want))


@functools.cache
def _namespace():
    exec(IMPORTS, names := {})
    return names


@functools.cache
def functions():
    """How each covered function is spelled. Methods start with a dot."""
    load_families()
    for family in coverage.FAMILIES:
        coverage.load_family(family)
    names = {registry.name_of(x) for x in (*registry.FUNCTIONS, *ufuncs.UFUNCS)}
    names = {name.replace("numpy.", "np.") for name in names if re.fullmatch(r"\w+\.[\w.]+", name)}
    for module in ("np.emath", "np.lib.stride_tricks", "np.polynomial.polynomial"):
        inside = dir(eval(module, _namespace()))
        for name in [x for x in names if x.startswith(("np.lib.", "np.polynomial."))]:
            if (last := name.rpartition(".")[2]) in inside:
                names = names - {name} | {f"{module}.{last}"}
    names -= {x for x in names if re.search(parameters.IN_EXPRESSIONS, x)}
    methods = [f".{name}" for name in tracer.METHODS if hasattr(np.ndarray, name)]
    return sorted([*names, *methods, *options(parameters.EXPRESSIONS)])


@functools.cache
def _parameters(function):
    if "<" in function:
        return {}
    real = eval("np.ndarray" * function.startswith(".") + function, _namespace())
    return inspect.signature(np.float16 if real is ml_dtypes.bfloat16 else real).parameters


class _Writer:
    def __init__(self, random, function):
        self.random, self.function, self.arguments = random, function, {}
        self.name = function.rpartition(".")[2]
        least = 2 if re.search(parameters.SIZEABLE, function) else 0
        self.sides = random.choices([n for n in SIDES if n >= least], k=2)
        self.dtypes, rank = random.choices(DTYPES, k=2), random.choice([0, 1, 1, 1, 2, 2, 2, 3])
        self.shape = tuple(random.choices(self.sides, k=max(rank, least // 2)))
        self.axis = random.randint(-len(self.shape), max(len(self.shape) - 1, 0))
        self.special = random.random() < 0.35 and not re.search(parameters.FINITE, function)
        self.parts, self.result = {}, None
        #: How many of the arguments go by position, if they can.
        self.unnamed, share = random.choice([0, 1, 1, 2, 2, 9, 9]), random.choice([0.1, 0.3, 0.6])
        for name, x in _parameters(function).items():
            needed = x.default is x.empty and x.kind is not x.VAR_KEYWORD
            if name != "out" and (needed or random.random() < share):
                self.draw(name)

    def draw(self, name):
        forms = parameters.forms(self.function, name)
        self.parts[name] = fill_holes(self.random.choice(forms), self.part) if forms else ""

    def part(self, kind):
        random, shape = self.random, self.shape
        side, dtype = shape[self.axis] if shape else 1, random.choice(self.dtypes[:1] + self.dtypes)
        other = tuple(random.choices(self.sides, k=random.randint(0, 2)))
        partner = tuple(random.choice([n, n, 1]) for n in shape[random.randint(0, len(shape)) :])
        some = random.choice([shape, shape, shape, partner, partner, other])
        shapes = {"same": shape, "x": some, "scalar": (), "line": (side,), "array": shape}
        shapes["square"] = (*shape[:-2], side, side)
        match kind:
            case "same" | "x" | "scalar" | "line" | "array" | "square":
                text = self.spell(self.values(shapes[kind], dtype), kind == "array")
                if shapes[kind] == shape and random.random() < 0.07:
                    text = f"np.broadcast_to({self.part('x')}, {shape})"
                return text
            case "definite":
                x = self.values(shapes["square"], dtype)
                return self.spell((x @ x.conj().mT + 3 * np.eye(side)).astype(dtype))
            case "sorted":
                return self.spell(
                    np.sort(
                        np.nan_to_num(self.values((side,), dtype), posinf=np.inf, neginf=-np.inf)
                    )
                )
            case "mask" | "flags":
                return self.spell(self.values(some if kind == "mask" else (side,), "?"))
            case "index" | "counts" | "weights":
                size = (side,) if kind == "counts" or random.random() < 0.3 else some
                low, high = -side * (kind == "index" and random.random() < 0.5), max(side, 1)
                x = np.reshape([random.randrange(low, high) for _ in range(math.prod(size))], size)
                whole = random.choice(
                    ["i8", "i8", "i8", "i4", "i1", "u1", "u8"][: 7 - 2 * (low < 0)]
                )
                return self.spell((x + 1).astype(dtype) if kind == "weights" else x.astype(whole))
            case "int" | "count":
                n = np.array(random.randint(-3 * (kind == "int"), 4))
                bounded = f"np.clip({self.given(n)}, -3, 4)"
                return random.choice([f"{n}"] * 5 + [bounded] * 2 + [self.spell(n)])
            case "out":
                outs = []
                for x in self.outputs():
                    size = random.choice([x.shape] * 6 + [tuple(n + (n > 1) for n in x.shape)])
                    outs.append(self.values(size, random.choice([x.dtype, x.dtype, dtype])))
                return f"({', '.join(self.spell(x, True) for x in outs)})"
            case "axis":
                return str(self.axis)
            case "axes":
                return str(tuple(random.sample(range(len(shape)), random.randint(0, len(shape)))))
            case "shape":
                return str(random.choice([shape, shape[::-1], other, (*other, *shape)]))
            case "dtype":
                return f"np.{np.dtype(random.choice([dtype, *(x for x in DTYPES if x[0] != 'u')]))}"
        return fill_holes(random.choice(options(parameters.HOLES[kind])), self.part)

    def outputs(self):
        """The results that can go to `out`. For one without axes, NumPy may return a scalar."""
        results = self.result if type(self.result) is tuple else [self.result]
        return [x for x in results if np.ndim(x)]

    def values(self, shape, dtype):
        random, dtype = self.random, np.dtype(dtype)
        x = np.reshape([random.randint(-6, 6) for _ in range(math.prod(shape))], shape)
        if "u" in str(self.dtypes) and dtype.kind in "fc":
            x = abs(x)  # What a negative float is as an unsigned integer is left open.
        if dtype.kind == "c":
            x = np.array(x / 2, dtype)
            x.imag = np.nan_to_num(self.values(shape, x.real.dtype), nan=np.nan, posinf=1, neginf=0)
            return x
        x = np.array({"b": x > 0, "u": abs(x), "i": x, "f": x / 4}[dtype.kind], dtype)
        if self.special and x.size and dtype.kind != "b":
            odd = [np.nan, np.nan, np.inf, -np.inf, -0.0]
            odd = odd if dtype.kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
            for _ in range(random.randint(0, 2)):
                x.flat[random.randrange(x.size)] = random.choice(odd)
        return x

    def given(self, x, suffix=""):
        name = "abcdeghjklmnopqstuvwxyz"[len(self.arguments) % 23] + "_" * (
            len(self.arguments) // 23
        )
        self.arguments[name] = _literal(x) + suffix
        return name

    def spell(self, x, must_be_array=False):
        """Source that gives `x`, as an argument, a view, a ragged array, a constant or a list."""
        x, ways = np.asarray(x), ["plain", "plain", "known"]
        ways += (
            ["reversed", "strided", "transposed", "fortran", "sliced", "inner"] if x.ndim else []
        )
        if not must_be_array:
            ways += (
                ["plain", "masked", "list", "rows"] if x.ndim else ["scalar", "item", "list"] * 3
            )
        spare = self.values((2, *x.shape[1:]), x.dtype) if x.ndim else None
        match self.random.choice(ways):
            case "known":
                return _literal(x)
            case "list":
                return _text(x.tolist())
            case "rows":
                return f"[*{self.given(x)}]"
            case "scalar":
                return self.given(x, "[()]")
            case "item":
                return f"{self.given(x)}.item()"
            case "reversed":
                return f"{self.given(x[::-1])}[::-1]"
            case "strided":
                return f"{self.given(x.repeat(2, -1))}[..., ::2]"
            case "transposed":
                return f"{self.given(x.T)}.T"
            case "fortran":
                return self.given(x, ".copy('F')")
            case "sliced":
                return f"{self.given(np.concatenate([x, spare]))}[:{self.given(len(x), '[()]')}]"
            case "inner":
                start, columns = self.given(1, "[()]"), np.concatenate([x, x, x], -1)
                columns = np.roll(columns, 1, -1)
                return f"{self.given(columns)}[..., {start}:{self.given(1 + x.shape[-1], '[()]')}]"
            case "masked":
                rows = np.concatenate([spare, x])
                return f"{self.given(rows)}[{self.given(np.arange(len(rows)) > 1)}]"
        return self.given(x)

    def call(self, probe=""):
        if "out" not in self.parts and "subok" in _parameters(self.function):
            self.parts.pop("where", None)  # A ufunc would leave memory unwritten.
        if "<" in self.function:
            text = self.parts.setdefault("", fill_holes(self.function, self.part))
        else:
            given = []
            for i, (name, x) in enumerate(_parameters(self.function).items()):
                named = x.kind is x.POSITIONAL_OR_KEYWORD and not len(given) == i < self.unnamed
                if self.parts.get(name):
                    given.append(
                        f"{name}=" * (named or x.kind is x.KEYWORD_ONLY) + self.parts[name]
                    )
            owner = f"({given.pop(0)})" if self.function.startswith(".") else ""
            text = f"{owner}{self.function}({', '.join(given)})"
        line = text if re.search(r" \S*= ", text) else f"r = {text}"
        lines = ["r = None", line, parameters.settled(self.function, text), probe, "return r"]
        body = "".join(f"    {x}\n" for x in lines if x)
        used = {x: y for x, y in self.arguments.items() if re.search(rf"(?<![\w.']){x}\b", body)}
        return Call(body, used, self.function)

    def is_safe(self, case):
        """NumPy hangs if it has to wrap an index into an empty axis."""
        hangs = "'wrap'" in case.body and 0 in self.sides
        return _compiles(case) and not hangs and not re.search(parameters.KNOWN, case.body)

    def is_accepted(self, probe=""):
        if not self.is_safe(case := self.call(probe)):
            return False
        try:
            exec(case.source.removeprefix(IMPORTS), names := dict(_namespace()))
            self.result = names["f"](*case.inputs(0)[0])
        except Exception:
            return False
        return True


def _compiles(case):
    try:
        return compile(case.source, "", "exec")
    except SyntaxError:
        return False


def _text(values):
    return re.sub(r"(nan|inf)j", r"\1*1j", repr(values))


def _literal(x):
    x = np.asarray(x)
    if x.dtype.kind == "c":
        pairs = np.stack([x.real, x.imag], -1)
        return f"{_literal(pairs)}.view('{x.dtype}')[..., 0].copy()"
    return f"np.array({x.tolist()}, '{x.dtype}')" if x.size else f"np.zeros({x.shape}, '{x.dtype}')"


def generate(random, function=None):
    function = function or random.choice(functions())
    with warnings.catch_warnings(action="ignore"):
        for _ in range(ATTEMPTS):
            if (writer := _Writer(random, function)).is_accepted():
                break
        else:
            return generate(random)
        names = list(_parameters(function))
        if names and random.random() < 0.25:
            writer.draw(random.choice([x for x in names if x != "out"]))
        if "out" in names and random.random() < 0.3 and writer.is_accepted() and writer.outputs():
            writer.draw("out")
            if "where" in names and random.random() < 0.4:
                writer.draw("where")
        probes = options(PROBES) + [SIGNS] * 4 * (not re.search(parameters.ANY_ZERO, function))
        probe = random.choice(probes) if random.random() < 0.5 else ""
        case = writer.call(probe if writer.is_accepted(probe) else "")
    return case if writer.is_safe(case) else generate(random, function)
