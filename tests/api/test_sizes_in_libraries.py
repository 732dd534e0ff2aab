"""Library calls and idioms that once needed a compilation for each size."""

import itertools
import math

import numpy as np
import pytest
import scipy.fft
from numpy.lib.stride_tricks import as_strided
from oracle import agree, assert_same, rand
from scipy import integrate, interpolate, ndimage, signal, sparse, stats
from scipy.spatial import distance

import rlx

SIZES = (17, 20, 31, 18, 27)


def transforms(x):
    n, grid = len(x), np.outer(x, x[3:])
    spectrum = np.fft.rfft(x * np.hanning(n), norm="ortho") * np.fft.rfftfreq(n)
    others = (
        np.fft.ifft(x + 1j, n + 2),
        np.fft.hfft(x),
        scipy.fft.fft(x, n - 3),
        np.fft.fftfreq(n, 2),
    )
    return np.fft.irfft(spectrum, n), np.fft.irfft2(np.fft.rfft2(grid), grid.shape), others


def from_iterators(x):
    endless = (i * x[0] for i in itertools.count())
    return (
        np.fromiter(map(abs, x), float),
        np.fromiter((i for i, v in enumerate(x) if v > 0), np.int8),
        np.fromiter((v * v for v in x), np.float32, count=len(x) - 1),
        np.fromiter(endless, float, 3) + next(endless),
    )


def decay(x):
    times = np.linspace(0, 1, len(x) + 2)
    return integrate.solve_ivp(lambda t, y: np.roll(y, 1) - y, (0, 1), x, t_eval=times).y


def filtered_often(x):
    for _ in range(9):
        x = signal.lfilter([1, 2], [4, 1], x)
    return x


COMPILED = [
    transforms,
    from_iterators,
    decay,
    lambda x: np.fft.rfft(x, 2 ** math.ceil(math.log2(len(x)))) * np.blackman(len(x)).sum(),
    lambda x: np.fft.rfft(x, 1 << (len(x) - 1).bit_length()) * math.comb(len(x), 2),
    lambda x: np.array([x[i : i + 3] for i in range(len(x) - 2)]),
    lambda x: np.array([x[i - len(x) // 2 : i] for i in range(len(x) // 2, len(x))]),
    lambda x: np.array([x[i : i + 4] for i in range(0, len(x) - 3, 3)]),
    lambda x: np.array([x[i - 2 : i + 4].sum() for i in range(len(x) + 3)]),
    lambda x: np.concatenate([x[i : i + 16] * 2 for i in range(0, len(x), 16)]),
    lambda x: np.hstack([x[i * 16 : i * 16 + 16] for i in range(math.ceil(len(x) / 16))]),
    lambda x: as_strided(x, (len(x) // 2 - 1, 4), (16, 8)) * x[:: len(x) // 3].sum(),
    lambda x: np.histogram(x, len(x) // 2, weights=x)[0] * np.ones(np.prod(x.shape)).sum(),
    lambda x: ndimage.gaussian_filter(np.outer(x, x), 1) + ndimage.uniform_filter(x, 3),
    lambda x: (
        signal.convolve2d(np.outer(x, x), np.eye(3), "same", "symm") + signal.correlate(x, x)[0]
    ),
]


@pytest.mark.parametrize("function", COMPILED)
def test_one_form_serves_many_sizes_and_makes_no_host_call(function):
    compiled = agree(function, *((rand(n),) for n in SIZES))
    assert compiled.compilations == 2
    assert not compiled._forms.history[-1][1].program.calls_host


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.linalg.svd(np.c_[x, x**2], full_matrices=False)[:],
        lambda x: signal.lfilter([1, 2], [2, 1], x) * stats.t.ppf(0.9, len(x)),
        lambda x: interpolate.interp1d(np.arange(len(x)), x)(np.arange(len(x) - 1) + 0.5),
        lambda x: sparse.diags([x, x[1:]], [0, 1]) @ x + x,
        lambda x: distance.squareform(distance.pdist(x[:, None])) + x,
        filtered_often,
        rlx.grad(lambda x: (x * signal.lfilter([1], [2, 1], rlx.stop_gradient(x))).sum()),
    ],
)
def test_a_call_that_needs_the_size_is_left_to_the_host(function):
    assert agree(function, *((rand(n),) for n in (*SIZES, 19, 21))).compilations <= 4


def test_under_a_derivative_such_a_call_is_compiled_for_each_size():
    gradient = rlx.jit(rlx.grad(lambda x: signal.lfilter([1], [1, -1], x)[-1]), device="reference")
    for n in SIZES[:3]:
        assert_same(gradient(rand(n)), np.ones(n))


def test_the_other_sizes_then_stay_open():
    def loss(x, y):
        return signal.lfilter([1], [1, -1], x)[-1] * y.sum()

    gradient = rlx.jit(rlx.grad(loss), device="reference")
    for n, m in (5, 9), (6, 10), (6, 11), (6, 12):
        assert_same(gradient(rand(n), np.ones(m)), np.full(n, float(m)))
    assert gradient.compilations == 2


def test_a_transform_of_any_length_on_each_device_and_under_a_derivative(device):
    def power(x):
        return (abs(np.fft.fft(x)) ** 2).sum()

    both = rlx.jit(lambda x: (np.fft.rfft(x), rlx.grad(power)(x)), device=device)
    for n in 5, 7, 12:
        assert_same(both(x := rand(n)), (np.fft.rfft(x), 2 * n * x))
    assert both.compilations == 2


def test_a_saved_transform_takes_any_length(tmp_path):
    rlx.save(lambda x: np.fft.ifft(x), tmp_path / "f.rlx", rlx.up_to(9, rand(4)))
    loaded = rlx.load(tmp_path / "f.rlx", device="reference")
    for n in 1, 2, 9:
        assert_same(loaded(rand(n)), np.fft.ifft(rand(n)))
    with pytest.raises(ValueError, match="data points"):
        loaded(rand(0))


def test_a_saved_size_has_room_for_what_it_is_at_the_bounds(tmp_path):
    def blanks(x):
        return np.ones(np.prod(x.shape)), np.ones(int(0.8 * len(x))), np.arange(0, len(x), 0.5)

    rlx.save(blanks, tmp_path / "f.rlx", rlx.up_to(500, rand(4, 3)))
    for n in 2, 500:
        assert_same(rlx.load(tmp_path / "f.rlx", device="reference")(x := rand(n, 3)), blanks(x))


def peaks(x):
    score = x[1:] * x[:-1] - 0.3 * x[1:]
    return np.flatnonzero(score == ndimage.maximum_filter(score, 5))


def test_a_result_of_the_host_follows_the_lengths_that_it_is_given():
    assert agree(peaks, *((rand(n),) for n in SIZES)).compilations == 2


def test_a_pure_call_sees_the_rounding_of_the_compiled_run_and_not_of_the_rehearsal():
    def through_an_object(x):
        knots = np.cumsum(x * x + 0.1 * x + 1) * 0.3 - x * 0.01
        return peaks(x), interpolate.interp1d(knots, knots, "nearest")(knots) == knots

    for function in peaks, through_an_object:
        agree(function, (rand(200),), device="cpu")


def test_a_list_of_tuples_of_numbers_may_have_any_length():
    def lightest(edges):
        edges.sort(key=lambda edge: edge[2])
        return [(b, a) for a, b, weight in edges if weight < 0], edges[0]

    def edges(count, first=0):
        return [(first + i, np.int64(-i), float(x)) for i, x in enumerate(rand(count))]

    assert agree(lightest, *((edges(n),) for n in SIZES)).compilations == 2
    agree(lightest, (edges(3),), (edges(4),), (edges(5, 2**60 + 1),), ([(1, 2, 3), (1, 2, -0.5)],))


def test_sorting_numbers_that_have_changed_does_not_compile_them_in():
    assert agree(sorted, *((rand(4, seed=i).tolist(),) for i in range(4))).compilations == 2


@pytest.mark.parametrize("order", "CF")
def test_a_reshaped_argument_comes_back_as_numpys_own_view_or_copy(order):
    def reshaped(m):
        return m.ravel()[::-1].reshape(m.shape), m[1:].T.reshape(-1)[2:], np.asarray(m, order="F")

    compiled = rlx.jit(reshaped, device="reference")
    for n in SIZES:
        m = np.array(rand(n, n + 1), order=order)
        for got, want in zip(compiled(m), reshaped(m)):
            assert_same(got, want)
            assert got.flags.writeable
            assert np.shares_memory(got, m) == np.shares_memory(want, m)
    assert compiled.compilations == 2


def test_the_derivative_of_a_fit_serves_many_sizes():
    slope = rlx.jit(rlx.grad(lambda y: np.polyfit(np.arange(len(y)), y, 1)[0]), device="reference")
    for n in 9, 12, 20:
        centred = np.arange(n) - (n - 1) / 2
        np.testing.assert_allclose(
            slope(np.cos(centred)), centred / (centred @ centred), atol=1e-12
        )
    assert slope.compilations == 2
