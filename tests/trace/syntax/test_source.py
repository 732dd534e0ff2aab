"""What is compiled is the code that Python would run, whatever has happened to its file."""

import importlib
import itertools
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from oracle import assert_same

import rlx

A, B = np.array([1.0, 2.0]), np.array([5.0, 3.0])


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Saves a text as the module `edited`, each time with a later date."""
    path, dates = tmp_path / "edited.py", itertools.count(10**9, 10)

    def save(text):
        path.write_text(textwrap.dedent(text))
        os.utime(path, (date := next(dates), date))
        importlib.invalidate_caches()
        return path

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RLX_DEVICE", "reference")
    yield save
    sys.modules.pop("edited", None)


#: Bodies that differ in little but the meaning.
EDITS = [
    ("return a - b", "return b - a"),
    ("return a * 2", "return a * 2.5"),
    ("return a if a[0] > 0 else b", "return b if a[0] > 0 else a"),
    ("return a if a[0] > 0 else b", "return a if not a[0] > 0 else b"),
    ("return a.astype('f4')", "return a.astype('i4')"),
    ("return a[:1]", "return a[1:]"),
    ("return a.clip(min=1.5)", "return a.clip(max=1.5)"),
    ("return (lambda x: x + 1)(a)", "return (lambda x: x - 1)(a)"),
    ("return [x * 2 for x in a]", "return [x * 3 for x in a]"),
    ("return a[0] > 0 and b", "return a[0] > 0 or b"),
    ("return a * (1, 2)", "return a * (2, 1)"),
    ("return 1", "return True"),
]


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_a_reload_gives_the_new_code_and_old_functions_keep_theirs(save, old, new):
    save(f"import rlx\n@rlx.jit\ndef f(a, b):\n    {old}\n")
    module = importlib.import_module("edited")
    first = module.f
    save(f"import rlx\n@rlx.jit\ndef f(a, b):\n    {new}\n")
    for f in first, importlib.reload(module).f:
        assert_same(f(A, B), f.__wrapped__(A, B))


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_text_that_was_never_loaded_is_never_compiled(save, old, new):
    save(f"def f(a, b):\n    {old}\n")
    function = importlib.import_module("edited").f
    save(f"def f(a, b):\n    {new}\n")
    with pytest.raises(rlx.Error, match="has changed since it was loaded"):
        rlx.jit(function)(A, B)


def test_an_edit_elsewhere_in_the_file_does_no_harm(save):
    body = "def f(a):\n    if a[0] > 0:\n        return a[5]\n    return -a\n"
    save(body)
    function = importlib.import_module("edited").f
    save(f"# A remark.\n\nLIMIT = 3\n{body}")
    assert_same(rlx.jit(function)(-A), A)
    with pytest.raises(IndexError) as caught:
        rlx.jit(function)(A)
    assert caught.traceback[-1].lineno + 1 == 6


def test_lambdas_that_swap_places_on_a_line(save):
    save("f, g = lambda a: a + 1, lambda a: a - 1")
    module = importlib.import_module("edited")
    save("g, f = lambda a: a - 1, lambda a: a + 1")
    assert_same((rlx.jit(module.f)(A), rlx.jit(module.g)(A)), (A + 1, A - 1))


def test_a_helper_that_is_reloaded_under_a_warm_caller(save):
    save("def f(a):\n    return a + 1")
    module = importlib.import_module("edited")
    caller = rlx.jit(lambda a: module.f(a))
    for _ in range(4):
        assert_same(caller(A), A + 1)
    save("def f(a):\n    return a + 2")
    importlib.reload(module)
    assert_same(caller(A), A + 2)


def test_code_that_is_swapped_into_a_function():
    def f(a):
        return a + 1

    compiled = rlx.jit(f, device="reference")
    for _ in range(4):
        compiled(A)
    f.__code__ = (lambda a: a if a[0] < 0 else -a).__code__
    assert_same(compiled(A), -A)


def printed_by(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()


def test_the_program_of_python_c_has_source(save):
    program = """
import dataclasses, numpy as np, rlx

@dataclasses.dataclass
class Box:
    size: float

    def __init__(self, size):
        self.size = size * rate if size > 0 else np.abs(size)

f = rlx.jit(lambda x: Box(x).size)
for rate in 2, 5:
    print(f(np.float64(3)), f(np.float64(-3)))
"""
    assert printed_by("-c", program) == ["6.0", "3.0", "15.0", "3.0"]


NOTEBOOK = r"""
import os, pathlib, sys
from IPython import InteractiveShell

path, shell = pathlib.Path(sys.argv[1]), InteractiveShell.instance()
sys.path.insert(0, str(path.parent))
cell = lambda text: shell.run_cell(text, store_history=True).raise_error()

def edit(old, new):
    date = path.stat().st_mtime + 10
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, (date, date))

def show(*expressions):
    for expression in expressions:
        cell(f"for _ in range(4): y = {expression}\nprint(y)")

cell("%load_ext autoreload\n%autoreload 2")
cell("import numpy as np, rlx\nx = np.float64(3)\ndef g(x): return np.abs(x) if x < 0 else x * 2")
cell("from edited import f, Model, helper, smooth\nmodel = Model()")
cell("call = rlx.jit(lambda x: model.step(x) + helper(x))\nslope = rlx.grad(smooth)")
show("rlx.jit(g)(x)", "f(x)", "call(x)", "slope(x)")
edit("x + 100", "(\n        x + 200\n    )")
edit("x * 1000", "(lambda y: y * 2000)(x)")
show("call(x)")
edit("x * 10\n", "x * 20\n")
edit("t * 7", "t * 8")
show("f(x)", "slope(x)", "call(x)")
cell("%%capture\n%%time\nimport math\ndef timed(x):\n    return math.sqrt(x + 1) if x > 0 else x")
show("rlx.jit(timed)(x)")
"""


def test_a_notebook_with_autoreload_and_cell_magics(save, tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    path = save("""
        import numpy as np, rlx

        def helper(x):
            return np.abs(x + 100 if x > 0 else x)

        class Model:
            def step(self, x):
                return x * 1000 if x > 0 else x

        @rlx.jit
        def f(x):
            return x * 10

        @rlx.custom_jvp
        def smooth(x):
            return x

        @smooth.defjvp
        def _(xs, ts):
            (t,) = ts
            return xs[0], t * 7
    """)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    found = printed_by(tmp_path / "notebook.py", path)
    assert [*map(float, found)] == [6, 30, 3103, 7, 6203, 60, 8, 6203, 2]
