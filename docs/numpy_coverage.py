"""Write docs/numpy.md, the list of NumPy's functions that compiled code can call.

Run `python docs/numpy_coverage.py` after registering a function.
"""

import collections
import textwrap
from pathlib import Path

import numpy as np
import numpy.fft
import numpy.linalg
from numpy.testing import overrides

from rlx.trace.arrays import tracer
from rlx.trace.numpy import load_families, registry, ufuncs
from rlx.trace.python import numpy_callbacks, splitting  # noqa: F401 (registers some functions)
from rlx.trace.python.stand_ins import STAND_INS

PAGE = Path(__file__).with_name("numpy.md")
MODULES = ("numpy", "numpy.linalg", "numpy.fft")
#: What NumPy lists as overridable, but is not arithmetic on arrays of numbers.
OUT_OF_SCOPE = {
    "Files and buffers": "frombuffer fromfile fromstring genfromtxt loadtxt save savetxt savez "
    "savez_compressed",
    "Printing": "array2string array_repr array_str",
    "Dates": "busday_count busday_offset datetime_as_string is_busday isnat",
}

INTRODUCTION = """\
# NumPy coverage

```python
import numpy as np
import rlx


@rlx.jit
def smooth(x):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1, mode="edge"), 3)
    return windows.mean(axis=1)


assert np.allclose(smooth(np.array([0.0, 3.0, 0.0, 3.0])), [1, 1, 2, 2])
```

Compiled code can call the functions on this page with traced arrays. They give NumPy's values,
dtypes, views and exceptions. Any other function, or an argument that one of these does not support,
makes a [host call](guide.md#libraries-files-and-your-own-python).

`python docs/numpy_coverage.py` generates this page from the registered functions.
SciPy has [a page of its own](scipy.md).
"""


def is_covered(function):
    return function in (*ufuncs.UFUNCS, *STAND_INS) or registry.lookup(function) is not None


def overridable():
    """For each section, the name of each function that NumPy can override, and if it is covered."""
    load_families()
    left_out = {name for names in OUT_OF_SCOPE.values() for name in names.split()}
    sections = {module: {} for module in (*MODULES, "ufuncs")}
    for listed in overrides.get_overridable_numpy_array_functions():
        if listed.__module__ in MODULES and listed.__name__ not in left_out:
            # Functions that take `like=` are listed by an inner form as well as the public one.
            public = getattr(np, listed.__module__.partition(".")[2], np)
            function = getattr(public, listed.__name__, listed)
            sections[listed.__module__][listed.__name__] = is_covered(function)
    for function in overrides.get_overridable_numpy_ufuncs():
        name = function.__name__
        if getattr(np, name, None) is function and name not in left_out:
            sections["ufuncs"][name] = is_covered(function)
    return sections


def attributes():
    supplied = {*tracer.METHODS, *tracer.PROPERTIES, *vars(tracer.Tracer)}
    removed = {"itemset", "newbyteorder", "ptp", "tostring"}
    return {
        name: name in supplied for name in dir(np.ndarray) if name[0] != "_" and name not in removed
    }


def others():
    """The registered functions that NumPy does not list as overridable, by module."""
    listed = {
        f"{section.replace('ufuncs', 'numpy')}.{name}"
        for section, names in overridable().items()
        for name in names
    }
    subscripted = {getattr(np, name): f"numpy.{name}" for name in ("c_", "mgrid", "ogrid", "r_")}
    modules = collections.defaultdict(dict)
    for function in (*registry.FUNCTIONS, *ufuncs.UFUNCS):
        dotted = subscripted.get(function) or registry.name_of(function)
        module, _, name = dotted.rpartition(".")
        if module == "numpy.lib":
            module = "numpy.emath" if hasattr(np.emath, name) else "numpy.lib.stride_tricks"
        is_scipys = module.startswith("scipy")
        if module and dotted not in listed and not is_scipys:  # A private ufunc has no module.
            modules[module][name] = True
    return dict(sorted(modules.items()))


def _paragraph(lead, names):
    text = lead + ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))
    return textwrap.fill(text, 100, subsequent_indent="  " * lead.startswith("-")) + "\n"


def _section(heading, names):
    covered = [name for name in names if names[name]]
    missing = [_paragraph("Not covered: ", names.keys() - covered)] * (len(covered) < len(names))
    return [f"{heading}\n", _paragraph("", covered), *missing]


def page():
    sections = overridable()
    rows = {**sections, "All": {(s, n): ok for s in sections for n, ok in sections[s].items()}}
    table = ["| Part | Covered | Listed |", "|---|---:|---:|"]
    table += [f"| {name} | {sum(row.values())} | {len(row)} |" for name, row in rows.items()]
    parts = [
        INTRODUCTION,
        f"## Totals\n\nOut of what `numpy.testing.overrides` lists in NumPy {np.__version__}:\n",
        "\n".join(table) + "\n",
        "The totals leave out the ufuncs on strings, and these:\n",
        *(_paragraph(f"- {reason}: ", names.split()) for reason, names in OUT_OF_SCOPE.items()),
    ]
    for heading, names in {**sections, "ndarray": attributes()}.items():
        parts += _section(f"## {heading}", names)
    parts.append("## Beyond NumPy's list\n")
    for module, names in others().items():
        parts += _section(f"### {module}", names)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
