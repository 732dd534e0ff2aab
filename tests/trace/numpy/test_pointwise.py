import numpy as np
import pytest
from oracle import agree, rand

import rlx
from tests.trace.lines import agreeing, failing
from tests.trace.vectors import agrees

REALS = np.array([[0.0, -0.5, 1.25, 2.5], [-17.348, np.nan, np.inf, -np.inf]])
WHOLE = np.array([[0, -5, 15, 25], [-117, 1, 2, 127]], np.int8)
COMPLEX = np.array([[0, -0.5 + 1.25j, 2.567j, 3], [-1, 1e-20j, 2 - 2j, np.nan]])
ARRAYS = [REALS, REALS.astype(np.float32), WHOLE, WHOLE > 0, COMPLEX, REALS[:0], REALS[0, 2]]

FUNCTIONS = {
    "where": lambda x: (np.where(x, x, 2), np.where(x != 0, 0.5, x), np.where(x == 0, 1, True)),
    "where alone": lambda x: np.where(np.atleast_1d(x)),
    "where with one choice": lambda x: np.where(x, x),
    "clip": lambda x: (np.clip(x, -1, 2), np.clip(x, 0.5, None), x.clip(max=1), np.clip(x, 3, 1)),
    "clip by keyword": lambda x: np.clip(x, min=-1000, max=2**70 if x.dtype.kind == "i" else 1000),
    "clip by arrays": lambda x: (np.clip(1, x, 2), np.clip(x, np.nan, 1)),
    "round": lambda x: (np.round(x), x.round()),
    "round to decimals": lambda x: (np.round(x * 1, 2), np.around(x * 1, -1)),
    "nan_to_num": lambda x: (np.nan_to_num(x), np.nan_to_num(x, nan=1, posinf=2, neginf=3)),
    "nan_to_num in place": lambda x: np.nan_to_num(x, copy=False),
    "isclose": lambda x: (
        np.isclose(x, 1.25),
        np.isclose(x, x, equal_nan=True),
        np.isclose(2, x, 1),
    ),
    "allclose": lambda x: (np.allclose(x, x), np.allclose(x, x + 1e-9, equal_nan=True)),
    "array_equal": lambda x: [
        np.array_equal(x, x),
        np.array_equal(x, x, equal_nan=True),
        np.array_equal(x, x.T),
        np.array_equal(x, [x]),
    ],
    "array_equiv": lambda x: (np.array_equiv(x != 1, [x != 1]), np.array_equiv(x, [1, 2, 3])),
    "parts": lambda x: (x.real, x.imag, np.real(x), np.imag(x), x.conj(), x.conjugate()),
    "angle": lambda x: (np.angle(x), np.angle(x, deg=True)),
    "sinc": lambda x: np.sinc(x / 200),
    "i0": lambda x: np.i0(x),
    "infinities": lambda x: (np.isposinf(x), np.isneginf(x)),
    "realness": lambda x: (np.isreal(x), np.iscomplex(x), np.isrealobj(x), np.iscomplexobj(x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_over_dtypes(name):
    agree(FUNCTIONS[name], *[(x,) for x in ARRAYS])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fix():
    agree(lambda x: np.fix(x), (REALS,), (WHOLE,))


def test_python_numbers_stay_weak_when_traced():
    def program(x, fill, limit):
        return (
            np.where(x > 0, x, fill),
            np.clip(WHOLE + x.astype(np.int8), -limit, limit),
            fill.real,
        )

    x = rand(4, dtype=np.float32)
    agree(program, (x, 0.5, 3), (x, 1.5, 300), (x, 2.5, 1000))


def test_ragged_arrays_compare_by_length():
    x = np.array([1.0, 2.0, 2.0])
    agree(lambda x, y: np.array_equal(x[x > 1], y[y > 1]), (x, x[::-1]), (x, x + 1), (x, x[1:]))


def test_parts_are_views():
    def program(z, x):
        real = z.real
        z.imag[0] = x
        z[1] *= 2j
        real[:, ::2] += 1
        for i in range(x.argmax()):
            real[0, i] = z.imag[1, i]
        z[1].imag = 7
        x.real = 3
        return real + 0, z.imag + 0

    agree(program, (COMPLEX, np.arange(4.0)))


def test_a_returned_part_is_a_view_of_the_argument():
    z = COMPLEX.copy()
    rlx.jit(lambda z: z[1].imag, device="reference")(z)[0] = 5
    assert z[1, 0] == -1 + 5j


def test_parts_swap_in_a_loop():
    def program(z, counts):
        old, new = z.real, z.imag
        for _ in range(counts[0]):
            new[:] = 2 * old + 1
            old, new = new, old
        return old

    agree(program, (COMPLEX, np.array([3])), (COMPLEX, np.array([0])))


def test_the_imaginary_part_of_a_real_array_is_read_only():
    def program(x):
        x.imag[0] = 1

    agree(program, (REALS,))


@pytest.mark.parametrize("name", ["sqrt", "log", "log2", "log10", "arcsin", "arccos", "arctanh"])
def test_emath(name):
    function = getattr(np.emath, name)
    compiled = agree(lambda x: function(x), (np.array([0.25, 0.5]),), (COMPLEX[0, 1:],))
    agree(lambda x: x + function(np.arange(-3, 0, 2) - 0.5), (rand(2),))
    with pytest.raises(rlx.Error, match="is complex here"):
        compiled(np.array([0.25, -2]))


def test_emath_with_two_arguments():
    agree(lambda x: (np.emath.logn(3, x), np.emath.power(x, -2)), (np.arange(1, 4),))


def test_real_if_close():
    compiled = agree(lambda z: np.real_if_close(z) * 1, (rand(3) + 1e-18j,), (rand(3),))
    with pytest.raises(rlx.Error, match="is complex here"):
        compiled(rand(3) + 1j)


def test_many_functions_together(device):
    def program(x, z):
        z.real[0] = x[0]
        cleaned = np.nan_to_num(x, posinf=9, neginf=-9)
        shaped = np.clip(x, -1, 2), np.round(x, 1), np.sinc(cleaned), np.i0(cleaned)
        return shaped, np.angle(z), np.isclose(x, 1.25), np.allclose(x, x), np.where(x > 0, x, 0)

    agree(program, (REALS.astype(np.float32), COMPLEX), device=device)


@agrees
def test_int_that_does_not_fit_where(x):
    return np.where(x > 0, x.astype(np.int8), 300), np.where(x > 0, np.uint8(1), int(x[1]))


test_unusual_calls = agreeing("""
z < 5, z >= 0
""")


test_unusual_calls_that_raise = failing("""
np.unwrap(u, period=2)
""")
