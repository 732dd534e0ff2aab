"""Strings, `print`, warnings and logging of values that depend on the data."""

import logging
import warnings

import numpy as np
import pytest

import rlx
from tests.trace.vectors import CALLS, agrees, refused


def test_warnings_and_log_lines_follow_the_path(caplog):
    @rlx.jit(device="reference")
    def complain(x):
        if x[0] < 0:
            warnings.warn("negative", stacklevel=1)
            logging.getLogger(__name__).warning("%s is negative", x[0])

    with warnings.catch_warnings(action="error"):
        complain(*CALLS[0])
    with pytest.warns(UserWarning, match="negative"):
        complain(*CALLS[1])
    assert caplog.messages == ["-1.0 is negative"]


@refused("floating-point errors")
def test_trapping(x):
    with np.errstate(divide="raise"):
        return 1 / x


@agrees
def test_print_options(x):
    with np.printoptions(precision=2):
        return str(x / 3)


@refused("warnings")
def test_warnings_as_errors(x):
    with warnings.catch_warnings(action="error"):
        return np.log(x)


@agrees
def test_method_of_text_with_run_time_values(x):
    return f"{x[0]}".rjust(9)
