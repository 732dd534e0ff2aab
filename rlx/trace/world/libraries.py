"""What a library's function is taken to do. One that is not listed here may do anything."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import random
import types
from collections.abc import Iterator, MappingView
from typing import Any

import numpy as np

from rlx.trace.core import containers, coverage
from rlx.trace.core.handles import has_state
from rlx.trace.world.natures import ANYTHING, COMPUTES, READS, REPORTS, SAMPLES, Nature

NUMERICAL = ("numpy", "scipy", "ml_dtypes")

#: These work on the program's own objects, traced values and all, so they run while tracing.
_STRUCTURAL = """
    abc bisect builtins collections contextlib copy copyreg dataclasses enum functools heapq inspect
    itertools operator types typing weakref sys.exit sys.exc_info sys.exception sys.intern
    sys.getsizeof sys.getrecursionlimit warnings.catch_warnings warnings.simplefilter
    warnings.filterwarnings warnings.resetwarnings importlib.import_module
"""
_PURE = """
    ast base64 binascii calendar cmath colorsys datetime decimal difflib fnmatch fractions
    json.dumps json.loads keyword math numbers os.fspath pprint.pformat re shlex sre statistics
    string struct textwrap tomllib unicodedata urllib.parse zlib numpy scipy ml_dtypes
    path.basename path.commonprefix path.dirname path.isabs path.join path.normpath path.split
    path.splitext pathlib.Path pathlib.PurePath pathlib.PurePosixPath pathlib.PureWindowsPath
    pathlib.as_posix pathlib.is_absolute pathlib.joinpath pathlib.match pathlib.relative_to
    pathlib.with_name pathlib.with_stem pathlib.with_suffix
    builtins.bytearray io.BytesIO io.StringIO
"""
_READS = """
    numpy.load numpy.loadtxt numpy.genfromtxt numpy.fromfile numpy.fromregex scipy.load_npz
    scipy.loadmat scipy.mmread path.exists path.getmtime path.getsize path.isdir path.isfile
    pathlib.exists pathlib.is_dir pathlib.is_file os.cpu_count os.getcwd os.getenv os.getpid
    time.monotonic time.monotonic_ns time.perf_counter time.perf_counter_ns time.process_time
    time.strftime time.time time.time_ns datetime.now datetime.today datetime.utcnow
"""
_REPORTS = """
    builtins.print warnings.warn time.sleep pprint.pprint logging.critical logging.debug
    logging.error logging.info logging.log logging.warning
"""
#: Exceptions to the lists above.
_EFFECTS = """
    builtins.breakpoint builtins.help builtins.input contextlib.chdir contextlib.redirect_stderr
    contextlib.redirect_stdout decimal.getcontext decimal.localcontext decimal.setcontext
    numpy.info numpy.memmap numpy.open_memmap numpy.save numpy.savetxt numpy.savez
    numpy.savez_compressed numpy.show_config numpy.random scipy.datasets scipy.io scipy.save_npz
    statistics.samples struct.pack_into
"""
_LISTS = ((_STRUCTURAL, None), (_PURE, COMPUTES), (_READS, READS), (_REPORTS, REPORTS))
_NATURES: dict[str, Nature | None] = {
    name: nature for names, nature in (*_LISTS, (_EFFECTS, ANYTHING)) for name in names.split()
}

#: The modules whose objects are values, which a method changes only if its name starts so.
_VALUES = """
    re sre numpy.poly numpy.lib._poly numpy.lib.npyio numpy.lib._npyio numpy.ma scipy.interpolate
    scipy.signal scipy.sparse scipy.spatial scipy.special scipy.stats struct
""".split()
_CHANGING = """
    set add insert extend resize sort eliminate sum_dup prune close update clear pop check_format
    fill put reset fast_forward integers pack_into __i __set __del
""".split()
_PYTHONS_OWN = {id(x) for module in (builtins, types) for x in vars(module).values()}
_RANDOM_PARAMETERS = {"rng", "random_state", "seed"}
_RANDOM_NAMES = {"rvs", "random", "resample", "sample"}


def module_of(function: Any) -> str:
    """That of a function, of a callable object's class, or of the class that has a method."""
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, types.ModuleType):
        cls = owner if isinstance(owner, type) else type(owner)
        is_inherited = containers.is_user_class(cls)
        library = next(x for x in cls.__mro__ if not containers.is_user_class(x))
        function = getattr(function, "__func__", library) if is_inherited else cls
    if type(function).__name__ == "fortran":
        return "scipy.linalg"
    return _home(getattr(function, "__objclass__", function))


def _home(x: Any) -> str:
    """The module of a function or a class, or "" if it is not known."""
    module = getattr(x, "__module__", None) or ""
    # A class written in C that gives no module, as SciPy's `SuperLU`, is said to be a built-in.
    if module == "builtins" and isinstance(x, type) and not containers.is_user_class(x):
        is_pythons = id(x) in _PYTHONS_OWN or issubclass(x, Iterator | MappingView)
        return module if is_pythons else ""
    return _public(module)


def _public(module: str) -> str:
    return "path" if module in ("posixpath", "ntpath", "genericpath") else module.lstrip("_")


def nature_of(function: Any) -> Nature | None:
    """None for a function that runs while tracing, whatever it is given."""
    if isinstance(function, type) and issubclass(function, BaseException):
        return None
    module, name = module_of(function), getattr(function, "__name__", "")
    owner = getattr(function, "__self__", None) if name else function
    is_object = not containers.container_of(owner) or coverage.members_of(owner) is not None
    if is_object and has_state(owner) and not _is_builtin(owner):
        own = nature_of_method(type(owner), name or "__call__")
        return COMPUTES if own is READS else own  # It was made while tracing.
    package, *parts = module.split(".")
    package = "os" if package in ("posix", "nt") else package
    names = f"{package}.{name}", ".".join([package, *parts[:1]]), package
    nature = next((_NATURES[x] for x in names if x in _NATURES), ANYTHING)
    if nature is COMPUTES and package == "scipy":
        is_random = name in _RANDOM_NAMES or _takes_generator(
            getattr(function, "__func__", function)
        )
        return SAMPLES if is_random else nature
    return nature


def _is_builtin(x: Any) -> bool:
    return _NATURES.get(_home(type(x)).partition(".")[0], ANYTHING) is None


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    package = {"posix": "os", "path": "os.path"}.get(
        module := module_of(function).partition(".")[0], module
    )
    return name if package in ("", "builtins", "io") else f"{package}.{name}"


def makes_generator(function: Any) -> bool:
    is_class = isinstance(function, type) and module_of(function).startswith("numpy.random")
    return is_class or function is np.random.default_rng or function is random.Random


def _takes_generator(function: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return not _RANDOM_PARAMETERS.isdisjoint(_parameters(function))
    return False


@functools.lru_cache(1024)
def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def nature_of_method(cls: type, name: str) -> Nature:
    """For an object that has a state."""
    module = "numpy.poly" if cls.__name__ == "poly1d" else _public(cls.__module__)
    if cls in (str, bytes, tuple):
        return READS
    if not any(module == x or ("." in x and module.startswith(x)) for x in _VALUES):
        return ANYTHING
    if name in _RANDOM_NAMES:
        return SAMPLES
    return ANYTHING if name.startswith(tuple(_CHANGING)) else READS
