"""Refusals, and the user's source lines that they point at."""

from __future__ import annotations

import copyreg
import functools
import linecache
import logging
import os
import re
import sys
import sysconfig
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import numpy as np

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = os.path.dirname(os.path.dirname(np.__file__))
_LIBRARIES = (
    os.path.dirname(__file__) + os.sep,
    *(os.path.join(_PACKAGES, name, "") for name in ("numpy", "scipy", "ml_dtypes", "jax")),
    "<frozen ",
)
#: Installed packages are traced as the user's own code is, but for these, which could not be.
_NEVER_TRACED = """
    PIL cv2 h5py imageio joblib matplotlib mlflow mpl_toolkits netCDF4 networkx numba pandas plotly
    polars psutil pyarrow requests rich seaborn shapely skimage sklearn soundfile statsmodels sympy
    tensorboardX tensorflow tokenizers torch tqdm wandb xarray yaml zarr IPython
""".split()
_OTHER_LIBRARIES = re.compile(rf"-packages[/\\]({'|'.join(_NEVER_TRACED)})[/\\]|\.(so|pyd)$")


@functools.cache
def is_library_file(path: str) -> bool:
    """Whether code in `path` belongs to Python, a known library or rlx rather than to the user."""
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    return standard or path.startswith(_LIBRARIES) or bool(_OTHER_LIBRARIES.search(path))


class Source(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f'  File "{self.file}", line {self.line}, in {self.function}\n    {text}'.rstrip()


def user_source() -> Source | None:
    """The innermost line of user code that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def user_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames of libraries, unless the "rlx" logger is set to DEBUG."""
    if logging.getLogger("rlx").isEnabledFor(logging.DEBUG):
        return traceback
    kept: list[TracebackType] = []
    while traceback is not None:
        if not is_library_file(traceback.tb_frame.f_code.co_filename):
            kept.append(traceback)
        traceback = traceback.tb_next
    for frame in reversed(kept):
        traceback = TracebackType(traceback, frame.tb_frame, frame.tb_lasti, frame.tb_lineno)
    return traceback


class Error(Exception):
    """rlx cannot do what was asked. The message gives the user's line, the cause and a remedy."""

    #: If it is about a part of an argument, that part. The message is then given its path.
    culprit: Any = None

    def __init__(self, what: str, *, hint: str = "", where: Source | None = None) -> None:
        super().__init__(what)
        self.what, self.hint, self.where = what, hint, where or user_source()

    def __str__(self) -> str:
        parts = (self.what, self.where, self.hint and f"Hint: {self.hint}")
        return "\n".join(str(part) for part in parts if part)

    def __reduce__(self) -> tuple[Any, ...]:
        """Subclasses take other arguments, and a process pool hangs on what it cannot unpickle."""
        message = {"what": self.what, "hint": self.hint, "where": self.where}
        return copyreg.__newobj__, (type(self), *self.args), message  # type: ignore[attr-defined]


class TraceError(Error):
    """The function does something that cannot be recorded as a graph."""


class DeviceError(Error):
    """A device is absent, or cannot run this graph."""
