"""`is`, `id` and `type`, of values that are traced or that a branch has merged."""

import numpy as np

from tests.trace.vectors import agrees, refused


@agrees
def test_identity_and_class(x):
    return (x[0] > 0) is np.True_, x.__class__ is np.ndarray


@agrees
def test_ids_within_a_call(x):
    seen = {id(y): y for y in (x, x + 1, x)}
    return list(seen.values())


@refused("same object")
def test_identity_after_a_branch(x):
    return (x[:] if x[0] > 0 else x) is x


@refused("no identity")
def test_identity_of_numbers(x):
    first = x[0]
    return (first if x[1] < 0 else x[2]) is first


@refused("has no `id`")
def test_id_after_a_branch(x):
    return id(x if x[0] > 0 else -x) == id(x)


@refused("outside that call")
def test_id_that_lasts(x, moments={}):  # noqa: B006
    moments[id(x)] = x * 2


@refused("no identity")
def test_a_scalars_squeeze_is_a_new_scalar(x):
    return (first := x[0]).squeeze() is first
