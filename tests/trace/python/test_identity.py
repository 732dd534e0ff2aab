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


@refused("equal tuples")
def test_a_tuple_that_a_list_gives_twice(x):
    points = [(v, 1) for v in x if v > 0]
    return sum(1 for p in points for q in points if p is not q)


@agrees
def test_tuples_that_differ_or_are_one(x):
    layers = [(x + 1, "relu"), (x + 1, "relu")]
    pair = (x[0], 1) if x[1] > 0 else (x[2], 2)
    return [layer is layers[-1] for layer in layers], pair is layers[0]
