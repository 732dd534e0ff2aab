"""The rewriter leaves untraced Python alone: the standard library, traced as a user's code."""

import importlib
from pathlib import Path

import pytest
from fuzz.judge import load

import rlx

TEXT = "The quick brown fox -- it jumps over the lazy dog.\n\tThen it sleeps, 'well' and long."

#: For each module, expressions over its names.
USES = {
    "textwrap": [
        "wrap(TEXT, 17)",
        "fill(TEXT, 11, max_lines=3, initial_indent='> ')",
        "shorten(TEXT, 30)",
        "dedent('  a\\n   b\\n  c')",
        "indent(TEXT, '# ')",
        "wrap(TEXT, 0)",
    ],
    "difflib": [
        "SequenceMatcher(None, TEXT[:30], TEXT[9:40]).get_opcodes()",
        "list(unified_diff(TEXT.split(), TEXT.split()[::2]))",
        "list(ndiff(['one two', 'three'], ['one too', 'tree']))",
        "get_close_matches('appel', ['ape', 'apple', 'peach'])",
    ],
    "shlex": ["split(TEXT)", "join(TEXT.split())", "split('\"open')"],
    "colorsys": ["rgb_to_hls(0.2, 0.4, 0.9)", "hsv_to_rgb(0.7, 0.4, 0.9)"],
    "fnmatch": ["translate('a*[!b-d]?.p[y')", "filter(TEXT.split(), '*o*')"],
    "posixpath": ["normpath('/a/./b/../../..//c')", "commonpath(['/a/b/c', '/a/b/d'])"],
    "graphlib": [
        "list(TopologicalSorter({1: [2, 3], 2: [3], 4: [1]}).static_order())",
        "TopologicalSorter({1: [2], 2: [1]}).prepare()",
    ],
    "heapq": ["list(merge([1, 4, 9], [2, 3, 10], key=abs))", "nsmallest(3, TEXT.split(), key=len)"],
    "statistics": [
        "median_grouped([1, 2, 2, 3, 4, 4, 4, 5])",
        "variance([1.5, 2.5, 2.5, 2.75, 3.25, 4.75])",
        "quantiles(range(30), n=5)",
        "multimode(TEXT)",
        "NormalDist(1, 2).inv_cdf(0.3)",
        "mean([])",
    ],
    "fractions": [
        "str(sum(Fraction(1, n) for n in range(1, 30)))",
        "Fraction('3.14159').limit_denominator(100).as_integer_ratio()",
    ],
    "calendar": ["TextCalendar().formatmonth(2024, 2)", "timegm((2001, 2, 3, 4, 5, 6))"],
    "base64": ["b32encode(TEXT.encode())", "a85decode(a85encode(TEXT.encode(), wrapcol=9))"],
    "getopt": ["gnu_getopt(['-a1', 'x', '--long=2', '-b'], 'a:b', ['long='])"],
    "string": [
        "Template('$a and ${b}').substitute(a=1, b=2)",
        "Formatter().format('{0:>{1}}', 1, 4)",
    ],
    "pprint": ["pformat({'a': [list(range(30))] * 2, 'b': (TEXT, {1.5})}, width=30)"],
    "ipaddress": ["[str(x) for x in ip_network('192.0.2.0/28').subnets(2)]"],
    "urllib.parse": ["parse_qs('a=1&b=%20x&a=3')", "urljoin('x://a/b/c/d?q', '../g#s')"],
    "tomllib._parser": ["loads('a = [1, 2.5, {b = \"c\"}]\\n[t.u]\\nv = true')", "loads('a = ')"],
    "json.encoder": ["JSONEncoder(indent=1, sort_keys=True).encode({'b': [1, None], 'a': 0.5})"],
    "configparser": ["(p := ConfigParser(), p.read_string('[s]\\na=1\\nb=%(a)s'), p['s']['b'])[2]"],
    "_pydecimal": ["str(Decimal(2).sqrt(Context(prec=30)))", "str(Decimal('1.5').exp(Context()))"],
}


def outcome(function):
    try:
        return function()
    except rlx.Error:
        raise
    except Exception as error:
        return type(error).__name__, str(error)


@pytest.mark.parametrize(("name", "use"), [(name, use) for name in USES for use in USES[name]])
def test_standard_library(name, use):
    source = Path(importlib.import_module(name).__file__).read_text()
    package = name.rpartition(".")[0]
    module = load(f"{source}\ndef use(): return {use}", TEXT=TEXT, __package__=package)
    want = outcome(module["use"])
    assert repr(outcome(rlx.jit(module["use"], device="reference"))) == repr(want)
